"""A request's passage through its team's limits and its model's fair queue."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from beamsplit.errors import ApiError, InvalidRequest, RateLimited
from beamsplit.metrics import Metrics
from beamsplit.pipeline.backend import ModelState, Queue
from beamsplit.pipeline.request import Exchange, Request
from beamsplit.settings import Settings
from beamsplit.teams.claims import Claim, Limit, Standing, Terms
from beamsplit.teams.link import Link

# A reply whose length is only a ceiling reserves this share of the limit ahead of what it wrote.
SHARE_AHEAD = 0.1
# One with no ceiling either reserves no more than this.
TOKENS_AHEAD = 1024
STATE_LAG_S = 1.5
REPORT_LAG_S = 0.1


class Ticket:
    def __init__(
        self,
        link: Link,
        terms: Terms,
        model: str,
        exchange: Exchange,
        settings: Settings,
        metrics: Metrics,
        queue: Queue,
        read_state: Callable[[], Awaitable[ModelState]],
    ) -> None:
        self._link, self._terms, self._model = link, terms, model
        self._exchange, self._settings, self._metrics = exchange, settings, metrics
        self._queue, self._read_state = queue, read_state
        self._check: Limit | None = None
        self._standing: asyncio.Future[Standing] | None = None
        self._prompt = self._most = self._ahead = 0
        self._asked = self._granted = self._freed = 0
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._is_read = False
        """Whether the model has been sent the prompt."""
        self._has_failed = False
        self._last_claim: Claim | None = None
        self._number = link.add(self)

    async def enter(self) -> None:
        if self._terms.max_concurrent and (await self._ask("max_concurrent")).retry_s is not None:
            # The client's last request may have just ended, at an ingress that has yet to say so.
            await asyncio.sleep(REPORT_LAG_S)
            await self._pass("max_concurrent")

    def room(self, prompt: int, choices: int, limit: tuple[str, int | None]) -> float:
        """The most that each choice may write. It refuses what no wait would make room for."""
        if not (allowed := self._terms.tokens_per_minute):
            return math.inf
        field, stated = limit
        if (needed := prompt + choices * (1 if stated is None else stated)) <= allowed:
            return (allowed - prompt) // max(choices, 1)
        self._count_refusal("tokens_per_minute")
        is_reply = bool(stated) and prompt < allowed
        advice = f"{prompt:,} of them for its input. Lower {field}" if is_reply else "Shorten it"
        raise InvalidRequest(
            f"Team {self._terms.team!r} may use {allowed:,} tokens a minute (tokens_per_minute), "
            f"and this request needs {needed:,}{',' if is_reply else '.'} {advice}.",
            field if is_reply else None,
            "request_exceeds_rate_limit",
        )

    def expect(self, prompt: int, most: int = 0, request: Request | None = None) -> None:
        """`most` is the most that it may write. The less the client said, the less is reserved."""
        self._prompt, self._most, self._ahead = prompt, most, most
        if request and request.token_limit()[1] is None:
            share = math.ceil(SHARE_AHEAD * (self._terms.tokens_per_minute or 0))
            self._ahead = share if request.token_ceiling else min(share, TOKENS_AHEAD)

    async def reserve(self) -> None:
        if self._terms.tokens_per_minute:
            await self._pass("tokens_per_minute")

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        await self._take_slot()
        loop, is_held = asyncio.get_running_loop(), True

        def free() -> None:
            nonlocal is_held
            self._freed, is_held = self._freed + is_held, False
            self._link.changed(self._number)

        # A client that stops reading must not keep a slot that its replica has long since freed.
        timer = loop.call_later(self._settings.longest_stream_s, free)
        self._is_read = True
        try:
            yield
        except ApiError:
            self._has_failed = True
            raise
        finally:
            timer.cancel()
            free()

    def close(self, error: BaseException | None = None) -> None:
        # A route leaves a model that went down by cancelling, which `slot` takes for a hang-up.
        self._has_failed |= isinstance(error, ApiError)
        self._last_claim = self._last_claim or self._claim(is_over=True)
        self._link.changed(self._number)

    @property
    def is_waiting(self) -> bool:
        return self._asked > self._granted

    def claim(self) -> Claim:
        return self._last_claim or self._claim(is_over=False)

    def on_standing(self, standing: Standing) -> None:
        if standing.retry_s is None:
            self._check = None
        if self._standing and not self._standing.done():
            self._standing.set_result(standing)

    def on_grant(self, total: int) -> None:
        while self._granted < total and self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)
                self._granted += 1

    def _claim(self, is_over: bool) -> Claim:
        written = self._exchange.completion_tokens
        # Until there is output, the model may yet fail, and then the prompt is not charged.
        is_charged = written or (is_over and self._is_read and not self._has_failed)
        read = self._prompt if is_charged else 0
        # The slots of a replica that is draining are no longer among the model's.
        is_draining = (taken := self._exchange.replicas) and not self._queue.routes_to_any(taken)
        return Claim(
            self._terms,
            self._model,
            None if is_over else self._check,
            self._prompt,
            used=read + written,
            reserved=self._prompt - read + max(min(self._ahead, self._most - written), 0),
            written=written,
            asked=self._asked,
            granted=self._granted,
            freed=self._granted if is_draining else self._freed,
            is_over=is_over,
        )

    async def _ask(self, limit: Limit) -> Standing:
        self._check, self._standing = limit, asyncio.get_running_loop().create_future()
        self._link.changed(self._number)
        self._exchange.standing = await self._standing
        return self._exchange.standing

    async def _pass(self, limit: Limit) -> None:
        if (standing := await self._ask(limit)).retry_s is not None:
            self._count_refusal(limit)
            raise self._refusal(limit, standing.tokens_left, math.ceil(standing.retry_s))

    async def _take_slot(self) -> None:
        began = time.monotonic()
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        self._asked += 1
        self._link.changed(self._number)
        self._queue.count_held(1)
        try:
            await self._wait_for(waiter)
        except BaseException:
            if waiter.cancel():
                self._asked -= 1
            else:
                self._freed += 1
            self._link.changed(self._number)
            raise
        finally:
            self._queue.count_held(-1)
        waited_s = time.monotonic() - began
        self._exchange.fair_wait_s = self._exchange.fair_wait_s or waited_s
        self._metrics.team_queue.observe(waited_s, self._tags())

    async def _wait_for(self, grant: asyncio.Future[None]) -> None:
        """The requests ahead may wait longer for a replica that is on its way, and so may this."""
        wait_s = self._settings.ingress.replica_wait_s
        await asyncio.wait([grant], timeout=wait_s)
        if grant.done():
            return
        if not (state := await self._read_state()).replicas:
            await asyncio.wait([grant], timeout=self._settings.longest_stream_s)
            if not (state := await self._read_state()).replicas:
                await asyncio.sleep(STATE_LAG_S)
                state = await self._read_state()
        # With still no replica, the slot is free only because those ahead have given up.
        if not (grant.done() and state.replicas):
            raise state.no_free_replica(f"Model {self._model!r}", wait_s)

    def _refusal(self, limit: Limit, tokens_left: int, retry_s: int) -> RateLimited:
        terms = self._terms
        if limit == "max_concurrent":
            problem = f"have {terms.max_concurrent:,} requests open at once ({limit})"
        else:
            problem = (
                f"use {terms.tokens_per_minute:,} tokens a minute ({limit}). It has "
                f"{tokens_left:,} left, and this request needs {self.claim().reserved:,}"
            )
        # Codex and others read the delay from these words, as OpenAI writes them.
        message = f"Team {terms.team!r} may {problem}. Please try again in {retry_s}s."
        refusal = RateLimited(message, code="rate_limit_exceeded")
        refusal.retry_after_s = retry_s
        return refusal

    def _count_refusal(self, limit: Limit) -> None:
        self._metrics.team_refusals.inc(1, {**self._tags(), "limit": limit})

    def _tags(self) -> dict[str, str]:
        return {"model": self._exchange.model, "team": self._terms.team}
