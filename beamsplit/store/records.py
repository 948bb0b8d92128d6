"""Records of one kind, such as batches. A record may have a file and logs, and may be a job.

A job is worked on by whichever ingress holds its lease. Time decides only when another may take it.
Whether a write counts is decided by the lease's token, so the nodes' clocks need not agree."""

import builtins
import math
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import msgspec

from beamsplit.errors import Unavailable
from beamsplit.store.files import FileStore, StoredFile
from beamsplit.store.space import Space
from beamsplit.store.table import (
    LAST,
    ROW_BYTES,
    RowTable,
    Transaction,
    Versioned,
    decode,
    make_key,
    split_key,
)

T = TypeVar("T")

EXPIRY = "record-expiry"


@dataclass(frozen=True)
class Record(Generic[T]):
    id: str
    owner: str
    data: T
    file: StoredFile | None
    expires_at: float


@dataclass(frozen=True)
class Lease:
    id: str
    owner: str
    token: bytes
    lapses: int = 0
    """How often the job's lease has lapsed, instead of being handed back."""
    stalls: int = 0
    """How many of those came in a row. The holder resets this once the job makes progress."""


class LeaseLost(Exception):
    """Another ingress has claimed the job, or it has been finished or deleted."""


class _RecordRow(Versioned):
    expires_at: float
    file: StoredFile | None
    data: msgspec.Raw


class _Claim(msgspec.Struct):
    owner: str
    until: float
    """0 if the job was handed back."""
    lapses: int = 0
    stalls: int = 0


def make_record_id(prefix: str) -> str:
    """Makes an id that sorts by time, to a sixteenth of a millisecond, as lists are ordered."""
    return f"{prefix}{int(time.time() * 16_000):012x}{secrets.token_hex(6)}"


