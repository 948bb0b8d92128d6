"""A list that keeps its items as bytes, for the millions of logprobs that one reply may have."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from msgspec import msgpack

T = TypeVar("T")

BLOCK_ITEMS = 64


class PackedList(Generic[T]):
    """Takes an eighth of the objects' memory, and no time to collect or free. It only grows."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._blocks: list[bytes] = []
        self._loose: list[T] = []

    def extend(self, items: Iterable[T]) -> None:
        for item in items:
            self._loose.append(item)
            if len(self._loose) == BLOCK_ITEMS:
                self._blocks.append(msgpack.encode(self._loose))
                self._loose = []

    def __len__(self) -> int:
        return BLOCK_ITEMS * len(self._blocks) + len(self._loose)

    def __iter__(self) -> Iterator[T]:
        for block in self._blocks:
            yield from msgpack.decode(block, type=list[self._kind])  # type: ignore[name-defined]
        yield from self._loose
