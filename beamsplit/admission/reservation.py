"""One request's hold on one model: its share of its team's limits, and its slots."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, TypeVar

from beamsplit.admission.messages import Limit, RateLimitStatus, Terms, Totals
from beamsplit.admission.states import Queue
from beamsplit.admission.usage import UsageRecord
from beamsplit.admission.waiting import wait_for_model
from beamsplit.errors import InvalidRequest, RateLimited
from beamsplit.generation import Generation

if TYPE_CHECKING:
    from beamsplit.admission.queues import Admission

T = TypeVar("T")

# If `max_tokens` is only an upper bound, reserve 10% of the team's tokens a minute at a time.
SHARE_AHEAD = 0.1
# With no `max_tokens` at all, reserve at most this many at a time.
TOKENS_AHEAD = 1024
# How long another ingress may take to report that a request has ended.
REPORT_LAG_S = 0.1
UNKNOWN_QUEUE = Queue(0, 0, 0)


class Reservation:
    """Unless it is in the ledger, it has no limits and its slots are Serve's to give out."""

    def __init__(
        self, admission: "Admission", model: str, terms: Terms, usage: UsageRecord
    ) -> None:
        self._admission, self._model, self.terms, self._usage = admission, model, terms, usage
        self._number: int | None = None
        self._queue = UNKNOWN_QUEUE
        self._check: Limit | None = None
        self._checked: asyncio.Future[RateLimitStatus] | None = None
        self._prompt = self._longest_reply = self._tokens_ahead = 0
        self._asked = self._granted = self._freed = 0
        self._held = 0
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._final: Totals | None = None

    async def enter_ledger(self, queue: Queue | None) -> None:
        """Counts the request as open, or refuses it if its team has too many open already."""
        self._number, self._queue = self._admission.ledger.add(self), queue or UNKNOWN_QUEUE
        if self.terms.max_concurrent and (await self._ask("max_concurrent")).retry_s is not None:
            # The client's last request may have just ended, at an ingress that has yet to say so.
            await asyncio.sleep(REPORT_LAG_S)
            await self._require("max_concurrent")

    def limit_reply(self, prompt: int, choices: int, stated: int | None, field: str) -> float:
        """Gives the most tokens that each choice may have. `stated` is the request's `field`.

        It refuses a request that needs more than a whole minute's tokens."""
        if not (allowed := self.terms.tokens_per_minute):
            return math.inf
        if (needed := prompt + choices * (1 if stated is None else stated)) <= allowed:
            return (allowed - prompt) // max(choices, 1)
        self._count_refusal("tokens_per_minute")
        is_reply = bool(stated) and prompt < allowed
        advice = f"{prompt:,} of them for its input. Lower {field}" if is_reply else "Shorten it"
        raise InvalidRequest(
            f"Team {self.terms.team!r} may use {allowed:,} tokens a minute (tokens_per_minute), "
            f"and this request needs {needed:,}{',' if is_reply else '.'} {advice}.",
            field if is_reply else None,
            "request_exceeds_rate_limit",
        )

    async def reserve_tokens(
        self, prompt: int, longest_reply: int = 0, is_stated: bool = True, is_bounded: bool = True
    ) -> None:
        """Reserves the prompt and the reply. Of a reply whose length the client did not state,
        it reserves a part at a time."""
        self._expect_tokens(prompt, longest_reply, is_stated, is_bounded)
        if self.terms.tokens_per_minute:
            await self._require("tokens_per_minute")

    async def outwait(self, step: Callable[[], Awaitable[T]]) -> T:
        """Runs a step of the request. Only the flex tier tries again if it meets a full queue."""
        return await step()

    @asynccontextmanager
    async def hold_slot(self) -> AsyncIterator[None]:
        """Waits in the model's fair queue for a slot, and frees it afterwards."""
        if self._number is None:
            yield
            return
        await self._wait_for_slot()
        try:
            yield
        finally:
            self._freed += 1
            self._report()

    def count_held(self, change: int) -> None:
        """Frees the slot of a choice that its replica holds, or takes it again at once."""
        self._held += change
        self._usage.held += change
        self._admission.count_held(self._model, self.terms.team, change)
        self._report()

    def has_vacancy(self, generation: Generation) -> bool:
        queue = self._admission.queue_of(self._model)
        return queue is not None and queue.has_vacancy(generation)

    def close(self) -> None:
        if self._number is not None:
            self._final = self.read_totals()._replace(check=None, is_over=True)
            self._report()

    # The ledger's link calls the next four.

    @property
    def is_waiting(self) -> bool:
        return self._asked > self._granted

    def read_totals(self) -> Totals:
        if self._final:
            return self._final
        read, written = self._usage.prompt_tokens, self._usage.completion_tokens
        ahead = max(min(self._tokens_ahead, self._longest_reply - written), 0)
        # A replica that is draining no longer counts among the model's slots, so its replies
        # must not count either.
        is_draining = (taken := self._usage.replicas) and not self._queue.routes_to_any(taken)
        return Totals(
            self.terms,
            self._model,
            self._check,
            self._prompt,
            used=read + written,
            reserved=self._prompt - read + ahead,
            written=written,
            asked=self._asked,
            granted=self._granted,
            freed=self._granted if is_draining else min(self._freed + self._held, self._granted),
        )

    def on_checked(self, status: RateLimitStatus) -> None:
        if status.retry_s is None:
            self._check = None
        if self._checked and not self._checked.done():
            self._checked.set_result(status)

    def on_granted(self, total: int) -> None:
        while self._granted < total and self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)
                self._granted += 1

    def _expect_tokens(
        self, prompt: int, longest_reply: int = 0, is_stated: bool = True, is_bounded: bool = True
    ) -> None:
        self._usage.prompt_length = self._prompt = prompt
        self._longest_reply = self._tokens_ahead = longest_reply
        if (allowed := self.terms.tokens_per_minute) and not is_stated:
            share = math.ceil(SHARE_AHEAD * allowed)
            self._tokens_ahead = share if is_bounded else min(share, TOKENS_AHEAD)

    def _report(self) -> None:
        self._admission.ledger.report_soon(self._number)

    async def _ask(self, limit: Limit) -> RateLimitStatus:
        self._check, self._checked = limit, asyncio.get_running_loop().create_future()
        self._report()
        self._usage.rate_limits = await self._checked
        return self._usage.rate_limits

    async def _require(self, limit: Limit) -> None:
        if (status := await self._ask(limit)).retry_s is None:
            return
        self._count_refusal(limit)
        terms, retry_s = self.terms, math.ceil(status.retry_s)
        if limit == "max_concurrent":
            problem = f"have {terms.max_concurrent:,} requests open at once ({limit})"
        else:
            problem = (
                f"use {terms.tokens_per_minute:,} tokens a minute ({limit}). It has "
                f"{status.tokens_left:,} left, and this request needs "
                f"{self.read_totals().reserved:,}"
            )
        # Codex and others read the delay from these words, as OpenAI writes them.
        message = f"Team {terms.team!r} may {problem}. Please try again in {retry_s}s."
        refusal = RateLimited(message, code="rate_limit_exceeded")
        refusal.retry_after_s = retry_s
        raise refusal

    async def _wait_for_slot(self) -> None:
        admission, began = self._admission, time.monotonic()
        self._waiters.append(grant := asyncio.get_running_loop().create_future())
        self._asked += 1
        self._report()
        self._queue.count_held(1)
        try:
            async with wait_for_model(
                admission.settings, lambda: admission.read_state(self._model)
            ):
                await grant
        except BaseException as error:
            if grant.cancelled():
                self._asked -= 1
            else:
                self._freed += 1
            self._report()
            if not isinstance(error, TimeoutError):
                raise
            state = await admission.read_state(self._model)
            raise state.explain_wait(
                self._model, admission.settings.ingress.replica_wait_s
            ) from None
        finally:
            self._queue.count_held(-1)
        waited_s = time.monotonic() - began
        self._usage.fair_wait_s = self._usage.fair_wait_s or waited_s
        admission.metrics.team_queue.observe(waited_s, self._make_tags())

    def _count_refusal(self, limit: Limit) -> None:
        self._admission.metrics.team_refusals.inc(1, {**self._make_tags(), "limit": limit})

    def _make_tags(self) -> dict[str, str]:
        return {"model": self._usage.model, "team": self.terms.team}
