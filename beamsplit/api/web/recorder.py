"""Counts this ingress's requests for the console, and sends the counts on once a second."""

import asyncio
import contextvars
import logging
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from beamsplit.api.http.exchange import HUNG_UP
from beamsplit.errors import Overloaded, Unauthorized
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.request import Exchange
from beamsplit.store.activity import Activity
from beamsplit.store.backend import StoreDown
from beamsplit.store.shared import proxy
from beamsplit.store.tallies import Batch, Failure, Load, Tally

logger = logging.getLogger(__name__)

PERIOD_S = 1.0
STATES_WAIT_S = 0.5
# A client chooses the id and the path, and a message may quote it.
LONGEST_LABEL = 128
LONGEST_MESSAGE = 600
# A browser asks for these by itself, so their errors are nobody's concern.
UNWATCHED = frozenset({"GET /console/data", "GET /favicon.ico"})


@dataclass(slots=True, eq=False)
class _Watch:
    """One request, and how much of it has been counted."""

    exchange: Exchange
    tokens: int = 0
    has_first_token: bool = False


class Recorder:
    """It reads each live `Exchange` once a second, so a chunk costs nothing."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._activity = gateway, proxy(gateway.shared, Activity)
        self._name = secrets.token_hex(8)
        self._live: set[_Watch] = set()
        self._batch = Batch()
        self._has_news = False
        self._sending: asyncio.Task[None] | None = None
        self._is_down = False

    @contextmanager
    def observe(self, exchange: Exchange) -> Iterator[None]:
        watch = _Watch(exchange)
        if exchange.route.startswith("POST"):
            self._live.add(watch)
            self._wake()
        try:
            yield
        finally:
            if exchange.route not in UNWATCHED:
                self._end(watch)

    def _end(self, watch: _Watch) -> None:
        exchange, status = watch.exchange, watch.exchange.status or HUNG_UP
        is_error = status >= 400 and status != HUNG_UP
        if is_error:
            self._batch.failures.add(_failure(exchange, status))
            self._wake()
        if watch not in self._live:
            return
        self._live.remove(watch)
        self._wake()
        # A stranger belongs to no team.
        if status != Unauthorized.status:
            tally = self._progress(watch)
            tally.requests += 1
            tally.refused += status == Overloaded.status
            tally.failed += is_error and status != Overloaded.status
            if status < 400 or exchange.completion_tokens:
                tally.prompt_tokens += exchange.prompt_tokens

    def _progress(self, watch: _Watch) -> Tally:
        exchange = watch.exchange
        tally = self._batch.tallies[exchange.team, exchange.model]
        tally.completion_tokens += exchange.completion_tokens - watch.tokens
        watch.tokens = exchange.completion_tokens
        if exchange.first_token_s is not None and not watch.has_first_token:
            watch.has_first_token = True
            tally.count_first_token(exchange.first_token_s)
        return tally

    def _wake(self) -> None:
        self._has_news = True
        if self._sending is None or self._sending.done():
            # It outlives the request that woke it, so it takes none of that request's context.
            self._sending = asyncio.create_task(self._send_all(), context=contextvars.Context())

    async def _send_all(self) -> None:
        """Ends when the traffic does."""
        while self._live or self._has_news:
            await asyncio.sleep(PERIOD_S - time.time() % PERIOD_S)
            try:
                if await self._activity.add(self._name, self._take()):
                    await self._count_replicas()
                self._is_down = False
            except StoreDown as error:
                # It may have arrived all the same, so a second try could count it twice.
                if not self._is_down:
                    logger.warning("The console is missing some traffic: %s.", error)
                self._is_down = True

    def _take(self) -> Batch:
        waiting, running = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        for watch in self._live:
            if (exchange := watch.exchange).model:
                self._progress(watch)
                is_running = exchange.replicas or exchange.completion_tokens
                (running if is_running else waiting)[exchange.team, exchange.model] += 1
        batch, self._batch, self._has_news = self._batch, Batch(), False
        batch.loads = {key: Load(waiting[key], running[key]) for key in waiting + running}
        return batch

    async def _count_replicas(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(STATES_WAIT_S):
                states = await self._gateway.states()
            replicas = {name: state.replicas for name, state in states.items()}
            await self._activity.count_replicas(replicas)


def _failure(exchange: Exchange, status: int) -> Failure:
    error = exchange.error
    return Failure(
        time=time.time(),
        request_id=_cut(exchange.request_id, LONGEST_LABEL),
        team=exchange.team,
        owner=exchange.owner,
        model=exchange.model,
        route=_cut(exchange.route, LONGEST_LABEL),
        status=status,
        code=error.any_code if error else "",
        message=_cut(error.message, LONGEST_MESSAGE) if error else "",
    )


def _cut(text: str, limit: int) -> str:
    """Half of a surrogate pair cannot be written as JSON, and would spoil the whole report."""
    return text[:limit].encode(errors="replace").decode() + "…" * (len(text) > limit)
