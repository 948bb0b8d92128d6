"""How Namo sizes an image: sides between two bounds, in whole cells, and a token for each cell."""

from dataclasses import dataclass

from beamsplit.checkpoint import Checkpoint
from beamsplit.media.plans import Bounds, Plan, Size


@dataclass(frozen=True)
class Edges:
    cell: int
    shortest: int
    longest: int

    def image(self, size: Size, bounds: Bounds) -> Plan:
        longest = self.longest
        while (grid := self._fit_grid(size, longest)).area > bounds.tokens and longest > self.cell:
            longest -= self.cell
        sized = grid.scale(self.cell)
        return Plan(sized, sized, grid.area)

    def _fit_grid(self, size: Size, longest: int) -> Size:
        """Counts the cells on each side. A thin image is squashed, not cropped."""
        scaled = size.scale(max(min(1, longest / max(size)), self.shortest / min(size)))
        return Size(*(max(1, min(side, longest) // self.cell) for side in scaled))


def read_edges(checkpoint: Checkpoint) -> Edges:
    return Edges(checkpoint.model_config.image_cell, *checkpoint.model_config.image_edges)
