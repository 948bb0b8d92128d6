"""Gives a request its place in a model's queue before anything is tokenised, fetched or decoded."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from beamsplit.errors import Overloaded
from beamsplit.pipeline.request import Exchange


class Queue(NamedTuple):
    """A model's queue at this ingress."""

    waiting: int
    limit: int
    slots: int
    """How many replies the model's replicas make at once."""


QueueOf = Callable[[str], Queue | None]
"""None for a model whose queue has no limit, or is not known yet."""


class Places:
    """Serve counts a request only once it is sent to the model. This counts it from the start."""

    def __init__(self, queue_of: QueueOf | None = None) -> None:
        self._queue_of = queue_of
        self._held = Counter[str]()

    def take(self, model: str, count: int, exchange: Exchange) -> None:
        """Holds `count` places until the request ends, if any is free."""
        queue = self._queue_of(model) if self._queue_of else None
        # Other ingress replicas may fill the slots, so the queue can be full with few held here.
        if queue and max(queue.waiting, self._held[model] - queue.slots) >= queue.limit:
            raise Overloaded(
                f"Model {model!r} is at capacity, and its queue of {queue.limit:,} is full.",
                code="overloaded",
            )
        self._held[model] += count
        exchange.held.callback(self._held.subtract, {model: count})
