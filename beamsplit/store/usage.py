"""Each day's usage, and how far each replica's time has been counted into it."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple, TypeVar

import msgspec

from beamsplit.store.table import LAST, RowTable, Transaction, decode, make_key, split_key

T = TypeVar("T")

VERSION = 1
KEPT_DAYS = 400
# If a replica's or an ingress's row is not written for this long, assume that it has gone.
STALE_S = 30 * 24 * 3600
DAYS, REPLICAS, WRITERS = "usage", "usage-replica", "usage-writer"


class Payer(NamedTuple):
    team: str
    model: str
    tier: str


class Amounts(msgspec.Struct):
    requests: int = 0
    failed_requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    gpu_seconds: float = 0

    def add(self, other: "Amounts") -> None:
        for name in Amounts.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


Entries = defaultdict[tuple[date, Payer], Amounts]


class _DayRow(Amounts):
    version: int = VERSION


class ReplicaRow(msgspec.Struct):
    counted_until: float
    busy_s: float = 0
    """Since then, how long it had work."""
    work: list[tuple[Payer, float]] = []
    """Since then, how long each payer's replies ran on it, added together."""
    version: int = VERSION


class _WriterRow(msgspec.Struct):
    counted_until: float
    write_id: str
    version: int = VERSION


CountTime = Callable[[str, ReplicaRow | None, Entries], ReplicaRow]
"""Takes a replica's id and row, adds its time to the entries, and returns its new row."""


class UsageStore:
    """One ingress's access to the usage, which all of them add to."""

    def __init__(self, table: RowTable) -> None:
        self._table, self._writer = table, make_key(WRITERS, secrets.token_hex(8))

    async def add(
        self, write_id: str, entries: Entries, replicas: Sequence[str], count_time: CountTime
    ) -> None:
        """Adds the entries, and these replicas' time, in one commit.

        After a failure it may have been made all the same. Call again with the same `write_id`,
        before any other, and it is counted once."""
        keys = [self._writer, *(make_key(REPLICAS, replica) for replica in replicas)]
        while True:
            last, *stored = await self._table.get(keys)
            if last and _decode(last, _WriterRow).write_id == write_id:
                return
            change, added = Transaction(), Entries(Amounts)
            change.replace(self._writer, last, _encode(_WriterRow(time.time(), write_id)))
            for entry, amounts in entries.items():
                added[entry].add(amounts)
            for replica, key, data in zip(replicas, keys[1:], stored, strict=True):
                row = count_time(replica, _decode(data, ReplicaRow) if data else None, added)
                change.replace(key, data, _encode(row))
            days = {make_key(DAYS, str(day), *payer): each for (day, payer), each in added.items()}
            for key, data in zip(days, await self._table.get(list(days)), strict=True):
                total = _decode(data, _DayRow) if data else _DayRow()
                total.add(days[key])
                change.replace(key, data, _encode(total))
            if await self._table.commit(change):
                return

    async def read(
        self, start: date, end: date, team: str | None, columns: Sequence[str]
    ) -> Mapping[tuple[str, ...], Amounts]:
        """Sums the days from `start` to `end`, inclusive, by some of `day` and `Payer`'s fields.

        With no team it covers all of them, and the time that nobody used."""
        positions = [("day", *Payer._fields).index(column) + 1 for column in columns]
        own, totals = make_key(team or ""), defaultdict[tuple[str, ...], Amounts](Amounts)
        first, last = make_key(DAYS, str(start)), make_key(DAYS, str(end)) + LAST
        async for page in self._table.walk(DAYS, first, last):
            keys = [key for key in page if team is None or key.split("/")[2] == own]
            for key, data in zip(keys, await self._table.get(keys), strict=True):
                if data:
                    parts = split_key(key)
                    totals[tuple(parts[n] for n in positions)].add(_decode(data, _DayRow))
        return totals

    async def sweep(self) -> None:
        oldest = find_day(time.time()) - timedelta(KEPT_DAYS)
        async for keys in self._table.walk(DAYS, before=make_key(DAYS, str(oldest))):
            await self._table.remove(keys)
        for prefix in (REPLICAS, WRITERS):
            change = Transaction()
            for key, data in (await self._table.read_all(prefix)).items():
                if msgspec.msgpack.decode(data)["counted_until"] < time.time() - STALE_S:
                    change.replace(key, data, None)
            if change.put:
                await self._table.commit(change)


def find_day(moment: float) -> date:
    return datetime.fromtimestamp(moment, UTC).date()


def _decode(data: bytes, shape: type[T]) -> T:
    return decode(data, shape, VERSION, "Usage")


_encode = msgspec.msgpack.encode
