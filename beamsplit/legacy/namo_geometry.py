"""How Namo sizes an image: sides between two bounds, in whole cells, and a token for each cell."""

from dataclasses import dataclass

from beamsplit.media.plans import Plan, Size, Wish


@dataclass(frozen=True)
class Edges:
    cell: int
    shortest: int
    longest: int

    def image(self, size: Size, wish: Wish) -> Plan:
        longest = self.longest
        while (grid := self._grid(size, longest)).area > wish.tokens and longest > self.cell:
            longest -= self.cell
        sized = grid.scaled(self.cell)
        return Plan(sized, sized, grid.area)

    def _grid(self, size: Size, longest: int) -> Size:
        """A thin image is squashed, not cropped."""
        scaled = size.scaled(max(min(1, longest / max(size)), self.shortest / min(size)))
        return Size(*(max(1, min(side, longest) // self.cell) for side in scaled))
