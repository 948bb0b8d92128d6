"""Memory that a replica's requests share, so that big ones wait and small ones pass."""

import asyncio
from contextlib import nullcontext

# A larger claim counts as this share. It can then be granted, but never beside another like it.
LARGEST_SHARE = 0.4
# A claim of up to this share may overtake those that are waiting.
SMALL_SHARE = 1 / 16


class MemoryPool:
    """Lets a claim take at most half of the free memory, so that a smaller one still fits.

    It belongs to one event loop."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()

    def fits(self, size: int, held: int = 0) -> bool:
        """Whether a claim that now holds `held` bytes could hold `size` instead."""
        return 2 * self._charge(size) <= self.total - self.used + self._charge(held)

    def resize(self, size: int, held: int = 0) -> None:
        self.used += self._charge(size) - self._charge(held)
        if size < held:
            self._freed.set()

    async def claim(self, size: int) -> None:
        """Waits until the size fits, and takes it. The caller must `release` the same size."""
        async with self._line if size > SMALL_SHARE * self.total else nullcontext():
            while not self.fits(size):
                self._freed.clear()
                await self._freed.wait()
            self.resize(size)

    def release(self, size: int) -> None:
        self.resize(0, size)

    def _charge(self, size: int) -> int:
        return min(size, int(LARGEST_SHARE * self.total))
