"""A cache for finished work, and sharing of work in progress. Both belong to one event loop."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

from cachetools import TLRUCache

T = TypeVar("T")
# Each entry is charged this much for its key and bookkeeping, so that tiny ones are bounded too.
ENTRY_BYTES = 1024


class Entry(NamedTuple):
    value: Any
    size: int
    expires: float


class Cache:
    """An LRU cache that is bounded in bytes, with an expiry time for each entry."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: TLRUCache[Hashable, Entry] = TLRUCache(
            max_bytes, lambda _, entry, now: entry.expires, monotonic, lambda entry: entry.size
        )

    def get(self, key: Hashable) -> Any:
        return entry.value if (entry := self._entries.get(key)) else None

    def put(self, key: Hashable, value: object, size: int = 0, expires: float = math.inf) -> None:
        if size + ENTRY_BYTES <= self._entries.maxsize:
            self._entries[key] = Entry(value, size + ENTRY_BYTES, expires)


class SingleFlight(Generic[T]):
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
