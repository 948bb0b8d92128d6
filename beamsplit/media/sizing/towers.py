"""The layouts of the image towers of SigLIP and CLIP, which each see one square."""

from dataclasses import dataclass

from beamsplit.checkpoint import Checkpoint
from beamsplit.media.plans import Bounds, Plan, Size
from beamsplit.media.sizing.geometry import Square


@dataclass(frozen=True)
class Stretched:
    side: int
    tokens: int

    def image(self, size: Size, bounds: Bounds) -> Plan:
        square = Size(self.side, self.side)
        return Plan(square, square, self.tokens)


def choose_layout(checkpoint: Checkpoint) -> Square | Stretched:
    """Chooses the vision tower's layout.

    CLIP crops a picture to its middle, and SigLIP stretches it."""
    vision = checkpoint.model_config.vision_config
    crops = getattr(checkpoint.processor.image_processor, "do_center_crop", False)
    patches = (vision.image_size // vision.patch_size) ** 2
    return (Square if crops else Stretched)(vision.image_size, patches)
