"""Sends a request for a route to one of its models, and on to another if that one cannot answer."""

import asyncio
import hashlib
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import ExitStack
from enum import IntEnum
from typing import TypeVar

from beamsplit.conversation import Conversation
from beamsplit.errors import ApiError, InvalidRequest, RateLimited, Unavailable, Unsuitable
from beamsplit.media.routing import source_key
from beamsplit.metrics import Metrics
from beamsplit.pipeline.backend import ModelState
from beamsplit.pipeline.inputs import INLINE_CHARACTERS, INLINE_MESSAGES
from beamsplit.pipeline.names import Names
from beamsplit.pipeline.request import Exchange
from beamsplit.refresh import Refresher
from beamsplit.settings import RouteSettings

FRESH_S = 1.0
STATES_WAIT_S = 0.25
OVERFLOW = "context_length_exceeded"
# These faults are the model's rather than the request's, so another model may take it.
UNSUITABLE = ("wrong_task", OVERFLOW, "model_not_found")

T = TypeVar("T")
States = dict[str, ModelState]


class Prospect(IntEnum):
    """How soon a model would answer."""

    FREE = 0
    FULL = 1
    WAKING = 2
    STUCK = 3
    FAILED = 4


def candidates(
    requested: str, names: Names, exchange: Exchange, conversation: Conversation | None
) -> list[str]:
    """For a route: the conversation's own target, then the other targets, then the fallbacks.

    This is weighted rendezvous hashing. Every ingress agrees with no state, and a change of
    weights moves only as many conversations as it must."""
    if not (route := names.route_of(requested)):
        return [requested]
    key = exchange.session or (_opening(conversation) if conversation else secrets.token_hex(8))
    weights = {names.name_of(t.model): t.weight for t in route.targets if t.weight}

    def distance(name: str) -> float:
        digest = hashlib.blake2b(repr((route.name, name, key)).encode(), digest_size=6).digest()
        uniform = (int.from_bytes(digest) + 0.5) / 2**48
        return -1 if name == exchange.last_model else -math.log(uniform) / weights[name]

    fallbacks = map(names.name_of, route.fallbacks)
    return list(dict.fromkeys([*sorted(weights, key=distance), *fallbacks]))


def _opening(conversation: Conversation) -> str:
    """The first user message. A system prompt may hold the time, or be sent only once."""
    first = next((m for m in conversation.messages if m.role == "user"), None)
    parts = first.parts[:INLINE_MESSAGES] if first else ()
    return "".join(
        part[:INLINE_CHARACTERS] + part[-INLINE_CHARACTERS:]
        if isinstance(part, str)
        else source_key(part)
        for part in parts
    )


class Router:
    def __init__(
        self,
        read_states: Callable[[], Awaitable[States]],
        find_full: Callable[[Sequence[str]], Awaitable[set[str]]],
        metrics: Metrics,
    ) -> None:
        self._read_states = read_states
        self._find_full = find_full
        self._metrics = metrics
        self._states: States = {}
        self._reading, self._read_at = Refresher(self._read), -math.inf

    async def send(
        self,
        route: RouteSettings,
        models: Sequence[str],
        attempt: Callable[[str, ExitStack], Awaitable[T]],
        exchange: Exchange,
    ) -> T:
        """`attempt` must return only once its model has produced something."""
        await self._refresh()
        # With no fallbacks, a conversation waits for its own target rather than change models.
        full = await self._find_full(models) if route.fallbacks else set()
        ranked = sorted(models, key=lambda name: self._prospect(name, name == models[0], full))
        faults: list[ApiError] = []
        for position, name in enumerate(ranked):
            try:
                with ExitStack() as held:
                    result = await self._watched(attempt(name, held), name, ranked[position + 1 :])
                    exchange.held.push(held.pop_all())
            except ApiError as fault:
                if _is_final(fault):
                    raise
                faults.append(fault)
                exchange.prompt_tokens, exchange.queue_s = 0, None
            else:
                role = "target" if name == models[0] else "fallback"
                tags = {"model": name, "route": route.name, "role": role}
                self._metrics.route_requests.inc(1, tags)
                return result
        exchange.model = route.name
        raise _most_useful(faults)

    def _prospect(self, name: str, is_own: bool = False, full: Container[str] = ()) -> Prospect:
        state = self._states.get(name)
        if state is None or state.state == "ready":
            return Prospect.FULL if name in full else Prospect.FREE
        if state.state == "asleep":
            # Only a request wakes a model, so its own target gets this one.
            return Prospect.FREE if is_own else Prospect.WAKING
        if state.state == "failed":
            return Prospect.FAILED
        is_stuck = state.last_failure or state.phase == "waiting_for_resources"
        return Prospect.STUCK if is_stuck else Prospect.WAKING

    async def _watched(self, answer: Awaitable[T], name: str, others: Sequence[str]) -> T:
        """Gives up on a model that goes down meanwhile, rather than wait for it to restart."""
        if not others:
            return await answer
        was_up = self._prospect(name) == Prospect.FREE
        down = Prospect.WAKING if was_up else Prospect.FAILED

        async def watch() -> None:
            while self._prospect(name) < down or min(map(self._prospect, others)) > Prospect.FREE:
                await asyncio.sleep(FRESH_S)
                await self._refresh()
            deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watching = asyncio.create_task(watch())
                try:
                    return await answer
                finally:
                    watching.cancel()
        except TimeoutError:
            raise Unavailable(f"Model {name!r} went down before it answered.") from None

    async def _refresh(self) -> None:
        """A request waits only if the states are old, and then briefly."""
        is_old = time.monotonic() > self._read_at + 3 * FRESH_S
        await self._reading.refresh(FRESH_S, wait_s=STATES_WAIT_S if is_old else 0)

    async def _read(self) -> None:
        self._states = await self._read_states()
        self._read_at = time.monotonic()


async def first_able(models: Sequence[str], attempt: Callable[[str], Awaitable[T]]) -> T:
    """For work that needs no replica, and so goes by order alone and not by what is up."""
    faults: list[ApiError] = []
    for name in models:
        try:
            return await attempt(name)
        except ApiError as fault:
            if _is_final(fault):
                raise
            faults.append(fault)
    raise _most_useful(faults)


def _most_useful(faults: Sequence[ApiError]) -> ApiError:
    """One that tells a client to try again, or else one that tells an agent to compact."""
    return min(faults, key=lambda f: (isinstance(f, InvalidRequest), f.code != OVERFLOW))


def _is_final(fault: ApiError) -> bool:
    if isinstance(fault, InvalidRequest):
        return not (fault.code in UNSUITABLE or isinstance(fault, Unsuitable))
    return isinstance(fault, RateLimited)
