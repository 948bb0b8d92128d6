"""The contents of files, which any ingress writes and reads a piece at a time."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from typing import Literal

import msgspec

from beamsplit.errors import NotFound, Unavailable
from beamsplit.store.backend import Objects
from beamsplit.store.space import Space
from beamsplit.store.table import RowTable, Transaction, Versioned, decode, make_key, split_key

VERSION = 1
PIECE_BYTES = 4 * 2**20
"""Part of the format."""
UNATTACHED_S = 3600
EXPIRY = "file-expiry"


class StoredFile(msgspec.Struct, frozen=True):
    name: str
    size: int


class _FileRow(Versioned):
    size: int = 0
    expires_at: float = math.inf
    holders: int = 0


class FileStore:
    """A file lasts while a record holds it. One that no record has taken expires in an hour."""

    def __init__(self, table: RowTable, objects: Objects, space: Space) -> None:
        self._table, self._objects, self._space = table, objects, space

    async def write(
        self, owner: str, chunks: AsyncIterable[bytes], must_fit: bool = True
    ) -> StoredFile:
        """Raises `TooLarge` if the store is full and `must_fit`. A failure leaves nothing."""
        name, row = secrets.token_hex(16), _FileRow(VERSION, owner.splitlines()[0])
        try:
            async for piece in _cut_pieces(chunks):
                if must_fit:
                    await self._space.require(row.owner, len(piece))
                # The row comes first, so that whatever a crash leaves is found and erased.
                earlier, row = row, await self._extend(name, row, len(piece))
                with self._table.report_outages():
                    await self._objects.write(_name_piece(name, earlier.size), piece)
        except BaseException:
            with suppress(Unavailable):
                await asyncio.shield(self._erase(name))
            raise
        return StoredFile(name, row.size)

    async def require_room(self, owner: str) -> None:
        """Raises `TooLarge` if the owner has filled its share, before work that ends in a file."""
        await self._space.require(owner.splitlines()[0], 1)

    async def read(self, file: StoredFile) -> AsyncIterator[bytes]:
        for start in range(0, file.size, PIECE_BYTES):
            size = min(PIECE_BYTES, file.size - start)
            with self._table.report_outages():
                found = await self._objects.read([(_name_piece(file.name, start), 0, size)])
            if found is None or len(found[0]) != size:
                raise _report_missing()
            yield found[0]

    async def discard(self, file: StoredFile) -> None:
        """Erases a file, unless a record holds it."""
        await self._erase(file.name)

    async def count_holder(
        self, change: Transaction, file: StoredFile, step: Literal[1, -1]
    ) -> None:
        """Adds to `change` that one record more, or one fewer, holds the file."""
        found = await self._find(file.name)
        if step > 0 and file.size and not (found and found[1].expires_at):
            raise _report_missing()
        if found:
            data, row = found
            expires_at = math.inf if (holders := row.holders + step) else 0
            counted = msgspec.structs.replace(row, expires_at=expires_at, holders=holders)
            change.replace(make_key("file", file.name), data, msgspec.msgpack.encode(counted))
            change.move_expiry(EXPIRY, [file.name], row.expires_at, expires_at)

    async def sweep(self) -> None:
        async for keys in self._table.walk_expired(EXPIRY):
            for key in keys:
                await self._erase(split_key(key)[-1], if_expired=True)

    async def _extend(self, name: str, row: _FileRow, size: int) -> _FileRow:
        longer = _FileRow(VERSION, row.owner, row.size + size, time.time() + UNATTACHED_S)
        change, encode = Transaction(), msgspec.msgpack.encode
        change.replace(make_key("file", name), encode(row) if row.size else None, encode(longer))
        change.move_expiry(EXPIRY, [name], row.expires_at, longer.expires_at)
        self._space.charge(change, row.owner, size)
        if not await self._table.commit(change):
            raise Unavailable("The store lost a file as it was written.", code="store_unavailable")
        return longer

    async def _erase(self, name: str, if_expired: bool = False) -> None:
        while found := await self._find(name):
            data, row = found
            if row.holders or (if_expired and row.expires_at > time.time()):
                return
            pieces = [_name_piece(name, start) for start in range(0, row.size, PIECE_BYTES)]
            with self._table.report_outages():
                await self._objects.remove(pieces)
            change = Transaction()
            change.replace(make_key("file", name), data, None)
            change.move_expiry(EXPIRY, [name], row.expires_at, math.inf)
            self._space.charge(change, row.owner, -row.size)
            if await self._table.commit(change):
                return

    async def _find(self, name: str) -> tuple[bytes, _FileRow] | None:
        (data,) = await self._table.get([make_key("file", name)])
        return (data, decode(data, _FileRow, VERSION, "A file")) if data else None


async def _cut_pieces(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    rest = bytearray()
    async for chunk in chunks:
        view = memoryview(chunk)
        while len(view) >= (lacking := PIECE_BYTES - len(rest)):
            yield b"".join((rest, view[:lacking]))
            rest, view = bytearray(), view[lacking:]
        rest += view
    if rest:
        yield bytes(rest)


def _name_piece(name: str, position: int) -> str:
    return f"{name}.{position // PIECE_BYTES}"


def _report_missing() -> NotFound:
    return NotFound(
        "The file's content is no longer stored. It was deleted, or is not at the server's "
        "store.files_url. Upload it again.",
        code="file_not_found",
    )
