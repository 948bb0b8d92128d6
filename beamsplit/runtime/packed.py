"""Keeps a reply as bytes while it waits to be written, since it may have millions of logprobs."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from msgspec import msgpack

from beamsplit.generation import Delta, Sink, merge_deltas

T = TypeVar("T")

BLOCK_ITEMS = 64
RUN_TOKENS = 256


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


class HeldChoice:
    """The deltas of a choice that is not streamed, merged into runs of a few hundred tokens."""

    def __init__(self) -> None:
        self.tokens = 0
        self._runs: deque[Delta | bytes] = deque()
        self._loose: list[Delta] = []
        self._run_ends = RUN_TOKENS

    def add(self, delta: Delta) -> None:
        self._loose.append(delta)
        self.tokens += len(delta.token_ids)
        if self.tokens >= self._run_ends:
            run, self._loose = merge_deltas(self._loose), []
            self._run_ends = self.tokens + RUN_TOKENS
            # A prompt's logprobs have a limit of their own, and would be too slow to pack at once.
            is_packed = run.logprobs and not run.prompt_logprobs
            self._runs.append(msgpack.encode(run) if is_packed else run)

    async def replay(self, sink: Sink) -> None:
        """Gives the sink each run, with a turn of the event loop between them."""
        if self._loose:
            self._runs.append(merge_deltas(self._loose))
        while self._runs:
            run = self._runs.popleft()
            sink(msgpack.decode(run, type=Delta) if isinstance(run, bytes) else run)
            if self._runs:
                await asyncio.sleep(0)
