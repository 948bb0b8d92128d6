"""How many lines of batches are open at once."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from weakref import WeakValueDictionary

from beamsplit.admission.usage import UsageRecord
from beamsplit.pipeline.gateway import Gateway
from beamsplit.runtime.memory import MemoryPool

# One line runs in each slot and another waits for it, so no slot idles, and the model scales up.
LINES_PER_SLOT = 2
FEWEST_LINES = 16
REVIEW_S = 0.1
# Each running batch has a copy of its input on the ingress's disk, and an index of it in memory.
BATCHES_PER_TEAM = 8
LINE_MEMORY_BYTES = 256 * 2**20


class Window:
    """The open lines of one team for one model's name. Its batches take turns to open one."""

    def __init__(self, gateway: Gateway, memory: MemoryPool) -> None:
        self.latest: UsageRecord | None = None
        """The latest line's, which shows the model that the name stands for."""
        self._gateway, self._memory = gateway, memory
        self.open, self._size = 0, FEWEST_LINES
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def enter(self, size: int) -> None:
        """Waits until a line of `size` bytes may open."""
        async with self._turn:
            while self.open >= self._measure():
                self._freed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(REVIEW_S):
                        await self._freed.wait()
            await self._memory.claim(size)
            self.open += 1

    def leave(self, size: int, _: object = None) -> None:
        self._memory.release(size)
        self.open -= 1
        self._freed.set()

    def _measure(self) -> int:
        catalogue, name = self._gateway.catalogue, self.latest.model if self.latest else ""
        if (model := catalogue.bases.get(name, name)) in catalogue.settings:
            queue = self._gateway.admission.queue_of(model)
            self._size = max(FEWEST_LINES, LINES_PER_SLOT * queue.slots if queue else 0)
        return self._size


class Windows:
    """What all the batches at one ingress share."""

    def __init__(self, gateway: Gateway) -> None:
        self._memory = MemoryPool(LINE_MEMORY_BYTES)
        self.batches = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(BATCHES_PER_TEAM)
        )
        """By team."""
        self._gateway = gateway
        self._windows = WeakValueDictionary[tuple[str, str], Window]()

    def get(self, team: str, model: str) -> Window:
        if (window := self._windows.get((team, model))) is None:
            window = self._windows[team, model] = Window(self._gateway, self._memory)
        return window
