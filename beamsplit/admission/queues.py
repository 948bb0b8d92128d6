"""Admits a request to a model's queue, before anything is tokenised, fetched or decoded."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import ExitStack

from beamsplit.admission.flex import FlexQueue, FlexReservation
from beamsplit.admission.link import LedgerLink
from beamsplit.admission.messages import Terms
from beamsplit.admission.reservation import Reservation
from beamsplit.admission.states import ModelState, Queue
from beamsplit.admission.teams.directory import Directory
from beamsplit.admission.usage import UsageRecord
from beamsplit.errors import Overloaded
from beamsplit.generation import Tier
from beamsplit.metrics import Metrics
from beamsplit.settings import Settings
from beamsplit.store.shared import Shared

# Flex requests leave this share of a team's tokens a minute for its other requests.
SPARED_SHARE = 0.25


class Admission:
    """Counts each model's open requests, and refuses new ones when its queue is full.

    Serve counts a request only once it is sent to the model. This counts it from the start."""

    def __init__(
        self,
        settings: Settings,
        teams: Directory,
        shared: Shared,
        metrics: Metrics,
        queue_of: Callable[[str], Queue | None],
        read_states: Callable[[], Awaitable[dict[str, ModelState]]],
    ) -> None:
        self.settings, self.metrics = settings, metrics
        self.ledger = LedgerLink(shared, self._count_slots)
        self.flex = FlexQueue()
        self._teams, self.queue_of, self._read_states = teams, queue_of, read_states
        self._open = Counter[tuple[str, str]]()
        """How many choices are open here, by model and team, less those that replicas hold."""
        self._unchecked = Counter[str]()
        """By model, those of the open choices that a team's limit may still refuse."""
        # A route spills over when all the ingresses together have filled a model, and only the
        # ledger knows that.
        spilling = {name for route in settings.routes if route.fallbacks for name in route.models}
        self._in_ledger = {
            model.name
            for model in settings.models
            if settings.ingress.teams_file or spilling.intersection(model.names)
        }

    async def admit(
        self,
        model: str,
        choices: int,
        usage: UsageRecord,
        held: ExitStack,
        tier: Tier = "default",
        can_pause: bool = False,
    ) -> Reservation:
        """Gives a reservation that lasts until `held` closes, or raises a 429.

        A request with no choices needs no slot, and is held only to its team's `max_concurrent`."""
        team, queue = usage.caller.team, self.queue_of(model)
        terms = self._terms_of(team, "flex" if usage.caller.is_batch else tier)
        usage.tier = terms.tier
        if terms.tier == "flex" and choices:
            (flex := FlexReservation(self, model, terms, usage, can_pause)).join_queue(held)
            return flex
        reservation = Reservation(self, model, terms, usage)
        if queue and choices:
            self._require_space(model, team, queue)
        self._open[model, team] += choices
        held.callback(self._open.subtract, {(model, team): choices})
        if model in self._in_ledger and (choices or terms.max_concurrent):
            held.callback(reservation.close)
            self._unchecked[model] += choices
            try:
                await reservation.enter_ledger(queue)
            finally:
                self._unchecked[model] -= choices
        return reservation

    def count_held(self, model: str, team: str, change: int) -> None:
        self._open[model, team] -= change

    async def find_full(self, models: Collection[str]) -> set[str]:
        """Gives the models that have no free slot."""
        full = await self.ledger.find_full()
        # The ledger has not heard of the requests that are still being prepared.
        for model in models:
            here = sum(count for (name, _), count in self._open.items() if name == model)
            if (slots := self._count_slots(model)) and here - self._unchecked[model] >= slots:
                full.add(model)
        return full

    async def read_state(self, model: str) -> ModelState:
        return (await self._read_states())[model]

    def _require_space(self, model: str, team: str, queue: Queue) -> None:
        # Each team has a queue of its own, so that none can fill another's.
        waiting = self._open[model, team] - queue.slots
        # Other ingresses may fill the slots, so Serve's queue can be full with few open here.
        if model not in self._in_ledger:
            waiting = max(waiting, queue.waiting)
        if waiting >= queue.limit:
            problem = f"is at capacity, and its queue of {queue.limit:,} is full."
            raise Overloaded(problem, code="overloaded").about(model)

    def _terms_of(self, name: str, tier: Tier) -> Terms:
        if not name:
            return Terms(tier=tier)
        team = self._teams.get(name)
        terms = Terms(name, team.priority, team.max_concurrent, team.tokens_per_minute, team.tier)
        if tier == "flex" != team.tier:
            spared = int(SPARED_SHARE * (team.tokens_per_minute or 0))
            return terms._replace(tier=tier, spared_tokens=spared)
        return terms

    def _count_slots(self, model: str) -> int | None:
        queue = self.queue_of(model)
        return queue.slots if queue else None
