"""What differs between model families: one record each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...] = ()
    """Values of `model_type` in config.json."""
    images: bool = True
    video: bool = False
    ignored_defaults: tuple[str, ...] = ()
    """Keys of generation_config.json that would defeat a client's sampling."""


TEXT = Family("text", images=False)
OTHER_VISION = Family("vision")
QWEN2_VL = Family(
    "qwen2-vl", ("qwen2_vl", "qwen2_5_vl"), video=True, ignored_defaults=("top_k", "top_p")
)
LLAVA = Family("llava", ("llava",))
LLAVA_NEXT = Family("llava-next", ("llava_next",))
LLAVA_ONEVISION = Family("llava-onevision", ("llava_onevision",), video=True)

FAMILIES = (QWEN2_VL, LLAVA, LLAVA_NEXT, LLAVA_ONEVISION)


def family_of(config: Mapping[str, Any]) -> Family:
    for family in FAMILIES:
        if config.get("model_type") in family.model_types:
            return family
    return OTHER_VISION if "vision_config" in config else TEXT
