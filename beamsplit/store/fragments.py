"""Stores JSON as fragments that are named by their content, so that an owner keeps each once.

A text is a list of parts, each either bytes or a fragment's name. A fragment is a long string, such
as an image, or is itself a list of parts. Each counts its holders, and goes with the last."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from blake3 import blake3

from beamsplit.runtime.offload import offload
from beamsplit.store.table import ROW_BYTES, RowTable, Transaction, make_key

# A shorter string costs less to repeat than to share.
SHORTEST_SHARED = 512
# It may miss a quote, which only makes a longer fragment: parts are joined again byte for byte.
QUOTE = re.compile(rb'"(?<!\\")')
STRING, LIST = "s", "l"
JOIN_BYTE_S = 2e-9


class Splice(msgspec.Struct, array_like=True):
    """Bytes, and then the fragment that follows them, if there is one."""

    data: bytes
    name: str = ""


Splices = list[Splice]


class Draft:
    """The fragments of a write. The store may hold some of them already."""

    def __init__(self) -> None:
        self.fragments: dict[str, bytes] = {}

    def split(self, text: bytes) -> Splices:
        """Takes the long strings out of a JSON text."""
        parts, done, start = [], 0, 0
        for quote in QUOTE.finditer(text):
            if quote.start() - start >= SHORTEST_SHARED:
                parts.append(
                    Splice(text[done:start], self._add(STRING, text[start : quote.start()]))
                )
                done = quote.start()
            start = quote.end()
        return [*parts, Splice(text[done:])]

    def share(self, text: bytes) -> Splice:
        """Keeps a whole text as one fragment, if it is long."""
        return Splice(text) if len(text) < SHORTEST_SHARED else Splice(b"", self._add(STRING, text))

    def bundle(self, parts: Splices) -> str:
        return self._add(LIST, msgspec.msgpack.encode(parts))

    def _add(self, kind: str, data: bytes) -> str:
        name = f"{kind}{len(data)}-{blake3(data).hexdigest(16)}"
        self.fragments[name] = data
        return name


class FragmentLost(Exception):
    """Its last holder has been erased since it was named."""


class Fragments:
    """One owner's fragments. Owners share none, so none can learn what another holds."""

    def __init__(self, table: RowTable, owner: str) -> None:
        self._table = table
        self._data, self._holders = make_key("fragment", owner), make_key("holders", owner)

    async def hold(
        self, change: Transaction, names: Iterable[str], draft: Draft, may_guess: bool
    ) -> int:
        """Adds a holder of these fragments to `change`. Returns how many new bytes it stores.

        A new list is seldom stored already, so `may_guess` spares the read if there is nothing
        else. The commit fails if the guess was wrong."""
        wanted, size, counts = set(names), 0, dict[str, int]()
        if not (is_guess := may_guess and all(name[0] == LIST for name in draft.fragments)):
            listed = list(wanted | draft.fragments.keys())
            counts = dict(zip(listed, await self._read_counts(listed), strict=True))
        pending, seen = list(wanted), set()
        while pending:
            change.add[key := f"{self._holders}/{(name := pending.pop())}"] += 1
            if name in seen:
                continue
            seen.add(name)
            if is_guess:
                counts[name] = name not in draft.fragments
            elif name not in counts:
                (counts[name],) = await self._read_counts([name])
            if counts[name]:
                change.at_least[key] = 1
            elif name in draft.fragments:
                change.expect[key] = None
                change.put[f"{self._data}/{name}"] = data = draft.fragments[name]
                pending += _list_children(name, data)
                size += _measure(name)
            else:
                raise FragmentLost
        return size

    async def release(self, change: Transaction, released: Counter[str]) -> int:
        """Takes holders away in `change`. Returns how many bytes that erases."""
        counts: dict[str, int] = {}
        losses, size = Counter[str](), 0
        while released:
            unread = [name for name in released if name not in counts]
            counts.update(zip(unread, await self._read_counts(unread), strict=True))
            losses += released
            freed = [name for name in released if losses[name] == counts[name]]
            lists = await self._read([name for name in freed if name.startswith(LIST)])
            released = Counter(c for item in lists.items() for c in _list_children(*item))
        for name, loss in losses.items():
            key = f"{self._holders}/{name}"
            if loss < counts[name]:
                change.at_least[key] = loss + 1
                change.add[key] -= loss
            elif counts[name]:
                change.replace(key, b"%d" % counts[name], None)
                change.put[f"{self._data}/{name}"] = None
                size += _measure(name)
        return size

    async def join(self, texts: Sequence[Splices], size: int) -> list[bytes | None]:
        """Puts together texts of about `size` bytes in all. One that has lost a part is None."""
        found: dict[str, bytes] = {}
        wanted = {name for parts in texts for name in list_names(parts)}
        while wanted:
            found |= (read := await self._read(list(wanted)))
            wanted = {c for item in read.items() for c in _list_children(*item)} - found.keys()
        return await offload(JOIN_BYTE_S * size, lambda: [_join(parts, found) for parts in texts])

    async def _read(self, names: Sequence[str]) -> dict[str, bytes]:
        values = await self._table.get([f"{self._data}/{name}" for name in names])
        return {name: data for name, data in zip(names, values, strict=True) if data is not None}

    async def _read_counts(self, names: Sequence[str]) -> list[int]:
        values = await self._table.get([f"{self._holders}/{name}" for name in names])
        return [int(value or 0) for value in values]


def list_names(parts: Splices) -> set[str]:
    return {part.name for part in parts if part.name}


def _list_children(name: str, data: bytes) -> set[str]:
    return (
        list_names(msgspec.msgpack.decode(data, type=Splices)) if name.startswith(LIST) else set()
    )


def _measure(name: str) -> int:
    return int(name[1:].partition("-")[0]) + 2 * ROW_BYTES


def _join(parts: Splices, found: Mapping[str, bytes]) -> bytes | None:
    """Uses no recursion, since the lists of a long conversation nest deeply."""
    pending, pieces = parts[::-1], []
    while pending:
        pieces.append((part := pending.pop()).data)
        if not part.name:
            continue
        if part.name not in found:
            return None
        if part.name.startswith(LIST):
            pending += msgspec.msgpack.decode(found[part.name], type=Splices)[::-1]
        else:
            pieces.append(found[part.name])
    return b"".join(pieces)
