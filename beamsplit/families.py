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
    model_class: str | None = None
    model_inputs: str | None = None
    """Where transformers lacks the architecture, the `module:name` of its class and its inputs."""


TEXT = Family("text", images=False)
OTHER_VISION = Family("vision")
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

FAMILIES = (QWEN2_VL, LLAVA, LLAVA_NEXT, LLAVA_ONEVISION)


def family_of(config: Mapping[str, Any]) -> Family:
    for family in FAMILIES:
        if config.get("model_type") in family.model_types:
            return family
    return OTHER_VISION if "vision_config" in config else TEXT
