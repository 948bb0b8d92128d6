"""Gives a request its place in a model's queue before anything is tokenised, fetched or decoded."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial

from beamsplit.errors import Overloaded
from beamsplit.metrics import Metrics
from beamsplit.pipeline.backend import ModelState, Queue, QueueOf
from beamsplit.pipeline.catalogue import Catalogue
from beamsplit.pipeline.queueing.tickets import Ticket
from beamsplit.pipeline.request import Exchange
from beamsplit.settings import Settings
from beamsplit.store.shared import Shared
from beamsplit.teams.claims import Terms
from beamsplit.teams.directory import Directory
from beamsplit.teams.link import Link


class Places:
    """Serve counts a request only once it is sent to the model. This counts it from the start."""

    def __init__(
        self,
        settings: Settings,
        catalogue: Catalogue,
        teams: Directory,
        shared: Shared,
        metrics: Metrics,
        queue_of: QueueOf,
        state_of: Callable[[str], Awaitable[ModelState]],
    ) -> None:
        self._settings, self._catalogue, self._teams = settings, catalogue, teams
        self._metrics, self._queue_of, self._state_of = metrics, queue_of, state_of
        self._held = Counter[tuple[str, str]]()
        """By model and team."""
        self._entering = Counter[str]()
        """By model, those of the held places that a team's limit may yet refuse."""
        self._link = Link(shared, self._slots_of)
        # To spill over, a route must know when all ingresses together have filled a model.
        spilling = (name for route in settings.routes if route.fallbacks for name in route.models)
        self._shared_models = set(
            catalogue.settings if teams.path else map(self._deployment_of, spilling)
        )

    async def take(
        self, model: str, count: int, exchange: Exchange, held: ExitStack
    ) -> Ticket | None:
        """Holds `count` places until `held` closes, if any is free.

        With a ticket, the request waits in the model's fair queue, and otherwise in Serve's."""
        queue, line = self._queue_of(model), (model, exchange.team)
        is_shared = model in self._shared_models
        if queue:
            # Each team has a queue of its own, so that none can fill another's.
            waiting = self._held[line] - queue.slots
            # Other ingress replicas may fill the slots, so the queue can be full with few held.
            if not is_shared:
                waiting = max(waiting, queue.waiting)
            if waiting >= queue.limit:
                raise Overloaded(
                    f"Model {model!r} is at capacity, and its queue of {queue.limit:,} is full.",
                    code="overloaded",
                )
        self._held[line] += count
        held.callback(self._held.subtract, {line: count})
        if not is_shared:
            return None
        self._entering[model] += count
        try:
            return await self._ticket(model, exchange, held)
        finally:
            self._entering[model] -= count

    async def count_as_open(self, model: str, exchange: Exchange) -> None:
        """Holds a request that needs no slot to its team's `max_concurrent`."""
        if self._terms_of(exchange.team).max_concurrent:
            await self._ticket(model, exchange, exchange.held)

    async def _ticket(self, model: str, exchange: Exchange, held: ExitStack) -> Ticket:
        ticket = Ticket(
            self._link,
            self._terms_of(exchange.team),
            model,
            exchange,
            self._settings,
            self._metrics,
            self._queue_of(model) or Queue(0, 0, 0),
            partial(self._state_of, model),
        )
        held.push(lambda _kind, error, _trace: ticket.close(error))
        await ticket.enter()
        return ticket

    async def full_among(self, names: Sequence[str]) -> set[str]:
        """Those of the models and adapters that have no free slot."""
        full = await self._link.full_models()
        # The ledger has not heard of the requests that are still being prepared.
        held = Counter[str]()
        for (model, _), count in self._held.items():
            held[model] += count
        models = {name: self._deployment_of(name) for name in names}
        for model in set(models.values()):
            if (slots := self._slots_of(model)) and held[model] - self._entering[model] >= slots:
                full.add(model)
        return {name for name, model in models.items() if model in full}

    def _terms_of(self, name: str) -> Terms:
        if not name:
            return Terms()
        team = self._teams.get(name)
        return Terms(name, team.priority, team.max_concurrent, team.tokens_per_minute)

    def _slots_of(self, model: str) -> int | None:
        queue = self._queue_of(model)
        return queue.slots if queue else None

    def _deployment_of(self, requested: str) -> str:
        name = self._catalogue.name_of(requested)
        return self._catalogue.bases.get(name, name)
