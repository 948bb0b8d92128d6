"""Sends small requests to a busy embedding model together, as one Serve call.

A call costs about as much CPU as the rest of a one-sentence request does. So the requests that
arrive in one pass of the event loop share a call. They wait longer only if many calls are open.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from opentelemetry import trace

from beamsplit.errors import ApiError, Overloaded, Unavailable
from beamsplit.generation import PoolingInput, Vectors

# With fewer, the engine stands idle while one large batch is answered and the next one is read.
CALLS_FOR_A_REPLICA = 4
LONGEST_WAIT_S = 0.05
MOST_INPUTS = 32
MOST_TOKENS = 2048


class PoolResult(NamedTuple):
    vectors: Vectors
    replica: str


Call = Callable[[Sequence[PoolingInput], str], Awaitable[PoolResult]]
"""Takes the inputs and a request's id."""


class PoolBatch:
    call: asyncio.Task[PoolResult]

    def __init__(self) -> None:
        self.inputs: list[PoolingInput] = []
        self.requests = 0
        """How many still want their vectors."""
        self.is_closed = asyncio.Event()


class Batcher:
    """Batches one model's requests. They wait only while every replica has enough calls."""

    def __init__(
        self, call: Call, replicas: Callable[[], int], count_held: Callable[[int], None]
    ) -> None:
        self._call, self._replicas, self._count_held = call, replicas, count_held
        self._open_calls = 0
        self._filling: PoolBatch | None = None

    async def pool(self, inputs: Sequence[PoolingInput], request_id: str) -> PoolResult:
        # A trace follows one request to its replica, so that request needs a call of its own.
        if not _fits(inputs) or trace.get_current_span().is_recording():
            return await self._call(inputs, request_id)
        if not self._filling and not self._open_calls:
            return await self._call_and_count(inputs, request_id)
        try:
            return await self._join_batch(inputs, request_id)
        except (Overloaded, Unavailable):
            raise
        except ApiError:
            # The fault may lie in another request's input.
            return await self._call(inputs, request_id)

    async def _join_batch(self, inputs: Sequence[PoolingInput], request_id: str) -> PoolResult:
        if self._filling and not _fits([*self._filling.inputs, *inputs]):
            self._close(self._filling)
        batch = self._filling = self._filling or self._start_batch(request_id)
        first = len(batch.inputs)
        batch.inputs += inputs
        batch.requests += 1
        # The autoscaler counts the call as one request, so it is told of the others.
        self._count_held(uncounted := int(first > 0))
        try:
            vectors, replica = await asyncio.shield(batch.call)
        finally:
            self._count_held(-uncounted)
            batch.requests -= 1
            if not batch.requests:
                self._close(batch)
                batch.call.cancel()
        return PoolResult(vectors[first : first + len(inputs)], replica)

    def _start_batch(self, request_id: str) -> PoolBatch:
        async def send() -> PoolResult:
            if self._open_calls >= CALLS_FOR_A_REPLICA * max(self._replicas(), 1):
                with suppress(TimeoutError):
                    async with asyncio.timeout(LONGEST_WAIT_S):
                        await batch.is_closed.wait()
            self._close(batch)
            return await self._call_and_count(batch.inputs, request_id)

        batch = PoolBatch()
        # In its first request's context, Serve would cancel the call when that client hung up.
        batch.call = asyncio.create_task(send(), context=contextvars.Context())
        return batch

    async def _call_and_count(self, inputs: Sequence[PoolingInput], request_id: str) -> PoolResult:
        self._open_calls += 1
        try:
            return await self._call(inputs, request_id)
        finally:
            self._open_calls -= 1
            if self._filling:
                self._close(self._filling)

    def _close(self, batch: PoolBatch) -> None:
        batch.is_closed.set()
        if self._filling is batch:
            self._filling = None


def _fits(inputs: Sequence[PoolingInput]) -> bool:
    if len(inputs) > MOST_INPUTS or any(item.image for item in inputs):
        return False
    return sum(item.tokens for item in inputs) <= MOST_TOKENS
