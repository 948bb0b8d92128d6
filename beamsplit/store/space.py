"""Shares a limit on bytes among owners, so that a full store costs only those who hold the most."""

import math
import time
from collections.abc import Awaitable, Callable

from beamsplit.errors import TooLarge
from beamsplit.store.table import RowTable, Transaction, make_key, split_key

CAPACITY_S = 60
# If this many bytes were free within this many seconds, a write skips reading the total.
AMPLE_BYTES, AMPLE_S = 512 * 2**20, 1

Evict = Callable[[str, int, str], Awaitable[bool]]
"""Takes an owner, how many bytes are wanted, and the id of a response that must stay. Erases the
owner's oldest responses, and returns whether there were any."""


class Space:
    """Counts each owner's bytes under one setting of the store."""

    def __init__(self, table: RowTable, setting: str, limit: int, has_rows: bool) -> None:
        self._table, self._setting, self._limit, self._has_rows = table, setting, limit, has_rows
        self._total, self._owners = make_key("total", setting), make_key("held", setting)
        self._capacity, self._capacity_at = math.inf, -math.inf
        self._free, self._free_at = 0, -math.inf
        self.evict: Evict | None = None

    def charge(self, change: Transaction, owner: str, size: int) -> None:
        change.add[self._total] += size
        change.add[f"{self._owners}/{make_key(owner)}"] += size

    async def require(self, owner: str, size: int, keep: str = "") -> None:
        if not await self.make_room(owner, size, keep):
            limit = await self._read_limit()
            cause = f"store.{self._setting}" if limit == self._limit else "Redis's maxmemory"
            raise TooLarge(
                f"There is no room to store {size:,} bytes more: the store holds {limit:,} "
                f"({cause}), and this API key or team has its share. Delete files or batches.",
                code="store_full",
            )

    async def make_room(self, owner: str, size: int, keep: str = "") -> bool:
        """Evicts until `size` more bytes fit. Returns whether the owner may store them.

        Only an owner that holds more than an equal share loses anything, or is refused. If those
        have nothing that can be evicted, a smaller owner may take the store over its limit."""
        limit = await self._read_limit()
        if size > limit:
            return False
        self._free -= size
        if self._free > AMPLE_BYTES and time.monotonic() < self._free_at + AMPLE_S:
            return True
        while (lacking := await self._measure_lack(limit, size)) > 0:
            counts = await self._table.read_all(self._owners)
            held = {split_key(key)[-1]: int(count) for key, count in counts.items()}
            held[owner] = held.get(owner, 0) + size
            share = limit // len(held)
            for large in sorted(held, key=held.__getitem__, reverse=True):
                if held[large] <= share:
                    return True
                wanted = min(lacking, held[large] - share)
                if self.evict and await self.evict(large, wanted, keep):
                    break
                if large == owner:
                    return False
        return True

    async def _measure_lack(self, limit: int, size: int) -> int:
        (total,) = await self._table.get([self._total])
        self._free, self._free_at = limit - int(total or 0) - size, time.monotonic()
        return -self._free

    async def _read_limit(self) -> int:
        if self._has_rows and time.monotonic() > self._capacity_at + CAPACITY_S:
            self._capacity, self._capacity_at = await self._table.read_capacity(), time.monotonic()
        return int(min(self._limit, self._capacity))
