"""Carries a reply over to another replica when its own is lost."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import TypeVar

from beamsplit.errors import ReplicaLost
from beamsplit.generation import Delta, Generation, Progress, merge_deltas

T = TypeVar("T")
Attempt = Callable[[Generation], AsyncGenerator[Delta]]


def resumable(generation: Generation) -> bool:
    """A prompt that is sent as text cannot be continued from token ids."""
    return not generation.prompt


async def collected(deltas: AsyncGenerator[Delta]) -> Delta:
    async with aclosing(deltas):
        return merge_deltas([delta async for delta in deltas])


class Failover:
    """Retries are bounded, so that a request that crashes its engine cannot crash every replica."""

    def __init__(self, limit: int, on_failover: Callable[[], None], resumes: bool = True) -> None:
        self._resumes = resumes
        self._left = limit
        self._on_failover = on_failover

    def spend(self, loss: ReplicaLost) -> None:
        if self._left == 0:
            raise loss
        self._left -= 1
        self._on_failover()

    async def retried(self, call: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await call()
            except ReplicaLost as loss:
                self.spend(loss)

    async def whole(self, attempt: Attempt, generation: Generation) -> AsyncGenerator[Delta]:
        """The client has seen nothing, so any reply can start again."""
        yield await self.retried(lambda: collected(attempt(generation)))

    async def stream(self, attempt: Attempt, generation: Generation) -> AsyncGenerator[Delta]:
        token_ids = list(generation.progress.token_ids)
        characters = generation.progress.characters
        while True:
            try:
                async with aclosing(attempt(generation)) as deltas:
                    async for delta in deltas:
                        token_ids += delta.token_ids
                        characters += len(delta.text)
                        yield delta
                        if delta.finish_reason:
                            return
                raise ReplicaLost("The model's replica ended the reply without finishing it.")
            except ReplicaLost as loss:
                if token_ids and not (self._resumes and resumable(generation)):
                    raise ReplicaLost(
                        f"{loss} Its engine cannot resume a reply; send the request again.",
                        code="replica_lost",
                    ) from None
                self.spend(loss)
                generation = replace(generation, progress=Progress(tuple(token_ids), characters))
