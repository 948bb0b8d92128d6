"""What the store needs from whatever keeps its rows and its files.

A backend knows nothing of teams, expiry or leases. Those are built on these calls."""

from collections.abc import Mapping, Sequence
from typing import Protocol

# A backend that takes longer than this over a small call counts as down.
TIMEOUT_S = 5
SLOWEST_BYTES_PER_S = 10**7
# A read stops once it has this much, so that no message grows with the data.
READ_BYTES = 8 * 2**20

Span = tuple[str, int, int]
"""An object's name, and where a range of its bytes starts and stops."""


class StoreDown(Exception):
    """The store cannot be used.

    Its message goes to the log, so it must hold no record and no password."""


class Rows(Protocol):
    """Values under ASCII keys, in the order of the keys. Each call may raise `StoreDown`."""

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """Returns the first keys' values: at least one, and then no more after `READ_BYTES`."""

    async def scan(self, after: str, before: str, limit: int, is_reversed: bool) -> list[str]:
        """Lists the keys that lie strictly between two others."""

    async def commit(
        self,
        expect: Mapping[str, bytes | None],
        at_least: Mapping[str, int],
        put: Mapping[str, bytes | None],
        add: Mapping[str, int],
    ) -> bool:
        """If `expect` and `at_least` hold, makes all the writes at once, durably, and returns True.

        None stands for no row. A counter is a number in decimal, and has no row while it is 0."""

    async def read_capacity(self) -> float:
        """Returns how many bytes of rows it can hold, which may be infinite."""


class Objects(Protocol):
    """The pieces of files, by name. Each call may raise `StoreDown`."""

    async def write(self, name: str, data: bytes) -> None: ...

    async def read(self, spans: Sequence[Span]) -> list[bytes] | None:
        """Returns None if any of the objects is missing."""

    async def remove(self, names: Sequence[str]) -> None: ...


def allow_seconds(*arguments: object) -> float:
    """Returns how long a call may take. One that carries a large write gets longer."""
    values = (v for each in arguments for v in (each.values() if type(each) is dict else [each]))
    return TIMEOUT_S + sum(len(v) for v in values if type(v) is bytes) / SLOWEST_BYTES_PER_S
