"""The format of a stored response, and who may read one."""

import asyncio
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from beamsplit.errors import NotFound, TooLarge, quote
from beamsplit.runtime.offload import offload
from beamsplit.settings import StoreSettings
from beamsplit.store.fragments import Draft, FragmentLost, Fragments, Splice, Splices, list_names
from beamsplit.store.memory import MemoryBackend
from beamsplit.store.space import Space
from beamsplit.store.table import (
    ROW_BYTES,
    RowTable,
    Transaction,
    Versioned,
    decode,
    make_key,
    split_key,
)

VERSION = 2
VERSION_1_PREFIX = "beamsplit:response:"
EXPIRY = "response-expiry"
# A conversation's list of turns is folded into one fragment when it gets this long.
MOST_TURNS = 32
ERASED_AT_ONCE = 200
SPLIT_BYTE_S = 1e-8

Field = Literal["response", "input", "output"]
"""Each holds JSON: the response without its output, and the two lists of items."""
Charge = Callable[[int], None]
"""Is told how many bytes a read is about to hold. It raises to refuse them."""


@dataclass(frozen=True)
class Turn:
    """What one response adds to the store, as JSON."""

    response: bytes
    """Without `tools` and `output`."""
    tools: bytes
    input: bytes
    output: bytes
    previous_id: str | None = None
    encode_earlier: Callable[[], bytes] = lambda: b"[]"
    """Gives the items of the earlier turns, in case the store cannot share them."""


class _ResponseRow(Versioned):
    created_at: float
    expires_at: float
    sizes: dict[Field, int]
    response: Splices
    input: list[str]
    """Fragments that each hold some items of the list, without its brackets. So does `output`."""
    output: list[str]

    def list_parts(self, field: Field) -> Splices:
        if field == "response":
            return self.response
        return [Splice(b"["), *_separate(getattr(self, field)), Splice(b"]")]

    def list_held(self) -> set[str]:
        return {*list_names(self.response), *self.input, *self.output}


