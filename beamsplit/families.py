"""What differs between model families: one record each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Geometry:
    """How a family turns pixels into tokens. The checkpoint supplies the sizes."""

    layout: str
    """`patches`, `square`, `tiles`, or a `module:function` that makes one from a checkpoint."""
    processors: tuple[str, ...]
    """The processor classes that work this way. Any other one sizes images itself."""
    image_tokens: int = 4096
    """The budget for one image, unless the operator sets another."""
    lone_image_tiles: bool = False
    """Whether transformers cuts an image into tiles only when the prompt has no other."""
    timestamps: bool = False
    """Whether the processor writes each frame's time among a clip's tokens, as Qwen3-VL's does."""


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...] = ()
    """Values of `model_type` in config.json."""
    images: bool = True
    video: bool = False
    ignored_defaults: tuple[str, ...] = ()
    """Keys of generation_config.json that would defeat a client's sampling."""
    geometry: Geometry | None = None
    """Without one, sizes and token counts are measured on the processor."""
    model_class: str | None = None
    model_inputs: str | None = None
    """Where transformers lacks the architecture, the `module:name` of its class and its inputs."""
    image_token: str | None = None
    video_token: str | None = None
    """The placeholders that the chat template writes, where config.json does not name them."""
    item_axis: int | None = None
    """Where the processor cannot mix images and clips, the axis on which to join their pixels."""
    frames_are_tiles: bool = False
    """Whether frames must have the size of an image's tiles, whatever the checkpoint says."""
    frames_as_images: bool = False
    """Whether a clip is text and unsplit images to the model, so that any engine can take one."""
    pil_images: bool = False
    """Whether vLLM's code for it needs Pillow's images. Arrays save two copies."""
    dual_encoder: bool = False
    """Whether it embeds a text or an image, each with a tower of its own, and generates nothing."""
    pads_text: bool = False
    """Whether it was trained on text padded to its full length, which it then needs."""


TEXT = Family("text", images=False)
# A checkpoint with no record. Its processor is loaded to learn even its placeholders.
OTHER_VISION = Family("vision", pil_images=True)
OTHER_VIDEO = Family("vision", video=True, pil_images=True)
QWEN2_VL = Family(
    "qwen2-vl",
    ("qwen2_vl", "qwen2_5_vl"),
    video=True,
    ignored_defaults=("top_k", "top_p"),
    geometry=Geometry("patches", ("Qwen2VLProcessor", "Qwen2_5_VLProcessor"), image_tokens=1280),
)
LLAVA = Family("llava", ("llava",), geometry=Geometry("square", ("LlavaProcessor",)))
LLAVA_NEXT = Family(
    "llava-next", ("llava_next",), geometry=Geometry("tiles", ("LlavaNextProcessor",))
)
LLAVA_ONEVISION = Family(
    "llava-onevision",
    ("llava_onevision",),
    video=True,
    geometry=Geometry("tiles", ("LlavaOnevisionProcessor",), lone_image_tiles=True),
)
QWEN3_VL = Family(
    "qwen3-vl",
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    video=True,
    geometry=Geometry("patches", ("Qwen3VLProcessor",), image_tokens=1280, timestamps=True),
)
GEMMA3 = Family("gemma3", ("gemma3",), image_token="<start_of_image>")
GEMMA4 = Family("gemma4", ("gemma4",), video=True, video_token="<|video|>")
MISTRAL3 = Family("mistral3", ("mistral3",))
LLAMA4 = Family("llama4", ("llama4",), image_token="<|image|>", pil_images=True)
INTERNVL = Family(
    "internvl", ("internvl",), video=True, video_token="<video>", item_axis=0, frames_are_tiles=True
)
IDEFICS3 = Family("idefics3", ("idefics3",))
SMOLVLM2 = Family(
    "smolvlm2", ("smolvlm",), video=True, video_token="<video>", item_axis=1, frames_as_images=True
)
TOWERS = Geometry(
    "beamsplit.media.sizing.towers:choose_layout", ("SiglipProcessor", "CLIPProcessor")
)
SIGLIP = Family("siglip", ("siglip",), geometry=TOWERS, dual_encoder=True, pads_text=True)
CLIP = Family("clip", ("clip",), geometry=TOWERS, dual_encoder=True)

FAMILIES = (
    *(QWEN2_VL, QWEN3_VL, GEMMA3, GEMMA4, MISTRAL3, LLAMA4, INTERNVL),
    *(LLAVA, LLAVA_NEXT, LLAVA_ONEVISION, IDEFICS3, SMOLVLM2),
    *(SIGLIP, CLIP),
)


def family_of(config: Mapping[str, Any]) -> Family:
    for family in FAMILIES:
        if config.get("model_type") in family.model_types:
            return family
    if "vision_config" not in config and not config.keys() >= {"text_config", "image_token_id"}:
        return TEXT
    takes_video = config.get("video_token_id") or config.get("video_token_index")
    return OTHER_VIDEO if takes_video else OTHER_VISION
