"""Keeps records in memory: one process's or, through `shared.proxy`, the cluster's."""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import TLRUCache

from beamsplit.store.backend import Record, size_of

SWEEP_S = 60


class _Entry(NamedTuple):
    record: Record
    expires: float


class MemoryBackend:
    """Keeps records in memory. When it is full, the record that was used longest ago goes first."""

    def __init__(self) -> None:
        self._entries = _make_cache(0)
        self._sweep: asyncio.TimerHandle | None = None

    async def put(self, key: str, record: Record, ttl_s: float, max_bytes: int) -> None:
        # The limits come with each record, because the store outlives a change of config.
        if max_bytes != self._entries.maxsize:
            earlier, self._entries = self._entries, _make_cache(max_bytes)
            with earlier.timer:  # No entry expires while it is being copied.
                kept = {k: e for k, e in dict(earlier).items() if size_of(e.record) <= max_bytes}
            self._entries.update(kept)
        self._entries[key] = _Entry(record, time.monotonic() + ttl_s)
        if self._sweep is None:
            self._expire()

    async def get(self, keys: Sequence[str], fields: Sequence[str]) -> list[Record]:
        entries = map(self._entries.get, keys)
        return [{f: e.record[f] for f in fields if f in e.record} if e else {} for e in entries]

    async def delete(self, key: str) -> None:
        self._entries.pop(key, None)

    def _expire(self) -> None:
        """Drops expired records.

        The cache alone would hold an expired record until the next one is written."""
        self._entries.expire()
        loop = asyncio.get_running_loop()
        self._sweep = loop.call_later(SWEEP_S, self._expire) if self._entries else None


def _make_cache(max_bytes: int) -> "TLRUCache[str, _Entry]":
    return TLRUCache(
        max_bytes,
        ttu=lambda _key, entry, _now: entry.expires,
        getsizeof=lambda entry: size_of(entry.record),
    )
