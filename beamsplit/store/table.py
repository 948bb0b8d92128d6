"""The store's rows: how keys are made, and how several rows are read and changed at once."""

import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import quote, unquote

import msgspec

from beamsplit.errors import Unavailable
from beamsplit.store.backend import Rows, StoreDown

T = TypeVar("T")

PAGE_ROWS = 1000
# About what a row's key and its entries in indexes take.
ROW_BYTES = 256
# Sorts after every character of a key.
LAST = "\x7f"
REPEAT_LOG_S = 60


class _Header(msgspec.Struct):
    version: int
    """Of the format. Adding a field that has a default does not need a new one."""


class Versioned(_Header):
    """What every version of a record starts with."""

    owner: str


@dataclass
class Transaction:
    """Writes that are made together, and only if the checks hold. `Rows.commit` describes them."""

    expect: dict[str, bytes | None] = field(default_factory=dict)
    at_least: dict[str, int] = field(default_factory=dict)
    put: dict[str, bytes | None] = field(default_factory=dict)
    add: Counter[str] = field(default_factory=Counter)

    def replace(self, key: str, old: bytes | None, new: bytes | None) -> None:
        self.expect[key], self.put[key] = old, new

    def move_expiry(self, index: str, parts: Sequence[str], old: float, new: float) -> None:
        """Moves an entry in an index of times, in which an infinite time has none."""
        for when, value in ((old, None), (new, b"")):
            if when < math.inf:
                self.put[make_key(index, math.ceil(when * 1000), *parts)] = value


class RowTable:
    """Each call raises `Unavailable` if the backend is down."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._logged, self._logged_at = "", -math.inf

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        values: list[bytes | None] = []
        while len(values) < len(keys):
            values += await self.get_some(keys[len(values) : len(values) + PAGE_ROWS])
        return values

    async def get_some(self, keys: Sequence[str]) -> list[bytes | None]:
        """Reads the first of the keys, as many as one message holds."""
        with self.report_outages():
            return await self._rows.get(keys) if keys else []

    async def scan(
        self, prefix: str, limit: int, after: str = "", before: str = "", is_reversed: bool = False
    ) -> list[str]:
        """Lists the keys under `prefix`. `after` and `before` are whole keys."""
        low, high = after or f"{prefix}/", before or f"{prefix}/{LAST}"
        with self.report_outages():
            return await self._rows.scan(low, high, limit, is_reversed)

    async def walk(
        self, prefix: str, after: str = "", before: str = ""
    ) -> AsyncIterator[list[str]]:
        """Lists all the keys under `prefix`, a page at a time."""
        while keys := await self.scan(prefix, PAGE_ROWS, after, before):
            yield keys
            if len(keys) < PAGE_ROWS:
                return
            after = keys[-1]

    async def read_all(self, prefix: str) -> dict[str, bytes]:
        keys = [key async for page in self.walk(prefix) for key in page]
        return {k: v for k, v in zip(keys, await self.get(keys), strict=True) if v is not None}

    def walk_expired(self, index: str) -> AsyncIterator[list[str]]:
        return self.walk(index, before=make_key(index, int(time.time() * 1000)))

    async def commit(self, change: Transaction) -> bool:
        add = {key: amount for key, amount in change.add.items() if amount}
        with self.report_outages():
            return await self._rows.commit(change.expect, change.at_least, change.put, add)

    async def remove(self, keys: Sequence[str]) -> None:
        await self.commit(Transaction(put=dict.fromkeys(keys)))

    async def read_capacity(self) -> float:
        with self.report_outages():
            return await self._rows.read_capacity()

    @contextmanager
    def report_outages(self) -> Iterator[None]:
        try:
            yield
        except StoreDown as cause:
            if str(cause) != self._logged or time.monotonic() > self._logged_at + REPEAT_LOG_S:
                self._logged, self._logged_at = str(cause), time.monotonic()
                logging.getLogger(__name__).warning("The store is down: %s.", cause)
            raise Unavailable(
                "The store is down; the server's log has the cause. A request with store set to "
                "false and its whole conversation in input does not need it.",
                code="store_unavailable",
            ) from None


def make_key(*parts: str | int) -> str:
    """Joins parts so that none can reach into another, and numbers sort by their values."""
    return "/".join(
        f"{part:020}" if isinstance(part, int) else quote(part, ":", errors="surrogatepass")
        for part in parts
    )


def split_key(key: str) -> list[str]:
    return [unquote(part, errors="surrogatepass") for part in key.split("/")]


def decode(data: bytes, shape: type[T], version: int, name: str) -> T:
    """Decodes a record that has a `version`, unless a newer release wrote it."""
    if (found := msgspec.msgpack.decode(data, type=_Header).version) > version:
        raise Unavailable(
            f"{name} is stored in version {found} of its format, and this server reads up to "
            f"version {version}. A newer release of Beamsplit can read it.",
            code="store_version",
        )
    return msgspec.msgpack.decode(data, type=shape)
