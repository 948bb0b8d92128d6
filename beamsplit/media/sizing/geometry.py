"""The three ways in which known families turn pixels into tokens, as plain arithmetic.

Each plans a size that the model's processor accepts as it is or would have chosen itself, and
counts the tokens that the processor will make of it.
"""

import math
from dataclasses import dataclass, replace

from beamsplit.media.plans import Bounds, Header, Plan, Size

QWEN_MAX_ASPECT = 200
QWEN_MAX_FRAME_TOKENS = 768
# A smaller frame shows too little, so a clip that must shrink further loses frames instead.
QWEN_MIN_FRAME_TOKENS = 64
# Beyond this a centre crop would show under a quarter of the picture.
MAX_CROPPED_ASPECT = 4


@dataclass(frozen=True)
class Patches:
    """The Qwen models: any size in whole cells, and a token for each cell."""

    cell: int
    min_tokens: int
    frames_per_cell: int

    def image(self, size: Size, bounds: Bounds) -> Plan:
        most = max(bounds.tokens, self.min_tokens) * self.cell**2
        most = max(min(most, bounds.max_pixels or most), self.cell**2)
        least = min(bounds.min_pixels or self.min_tokens * self.cell**2, most)
        grid = self._natural_grid(size, least, most)
        short = min(grid)
        long = min(max(grid), most // self.cell**2 // short, short * QWEN_MAX_ASPECT)
        allowed = Size(short, long) if grid.height == short else Size(long, short)
        canvas = allowed.scale(self.cell)
        too_thin = allowed != grid or size.aspect > QWEN_MAX_ASPECT
        return Plan(size.within(canvas) if too_thin else canvas, canvas, allowed.area)

    def video(self, clip: Header, bounds: Bounds) -> Plan:
        def frame(tokens: int) -> Plan:
            return self.image(clip.size, replace(bounds, tokens=tokens))

        affordable = max(1, bounds.tokens // frame(QWEN_MIN_FRAME_TOKENS).tokens)
        frames = min(bounds.frames, affordable * self.frames_per_cell)
        groups = math.ceil(frames / self.frames_per_cell)
        each = frame(min(bounds.tokens // groups, QWEN_MAX_FRAME_TOKENS))
        repeats = groups * self.frames_per_cell - frames
        return replace(each, tokens=each.tokens * groups, frames=frames, repeats=repeats)

    def _natural_grid(self, size: Size, least: int, most: int) -> Size:
        """Computes qwen's `smart_resize` in cells, down to the order of its floating-point
        steps."""
        grid = Size(*(round(side / self.cell) for side in size))
        if grid.area * self.cell**2 < least:
            growth = math.sqrt(least / size.area)
            grid = Size(*(math.ceil(side * growth / self.cell) for side in size))
        if grid.area * self.cell**2 > most:
            shrink = math.sqrt(size.area / most)
            grid = Size(*(max(1, math.floor(side / shrink / self.cell)) for side in size))
        return grid


@dataclass(frozen=True)
class Square:
    """LLaVA-1.5: one square, whatever the picture."""

    side: int
    tokens: int

    def image(self, size: Size, bounds: Bounds) -> Plan:
        if size.aspect > MAX_CROPPED_ASPECT:
            square = Size(self.side, self.side)
            return Plan(size.scale(self.side / max(size)), square, self.tokens)
        scaled = Size(*(self.side * side // min(size) for side in size))
        return Plan(scaled, scaled, self.tokens)


@dataclass(frozen=True)
class Tiles:
    """LLaVA-NeXT and OneVision: an overview, then the tiles of the grid that fits best."""

    side: int
    features: int
    """How many features lie along one side of a tile."""
    grids: tuple[Size, ...]
    max_tiles: int | None = None
    """Past this many tiles' worth, OneVision pools the features."""
    lone_image_tiles: bool = False

    def image(self, size: Size, bounds: Bounds) -> Plan:
        tile = Size(self.side, self.side)
        if self.lone_image_tiles and not bounds.alone:
            # The processor pads before it scales, so twice the size keeps the padded edge sharp.
            return replace(self._plan(size.within(tile.scale(2))), tokens=self.features**2 + 1)
        natural = self._natural(size)
        if natural.tokens <= bounds.tokens:
            return natural
        plans = [self._plan(natural.size.within(box)) for box in (*self.grids, tile)]
        affordable = max(bounds.tokens, min(plan.tokens for plan in plans))
        return max(
            (plan for plan in plans if plan.tokens <= affordable), key=lambda plan: plan.size.area
        )

    def video(self, clip: Header, bounds: Bounds) -> Plan:
        each = math.ceil(self.features / 2) ** 2
        frames = max(1, min(bounds.frames, (bounds.tokens - 1) // each))
        tile = Size(self.side, self.side)
        return Plan(tile, tile, frames * each + 1, frames=frames)

    def _natural(self, size: Size) -> Plan:
        """Shrinks an image to its grid, rounding in the direction that keeps its token count."""
        grid = self._find_best_grid(size)
        scale = min(1, grid.height / size.height, grid.width / size.width)
        plans = [
            self._plan(Size(*(max(1, whole(round(side * scale, 7))) for side in size)))
            for whole in (math.ceil, math.floor)
        ]
        return min(plans, key=lambda plan: abs(plan.tokens - self._count_tokens(size)))

    def _plan(self, size: Size) -> Plan:
        # A thinner picture would not cover even one row of features.
        canvas = size.pad(max_aspect=self.features * max(map(max, self.grids)) // self.side)
        return Plan(size, canvas, self._count_tokens(canvas))

    def _find_best_grid(self, size: Size) -> Size:
        def merit(grid: Size) -> tuple[int, int]:
            scale = min(grid.width / size.width, grid.height / size.height)
            shown = min(int(size.width * scale) * int(size.height * scale), size.area)
            return shown, -grid.area

        return max(self.grids, key=merit)

    def _count_tokens(self, size: Size) -> int:
        rows, columns = (side // self.side * self.features for side in self._find_best_grid(size))
        if size.width / size.height > columns / rows:
            rows -= (rows - int(round(size.height * (columns / size.width), 7))) // 2 * 2
        else:
            columns -= (columns - int(round(size.width * (rows / size.height), 7))) // 2 * 2
        if self.max_tiles:
            excess = math.sqrt(rows * columns / (self.max_tiles * self.features**2))
            if excess > 1.1:
                rows, columns = int(rows // excess), int(columns // excess)
        # Each row ends with a newline embedding.
        return self.features**2 + rows * (columns + 1)
