"""Orders a route's models for one request, and gives up on a model that goes down meanwhile."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Sequence
from contextlib import asynccontextmanager
from enum import IntEnum

from beamsplit.admission.states import ModelState
from beamsplit.admission.usage import Caller
from beamsplit.conversation import Conversation
from beamsplit.errors import Unavailable
from beamsplit.media.routing import make_source_key
from beamsplit.metrics import Metrics
from beamsplit.pipeline.inputs import INLINE_CHARACTERS, INLINE_MESSAGES
from beamsplit.pipeline.request import Request
from beamsplit.pipeline.resolution.names import Names
from beamsplit.runtime.rendezvous import measure_distance
from beamsplit.settings import RouteSettings

FRESH_S = 1.0

ReadStates = Callable[[], Awaitable[dict[str, ModelState]]]


class Prospect(IntEnum):
    """How soon a model would answer."""

    FREE = 0
    FULL = 1
    WAKING = 2
    STUCK = 3
    FAILED = 4


def order_models(route: RouteSettings, names: Names, caller: Caller, request: object) -> list[str]:
    """Gives the conversation's own target, then the other targets, then the fallbacks."""
    prompt, last = (
        (request.prompt, request.last_model) if isinstance(request, Request) else ((), "")
    )
    key = caller.session or (
        _read_opening(prompt) if isinstance(prompt, Conversation) else secrets.token_hex(8)
    )
    weights = {names.name_of(t.model): t.weight for t in route.targets if t.weight}

    def distance(name: str) -> float:
        return -1 if name == last else measure_distance(route.name, name, key, weight=weights[name])

    fallbacks = map(names.name_of, route.fallbacks)
    return list(dict.fromkeys([*sorted(weights, key=distance), *fallbacks]))


def _read_opening(conversation: Conversation) -> str:
    """Reads the first user message, which identifies a conversation.

    A system prompt would not do: it may hold the time, or be sent only once."""
    first = next((m for m in conversation.messages if m.role == "user"), None)
    parts = first.parts[:INLINE_MESSAGES] if first else ()
    return "".join(
        part[:INLINE_CHARACTERS] + part[-INLINE_CHARACTERS:]
        if isinstance(part, str)
        else make_source_key(part)
        for part in parts
    )


def _judge(state: ModelState, is_own: bool = False, is_full: bool = False) -> Prospect:
    if state.state == "ready":
        return Prospect.FULL if is_full else Prospect.FREE
    if state.state == "asleep":
        # A conversation still goes to its own target, since only a request wakes a model.
        return Prospect.FREE if is_own else Prospect.WAKING
    if state.state == "failed":
        return Prospect.FAILED
    is_stuck = state.last_failure or state.phase == "waiting_for_resources"
    return Prospect.STUCK if is_stuck else Prospect.WAKING


class RouteWatch:
    """One request's way through a route. `target` is the model that its conversation belongs to."""

    def __init__(self, name: str, target: str, read_states: ReadStates, metrics: Metrics) -> None:
        self.name, self._target, self._metrics = name, target, metrics
        self._read_states = read_states
        self._states: dict[str, ModelState] = {}

    async def rank(self, models: Sequence[str], full: Container[str]) -> list[str]:
        """Puts the models that would answer soonest first."""
        self._states = await self._read_states()
        return sorted(models, key=lambda m: _judge(self._states[m], m == self._target, m in full))

    @asynccontextmanager
    async def watch(self, model: str, others: Sequence[str]) -> AsyncIterator[None]:
        """Ends an attempt whose model goes down while another is free, and counts a success."""

        def prospect(name: str) -> Prospect:
            return _judge(self._states[name])

        down = Prospect.WAKING if prospect(model) == Prospect.FREE else Prospect.FAILED

        async def wait_until_down() -> None:
            while prospect(model) < down or Prospect.FREE not in map(prospect, others):
                await asyncio.sleep(FRESH_S)
                self._states = await self._read_states()
            deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watching = asyncio.create_task(wait_until_down())
                try:
                    yield
                finally:
                    watching.cancel()
        except TimeoutError:
            raise Unavailable("went down before it answered.").about(model) from None
        role = "target" if model == self._target else "fallback"
        self._metrics.route_requests.inc(1, {"model": model, "route": self.name, "role": role})
