"""A file's header, the bounds that a request puts on it, and the plan for decoding it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# transformers mistakes an image that is 1, 3 or 4 pixels high for a channels-first array.
SHORTEST_SIDE = 5
LOW_DETAIL_TOKENS = 256


class Size(NamedTuple):
    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def aspect(self) -> float:
        return max(self) / min(self)

    def rotate(self) -> "Size":
        return Size(self.width, self.height)

    def scale(self, factor: float) -> "Size":
        return Size(*(max(1, round(side * factor)) for side in self))

    def within(self, box: "Size") -> "Size":
        """Returns the same shape, shrunk if need be to fit in the box."""
        return self.scale(min(1, box.height / self.height, box.width / self.width))

    def under(self, area: int) -> "Size":
        """Returns the same shape, shrunk if need be to about that area."""
        return self.scale(min(1, math.sqrt(area / self.area)))

    def pad(self, max_aspect: float) -> "Size":
        least = max(SHORTEST_SIDE, math.ceil(max(self) / max_aspect))
        return Size(max(self.height, least), max(self.width, least))


@dataclass(frozen=True, slots=True)
class Header:
    size: Size
    """After rotation by its metadata."""
    frames: int = 1
    seconds: float = 0


@dataclass(frozen=True, slots=True)
class Bounds:
    """The upper limits on one part, from its request, the model's budget and the context left."""

    tokens: int
    min_pixels: int | None = None
    max_pixels: int | None = None
    frames: int = 1
    alone: bool = True
    """Whether the prompt has no other image."""


@dataclass(frozen=True, slots=True)
class Plan:
    """How to decode a source. The source and its plan are together the key in the cache."""

    size: Size
    """What to scale the picture to."""
    canvas: Size
    """The size after padding, where the model cannot take `size` itself."""
    tokens: int
    expansion: tuple[int, ...] = ()
    frames: int = 1
    """How many to sample."""
    repeats: int = 0
    """How many copies of the last frame to append."""
    fps: float | None = None
    """The rate of the sampled frames, if it is not their number over the clip's length."""