class ResponseStore:
    """An owner is `anyone`, `key:` and a key's digest, or `team:` and a name.

    More owners may follow on further lines. What those stored can be read too, so that a key keeps
    its responses when it joins a team."""

    def __init__(
        self,
        settings: StoreSettings,
        table: RowTable,
        space: Space,
        version_1: MemoryBackend | None,
    ) -> None:
        self._settings, self._table, self._space = settings, table, space
        self._version_1, self._reading_version_1 = version_1, asyncio.Lock()
        space.evict = self._evict

    async def write(self, response_id: str, owner: str, turn: Turn) -> None:
        """Stores a response, unless its id is taken."""
        owner, previous_id = owner.splitlines()[0], turn.previous_id or ""
        found = await self._find([previous_id], owner) if previous_id else {}
        previous = found.get(previous_id)
        try:
            await self._write(response_id, owner, turn, previous)
        except FragmentLost:
            await self._write(response_id, owner, turn, None)

    async def read(
        self,
        response_ids: Sequence[str],
        owner: str,
        fields: Sequence[Field],
        charge: Charge = lambda size: None,
    ) -> dict[str, list[bytes]]:
        """Reads the fields of each of `owner`'s responses. Another owner's looks like a missing
        one."""
        if not self._settings.is_on:
            return {}
        rows = await self._find(response_ids, owner)
        charge(size := sum(row.sizes[field] for row in rows.values() for field in fields))
        found: dict[str, list[bytes]] = {}
        for holder in {row.owner for row in rows.values()}:
            own = {key: row for key, row in rows.items() if row.owner == holder}
            texts = [row.list_parts(field) for row in own.values() for field in fields]
            joined = iter(await Fragments(self._table, holder).join(texts, size))
            for key in own:
                values = [text for text in itertools.islice(joined, len(fields)) if text]
                if len(values) == len(fields):
                    found[key] = values
        missing = [response_id for response_id in response_ids if response_id not in rows]
        return found | await self._read_version_1(missing, owner, fields, charge)

    async def read_one(
        self,
        response_id: str,
        owner: str,
        fields: Sequence[Field],
        param: str | None = None,
        charge: Charge = lambda size: None,
    ) -> list[bytes]:
        found = await self.read([response_id], owner, fields, charge)
        if response_id not in found:
            raise self.not_found("response", response_id, param)
        return found[response_id]

    async def delete(self, response_id: str, owner: str) -> None:
        await self.read_one(response_id, owner, ())
        if not await self._erase([response_id]) and self._version_1:
            with self._table.report_outages():
                await self._version_1.delete(VERSION_1_PREFIX + response_id)

    async def sweep(self) -> None:
        async for keys in self._table.walk_expired(EXPIRY):
            for start in range(0, len(keys), ERASED_AT_ONCE):
                await self._erase([split_key(k)[-1] for k in keys[start : start + ERASED_AT_ONCE]])

    def not_found(self, kind: str, missing_id: str, param: str | None) -> NotFound:
        settings = self._settings
        why = (
            "One that is still running, has failed or was cancelled is not stored. "
            "A response is kept, for the API key or team that made it, until it is older than the "
            f"server's store.ttl_s ({settings.ttl_s:,.10g} s), or the store is full "
            f"(store.max_bytes is {settings.max_bytes:,}) and that key or team has over its share."
            if settings.is_on
            else "Nothing is stored, because the server's store.ttl_s or store.max_bytes is 0."
        )
        previous = "previous_" if param == "previous_response_id" else ""
        return NotFound(
            f"No {kind} {quote(missing_id)} is stored. {why} To go on without it, send the "
            "earlier items again in input.",
            param,
            f"{previous}{kind}_not_found",
        )

    async def _write(
        self, response_id: str, owner: str, turn: Turn, previous: _ResponseRow | None
    ) -> None:
        size = sum(map(len, (turn.response, turn.tools, turn.input, turn.output)))
        cost_s = SPLIT_BYTE_S * size if previous or not turn.previous_id else math.inf
        row, draft = await offload(cost_s, self._make_row, owner, turn, previous)
        if (size := sum(row.sizes.values())) > (max_bytes := self._settings.max_bytes):
            raise TooLarge(
                f"The response and its input take {size:,} bytes; the server's store.max_bytes is "
                f"{max_bytes:,}. Send images by URL, or set store to false.",
                "store",
            )
        key, data = make_key("response", response_id), msgspec.msgpack.encode(row)
        fragments = Fragments(self._table, owner)
        for attempt in itertools.count():
            change = Transaction()
            size = await fragments.hold(change, row.list_held(), draft, may_guess=not attempt)
            size += _measure(data)
            change.replace(key, None, data)
            change.put[_make_age_key(response_id, row)] = b"%d" % size
            change.move_expiry(EXPIRY, [response_id], math.inf, row.expires_at)
            self._space.charge(change, owner, size)
            await self._space.require(owner, size, keep=turn.previous_id or "")
            if await self._table.commit(change) or (await self._table.get([key]))[0]:
                return

    def _make_row(
        self, owner: str, turn: Turn, previous: _ResponseRow | None
    ) -> tuple[_ResponseRow, Draft]:
        draft = Draft()

        def bundle(items: bytes) -> list[str]:
            return [draft.bundle(draft.split(items[1:-1]))] if items != b"[]" else []

        if previous:
            earlier = [*previous.input, *previous.output]
            earlier_size = previous.sizes["input"] + previous.sizes["output"]
        else:
            earlier, earlier_size = bundle(text := turn.encode_earlier()), len(text)
        if len(earlier) >= MOST_TURNS:
            earlier = [draft.bundle(_separate(earlier))]
        # An agent sends the same tools on every turn, and each response repeats them.
        tools = [Splice(b'{"tools":'), draft.share(turn.tools), Splice(b",")]
        sizes: dict[Field, int] = {
            "response": len(turn.response) + len(turn.tools),
            "input": earlier_size + len(turn.input),
            "output": len(turn.output),
        }
        return _ResponseRow(
            VERSION,
            owner,
            now := time.time(),
            now + self._settings.ttl_s,
            sizes,
            [*tools, *draft.split(turn.response[1:])],
            [*earlier, *bundle(turn.input)],
            bundle(turn.output),
        ), draft

    async def _find(self, response_ids: Sequence[str], owner: str) -> dict[str, _ResponseRow]:
        values = await self._table.get([make_key("response", each) for each in response_ids])
        rows = {
            key: _decode(key, data)
            for key, data in zip(response_ids, values, strict=True)
            if data and msgspec.msgpack.decode(data, type=Versioned).owner in owner.splitlines()
        }
        return {key: row for key, row in rows.items() if row.expires_at > time.time()}

    async def _read_version_1(
        self, response_ids: Sequence[str], owner: str, fields: Sequence[Field], charge: Charge
    ) -> dict[str, list[bytes]]:
        found: dict[str, list[bytes]] = {}
        if not (self._version_1 and response_ids):
            return found
        keys = [VERSION_1_PREFIX + response_id for response_id in response_ids]
        with self._table.report_outages():
            for key, head in zip(keys, await self._version_1.get(keys, ["owner"]), strict=True):
                if head.get("owner") not in owner.encode().splitlines():
                    continue
                # Its size is known only once it is read, so only one is read at a time.
                async with self._reading_version_1:
                    (record,) = await self._version_1.get([key], ["owner", *fields])
                charge(sum(map(len, record.values())))
                if record:
                    found[key.removeprefix(VERSION_1_PREFIX)] = [record[name] for name in fields]
        return found

    async def _evict(self, owner: str, wanted: int, keep: str) -> bool:
        keys = await self._table.scan(make_key("age", owner), ERASED_AT_ONCE)
        oldest: dict[str, str] = {}
        for key, size in zip(keys, await self._table.get(keys), strict=True):
            if wanted > 0 and (response_id := split_key(key)[-1]) != keep:
                oldest[key] = response_id
                wanted -= int(size or 0)
        if oldest and not await self._erase(list(oldest.values())):
            await self._table.remove(list(oldest))  # A Redis that evicts keys has lost the rows.
        return bool(oldest)

    async def _erase(self, response_ids: Sequence[str]) -> bool:
        """Erases responses, and every fragment that only they hold. Returns whether any existed."""
        keys = [make_key("response", response_id) for response_id in response_ids]
        while any(values := await self._table.get(keys)):
            change, released = Transaction(), defaultdict[str, Counter[str]](Counter)
            for response_id, key, data in zip(response_ids, keys, values, strict=True):
                if data:
                    row = _decode(response_id, data)
                    change.replace(key, data, None)
                    change.put[_make_age_key(response_id, row)] = None
                    change.move_expiry(EXPIRY, [response_id], row.expires_at, math.inf)
                    self._space.charge(change, row.owner, -_measure(data))
                    released[row.owner].update(row.list_held())
            for owner, names in released.items():
                freed = await Fragments(self._table, owner).release(change, names)
                self._space.charge(change, owner, -freed)
            if await self._table.commit(change):
                return True
        return False


def _decode(response_id: str, data: bytes) -> _ResponseRow:
    return decode(data, _ResponseRow, VERSION, f"Response {response_id!r}")


def _separate(names: Sequence[str]) -> Splices:
    return [Splice(b"," if position else b"", name) for position, name in enumerate(names)]


def _make_age_key(response_id: str, row: _ResponseRow) -> str:
    return make_key("age", row.owner, int(row.created_at * 1e6), response_id)


def _measure(data: bytes) -> int:
    return len(data) + 3 * ROW_BYTES
