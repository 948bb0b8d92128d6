"""The calls with which release 7f6a518 read and deleted its responses, which were of version 1."""

from collections.abc import Sequence
from typing import Protocol


class MemoryBackend(Protocol):
    """A cluster that is upgraded in place still runs that release's actor, which finds its
    records by this module and name. Each call may raise `StoreDown`."""

    async def get(self, keys: Sequence[str], fields: Sequence[str]) -> list[dict[str, bytes]]:
        """Returns the given fields of each record. A missing record has no fields."""

    async def delete(self, key: str) -> None: ...