class RecordStore(Generic[T]):
    """An owner is as `ResponseStore` describes. `shape` is any type that msgspec can decode.

    A record of an older version is decoded as `shape` too, and a newer one is refused."""

    def __init__(
        self,
        table: RowTable,
        space: Space,
        files: FileStore,
        kind: str,
        shape: type[T],
        version: int,
    ) -> None:
        self._table, self._space, self._files = table, space, files
        self._kind, self._shape, self._version = kind, shape, version

    async def create(
        self,
        record_id: str,
        owner: str,
        data: T,
        ttl_s: float,
        file: StoredFile | None = None,
        lease_s: float | None = None,
        must_fit: bool = True,
    ) -> Lease | None:
        """Stores a record, unless its id is taken. Raises `TooLarge` if it must fit, and cannot.

        With `lease_s` it is a job, which the caller holds for that long. `file` may be another
        record's, and then lasts as long as either does."""
        owner, change, lease = owner.splitlines()[0], Transaction(), None
        row = _RecordRow(self._version, owner, time.time() + ttl_s, file, _encode(data))
        key, encoded = self._key("record", record_id), msgspec.msgpack.encode(row)
        change.replace(key, None, encoded)
        change.put[self._key("list", owner, record_id)] = b""
        change.move_expiry(EXPIRY, [self._kind, record_id], math.inf, row.expires_at)
        self._charge(change, record_id, owner, size := len(encoded) + ROW_BYTES)
        if lease_s is not None:
            self._grant(change, lease := Lease(record_id, owner, secrets.token_bytes(16)), lease_s)
        if must_fit:
            await self._space.require(owner, size)
        while True:
            if file:
                await self._files.count_holder(change, file, 1)
            if await self._table.commit(change):
                return lease
            if (await self._table.get([key]))[0]:
                return None

    async def get(self, record_id: str, owner: str | None) -> Record[T] | None:
        """Another owner's record looks like a missing one. With no owner, any is given."""
        (data,) = await self._table.get([self._key("record", record_id)])
        row = self._open(record_id, data, owner)
        return self._present(record_id, row) if row else None

    async def list(
        self, owner: str | None, limit: int, after: str | None = None, newest_first: bool = True
    ) -> list[Record[T]]:
        """Lists records in the order of their ids. `after` need not exist any more."""
        owners = [("record",)] if owner is None else [("list", o) for o in owner.splitlines()]
        prefixes = [self._key(*parts) for parts in owners]
        records: list[Record[T]] = []
        while len(records) < limit:
            wanted, keys = limit - len(records), []
            for prefix in prefixes:
                bound = "" if after is None else f"{prefix}/{make_key(after)}"
                low, high = ("", bound) if newest_first else (bound, "")
                keys += await self._table.scan(prefix, wanted, low, high, newest_first)
            ids = sorted((split_key(key)[-1] for key in keys), reverse=newest_first)[:wanted]
            values = await self._table.get([self._key("record", each) for each in ids])
            for after, data in zip(ids, values, strict=True):
                if row := self._open(after, data, owner):
                    records.append(self._present(after, row))
            if len(ids) < wanted:
                break
        return records

    async def update(
        self,
        record_id: str,
        change: Callable[[T], T],
        lease: Lease | None = None,
        finish: bool = False,
        ttl_s: float | None = None,
        drop_logs: bool = False,
    ) -> Record[T] | None:
        """Replaces a record's data with `change(data)`, which runs again after a conflict.

        `finish` ends its job and lets go of its file, and with `drop_logs` erases its logs too.
        `ttl_s` gives it a new lifetime from now."""
        while True:
            writes = Transaction()
            if not (record := await self._edit(writes, record_id, change, lease, ttl_s, finish)):
                return None
            if await self._table.commit(writes):
                break
        if not finish:
            return record
        # The job is finished whatever follows. What an outage leaves here expires later.
        with suppress(Unavailable):
            if record.file:
                await self._files.discard(record.file)
            if drop_logs:
                await self._drop_logs(record)
        return replace(record, file=None)

    async def delete(self, record_id: str, if_expired: bool = False) -> None:
        """Erases a record of any version. Crashing midway leaves the rest to the next sweep."""
        key, size_key = self._key("record", record_id), self._key("size", record_id)
        while (found := await self._table.get([key, size_key]))[0]:
            row, change = msgspec.msgpack.decode(found[0], type=_RecordRow), Transaction()
            if if_expired and row.expires_at > time.time():
                return
            if row.expires_at:
                # First it is hidden, and its lease ends, so that nothing more is added to it.
                hidden = msgspec.structs.replace(row, expires_at=0)
                change.replace(key, found[0], msgspec.msgpack.encode(hidden))
                change.move_expiry(EXPIRY, [self._kind, record_id], row.expires_at, 0)
                change.put[self._key("list", row.owner, record_id)] = None
                await self._end_job(change, record_id, row.file)
            else:
                await self._remove_logs(record_id)
                if row.file:
                    await self._files.discard(row.file)
                change.replace(key, found[0], None)
                change.replace(size_key, found[1], None)
                change.move_expiry(EXPIRY, [self._kind, record_id], 0, math.inf)
                self._space.charge(change, row.owner, -int(found[1] or 0))
            await self._table.commit(change)

    async def claim(self, lease_s: float, most: int = 1) -> builtins.list[Lease]:
        """Takes the oldest jobs whose leases have lapsed.

        A job that keeps stalling may be what kills its ingress, so a call takes only one such.
        Jobs that only shared its ingress can then make progress, and are not ended with it."""
        leases: list[Lease] = []
        for key, data in (await self._table.read_all(self._key("job"))).items():
            claim = msgspec.msgpack.decode(data, type=_Claim)
            if len(leases) == most or claim.until > time.time():
                continue
            has_lapsed = claim.until > 0
            lapses, stalls = claim.lapses + has_lapsed, claim.stalls + has_lapsed
            if stalls > 1 and any(lease.stalls > 1 for lease in leases):
                continue
            lease = Lease(split_key(key)[-1], claim.owner, secrets.token_bytes(16), lapses, stalls)
            self._grant(change := Transaction(expect={key: data}), lease, lease_s)
            if await self._table.commit(change):
                leases.append(lease)
        return leases

    async def renew(self, lease: Lease, lease_s: float) -> Record[T]:
        """Extends a lease, or with 0 hands the job back. Returns the record as it now is."""
        change = Transaction(expect={self._key("token", lease.id): lease.token})
        change.put[self._key("job", lease.id)] = _encode_claim(lease, lease_s)
        if await self._table.commit(change) and (record := await self.get(lease.id, None)):
            return record
        raise LeaseLost

    async def append(
        self,
        lease: Lease,
        log: str,
        entries: Mapping[int, bytes],
        change: Callable[[T], T] | None = None,
    ) -> None:
        """Adds entries to one of a job's logs. An index that is already written keeps its value.

        `change` updates the record in the same commit, unless every index was already written.
        It evicts if it can but is never refused, so that finished work is not lost."""
        new = {self._key("log", lease.id, log, index): data for index, data in entries.items()}
        await self._space.make_room(lease.owner, sum(map(len, new.values())))
        while True:
            writes = Transaction(dict.fromkeys(new), put=dict(new))
            writes.expect[token_key := self._key("token", lease.id)] = lease.token
            size = sum(len(data) + ROW_BYTES for data in new.values())
            self._charge(writes, lease.id, lease.owner, size)
            if change and new:
                await self._edit(writes, lease.id, change, lease)
            if await self._table.commit(writes):
                return
            token, *written = await self._table.get([token_key, *new])
            if token != lease.token:
                raise LeaseLost
            new = {key: new[key] for key, old in zip(new, written, strict=True) if old is None}

    async def read(
        self, record_id: str, log: str, start: int = 0, limit: int = 1000
    ) -> dict[int, bytes]:
        """Reads a log's entries in order, from index `start`. Large entries make it stop early."""
        prefix = self._key("log", record_id, log)
        after = f"{prefix}/{make_key(start - 1)}{LAST}" if start > 0 else ""
        keys = await self._table.scan(prefix, limit, after)
        found = zip(keys, await self._table.get_some(keys), strict=False)
        return {_read_index(key): data for key, data in found if data is not None}

    async def indexes(self, record_id: str, log: str) -> builtins.list[int]:
        pages = self._table.walk(self._key("log", record_id, log))
        return [_read_index(key) async for page in pages for key in page]

    async def _edit(
        self,
        writes: Transaction,
        record_id: str,
        change: Callable[[T], T],
        lease: Lease | None,
        ttl_s: float | None = None,
        finish: bool = False,
    ) -> Record[T] | None:
        key, token_key = self._key("record", record_id), self._key("token", record_id)
        data, token = await self._table.get([key, token_key])
        row = self._open(record_id, data, None)
        if lease:
            if not row or token != lease.token:
                raise LeaseLost
            writes.expect[token_key] = token
        if not (row and data):
            return None
        changed = change(self._present(record_id, row).data)
        expires_at = row.expires_at if ttl_s is None else time.time() + ttl_s
        edited = _RecordRow(self._version, row.owner, expires_at, row.file, _encode(changed))
        if finish:
            await self._end_job(writes, record_id, row.file)
            edited.file = None
        writes.replace(key, data, encoded := msgspec.msgpack.encode(edited))
        if ttl_s is not None:
            writes.move_expiry(EXPIRY, [self._kind, record_id], row.expires_at, expires_at)
        self._charge(writes, record_id, row.owner, len(encoded) - len(data))
        return Record(record_id, row.owner, changed, row.file, expires_at)

    async def _end_job(self, change: Transaction, record_id: str, file: StoredFile | None) -> None:
        """Adds to `change` that the record has no lease, and no longer holds its file."""
        for role in ("job", "token"):
            change.put[self._key(role, record_id)] = None
        if file:
            await self._files.count_holder(change, file, -1)

    async def _remove_logs(self, record_id: str) -> None:
        async for entries in self._table.walk(self._key("log", record_id)):
            await self._table.remove(entries)

    async def _drop_logs(self, record: Record[T]) -> None:
        await self._remove_logs(record.id)
        keys = [self._key("record", record.id), self._key("size", record.id)]
        data, size = values = await self._table.get(keys)
        if data and size:
            change = Transaction(expect=dict(zip(keys, values, strict=True)))
            self._charge(change, record.id, record.owner, len(data) + ROW_BYTES - int(size))
            await self._table.commit(change)

    def _open(self, record_id: str, data: bytes | None, owner: str | None) -> _RecordRow | None:
        if data is None:
            return None
        row = msgspec.msgpack.decode(data, type=_RecordRow)
        if row.expires_at <= time.time() or not (owner is None or row.owner in owner.splitlines()):
            return None
        return decode(data, _RecordRow, self._version, repr(record_id))

    def _present(self, record_id: str, row: _RecordRow) -> Record[T]:
        data = msgspec.msgpack.decode(row.data, type=self._shape)
        return Record(record_id, row.owner, data, row.file, row.expires_at)

    def _grant(self, change: Transaction, lease: Lease, lease_s: float) -> None:
        change.put[self._key("token", lease.id)] = lease.token
        change.put[self._key("job", lease.id)] = _encode_claim(lease, lease_s)

    def _charge(self, change: Transaction, record_id: str, owner: str, size: int) -> None:
        change.add[self._key("size", record_id)] += size
        self._space.charge(change, owner, size)

    def _key(self, role: str, *parts: str | int) -> str:
        return make_key(role, self._kind, *parts)


def _encode(data: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(data))


def _encode_claim(lease: Lease, lease_s: float) -> bytes:
    until = time.time() + lease_s if lease_s else 0
    return msgspec.msgpack.encode(_Claim(lease.owner, until, lease.lapses, lease.stalls))


def _read_index(key: str) -> int:
    return int(key.rpartition("/")[2])
