"""What the store needs from whatever keeps its records: the cluster's memory, or Redis."""

from collections.abc import Sequence
from typing import Protocol

Record = dict[str, bytes]
# A store that takes longer than this over one call counts as down.
TIMEOUT_S = 5


class StoreDown(Exception):
    """The store cannot be used.

    Its message goes to the log, so it must hold no record and no password."""


class StoreBackend(Protocol):
    """A record is written, expires and is deleted whole. Each call may raise `StoreDown`."""

    async def put(self, key: str, record: Record, ttl_s: float, max_bytes: int) -> None: ...

    async def get(self, keys: Sequence[str], fields: Sequence[str]) -> list[Record]:
        """Returns the given fields of each record. A missing record has no fields."""

    async def delete(self, key: str) -> None: ...


def size_of(record: Record) -> int:
    return sum(map(len, record.values()))
