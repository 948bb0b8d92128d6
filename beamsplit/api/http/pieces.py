"""Writes large JSON a piece at a time, so that it is never whole in memory and stalls nobody."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import orjson

PIECE_S = 0.001
"""About how long one piece takes to make."""
# JSON escapes this byte, so it can mark where a lazy list belongs.
GAP = b"\0"

Encoded = bytes | Iterator[bytes]
"""Bytes, or their pieces, which are made only as they are asked for."""


@dataclass(frozen=True, slots=True)
class LazyList:
    """A list in a JSON value, whose items are made only while they are written."""

    make_items: Callable[[], Iterable[Any]]
    count: int
    item_s: float

    def __iter__(self) -> Iterator[Any]:
        return islice(self.make_items(), self.count)


def make_list(
    make_items: Callable[[], Iterable[Any]], count: int, item_s: float
) -> list[Any] | LazyList:
    """Makes a list of `count` items now if that is quick, or else as it is written.

    `item_s` is about how long one item takes to make and encode."""
    items = LazyList(make_items, count, item_s)
    return items if count * item_s > PIECE_S else list(items)


def encode_json(value: Any) -> Encoded:
    """Encodes a value at once or, if it holds lazy lists, in pieces."""
    lists: list[LazyList] = []

    def leave_gap(items: object) -> orjson.Fragment:
        if not isinstance(items, LazyList):
            raise TypeError
        lists.append(items)
        return orjson.Fragment(GAP)

    options = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_SERIALIZE_NUMPY
    outline = orjson.dumps(value, leave_gap, options)
    return _fill_gaps(outline.split(GAP), lists) if lists else outline


def _fill_gaps(outline: list[bytes], lists: list[LazyList]) -> Iterator[bytes]:
    for before, lazy in zip(outline, lists, strict=False):
        yield before + b"["
        items, step, comma = iter(lazy), max(1, int(PIECE_S / lazy.item_s)), b""
        while batch := list(islice(items, step)):
            # Each batch is encoded as a list, and loses its brackets.
            pieces = list_pieces(encode_json(batch))
            last = comma + next(pieces)[1:]
            for piece in pieces:
                yield last
                last = piece
            yield last[:-1]
            comma = b","
        yield b"]"
    yield outline[-1]


def list_pieces(encoded: Encoded) -> Iterator[bytes]:
    return iter((encoded,)) if isinstance(encoded, bytes) else encoded


def concatenate(parts: Sequence[Encoded]) -> Encoded:
    """Joins the parts at once, unless one of them is in pieces."""
    whole = [part for part in parts if isinstance(part, bytes)]
    return b"".join(whole) if len(whole) == len(parts) else chain(*map(list_pieces, parts))


async def pace(encoded: Encoded) -> AsyncIterator[bytes]:
    """Yields the pieces, with a turn of the event loop after each."""
    for piece in list_pieces(encoded):
        yield piece
        await asyncio.sleep(0)


async def join_pieces(encoded: Encoded) -> bytes:
    if isinstance(encoded, bytes):
        return encoded
    # A large join releases the GIL.
    return await asyncio.to_thread(b"".join, [piece async for piece in pace(encoded)])
