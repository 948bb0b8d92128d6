"""Carries a reply over to another replica when its own is lost."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from beamsplit.errors import HandedOver, ReplicaLost
from beamsplit.generation import Ask, Generation, ProgressRecorder, Sink
from beamsplit.metrics import Metrics

T = TypeVar("T")


class Failover:
    """Bounds one reply's moves. One that was planned, or that another request caused, is free."""

    def __init__(self, limit: int, metrics: Metrics, model: str) -> None:
        self._left, self._metrics, self._model = limit, metrics, model
        self._limit = limit

    async def retry(self, call: Callable[[], Awaitable[T]]) -> T:
        """Makes the call again from its start, for work of which the client has seen nothing."""
        while True:
            try:
                return await call()
            except ReplicaLost as loss:
                self._spend(loss)

    async def resume(
        self, ask: Ask, generation: Generation, sink: Sink, can_resume: bool = True
    ) -> None:
        """Streams a reply, and has another replica go on from its last token."""
        recorder = ProgressRecorder(generation, sink)
        while True:
            try:
                await ask(generation, recorder)
                if recorder.is_finished:
                    return
                raise ReplicaLost("The model's replica ended the reply without finishing it.")
            except ReplicaLost as loss:
                # A prompt that is sent as text cannot be continued from token ids.
                if recorder.progress.token_ids and (generation.prompt or not can_resume):
                    problem = "lost its replica, and its engine cannot resume a reply; ask again."
                    raise ReplicaLost(problem, code="replica_lost").about(self._model) from None
                self._spend(loss)
                generation = recorder.remainder

    def _spend(self, loss: ReplicaLost) -> None:
        if isinstance(loss, HandedOver):
            return
        # When a node dies, a retry may find several of its replicas dead before the router knows.
        if not loss.is_blameless and (loss.was_taken or self._left == self._limit):
            if self._left == 0:
                raise loss
            self._left -= 1
        self._metrics.failovers.inc(1, {"model": self._model})
