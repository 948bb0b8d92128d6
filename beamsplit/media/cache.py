"""Two ways not to do the same work twice. Both belong to one event loop."""

import asyncio
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")
# Charged for the key and the bookkeeping, so that tiny entries are bounded too.
ENTRY_BYTES = 1024


class Entry(NamedTuple):
    value: Any
    size: int
    expires: float


class Cache:
    """Bounded in bytes. The entry used longest ago goes first."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable) -> Any:
        entry = self._entries.get(key)
        if entry is None or entry.expires <= monotonic():
            self._drop(key)
            return None
        self._entries.move_to_end(key)
        return entry.value

    def put(self, key: Hashable, value: object, size: int = 0, expires: float = math.inf) -> None:
        self._drop(key)
        size += ENTRY_BYTES
        if size > self._max_bytes or expires <= monotonic():
            return
        self._entries[key] = Entry(value, size, expires)
        self._bytes += size
        while self._bytes > self._max_bytes:
            self._drop(next(iter(self._entries)))

    def _drop(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self._bytes -= entry.size


class Flights(Generic[T]):
    """Callers with the same key share one task, which lasts while any of them waits."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}
        self._waiting: Counter[Hashable] = Counter()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._tasks

    async def join(self, key: Hashable, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(start())
        self._waiting[key] += 1
        try:
            return await asyncio.shield(self._tasks[key])
        finally:
            self._waiting[key] -= 1
            if not self._waiting[key]:
                del self._waiting[key]
                self._tasks.pop(key).cancel()
