"""How a flex request waits at the ingress, where another would be refused.

It takes none of the ledger's slots. Only a few more flex calls than a model has slots go on to its
replicas, whose schedulers decide when each runs."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from beamsplit.admission.fairness import FairQueue
from beamsplit.admission.messages import Terms
from beamsplit.admission.reservation import REPORT_LAG_S, Reservation
from beamsplit.admission.usage import UsageRecord
from beamsplit.errors import Overloaded

if TYPE_CHECKING:
    from beamsplit.admission.queues import Admission

T = TypeVar("T")
Waiter = tuple[Terms, asyncio.Event]

# Half of the requests that an ingress replica can have open. One team may fill half of this.
FLEX_QUEUE = 2048
# Calls for each of a model's slots. The surplus waits on the replicas, so that no slot stands idle.
CALLS_PER_SLOT = 1.25
# Work that cannot be paused leaves the other slots free.
UNPAUSABLE_CALLS_PER_SLOT = 0.5
RETRY_S = 1.0


class FlexQueue:
    """The flex requests that wait at one ingress."""

    def __init__(self) -> None:
        self.waiting = Counter[str]()
        """By team, the requests that have a connection and have not started."""
        self.lines: defaultdict[str, FairQueue[Waiter]] = defaultdict(FairQueue)
        """By model."""
        self.limit_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """By team, so that only its oldest request polls the ledger."""


class FlexReservation(Reservation):
    """It meets its team's limits only when its reply is first read, so a stream is kept alive."""

    def __init__(
        self, admission: "Admission", model: str, terms: Terms, usage: UsageRecord, can_pause: bool
    ) -> None:
        super().__init__(admission, model, terms, usage)
        self._calls_per_slot = CALLS_PER_SLOT if can_pause else UNPAUSABLE_CALLS_PER_SLOT
        self._is_queued = False
        self._is_within_limits = not (terms.max_concurrent or terms.tokens_per_minute)
        self._expect_own_tokens: Callable[[], None] = lambda: None

    def join_queue(self, held: ExitStack) -> None:
        """Raises a 429 if the queue is full. A batch bounds its own lines, so it takes no space."""
        held.callback(self.close)
        if self._usage.caller.is_batch:
            return
        waiting = self._admission.flex.waiting
        if (own := waiting[self.terms.team]) >= FLEX_QUEUE - waiting.total():
            problem = f"is at capacity, and its flex queue of {own:,} is full."
            raise Overloaded(problem, code="overloaded").about(self._model)
        waiting[self.terms.team] += 1
        self._is_queued = True
        held.callback(self._leave_queue)

    def count_held(self, change: int) -> None:
        """It has no slot to free."""

    async def outwait(self, step: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await step()
            except Overloaded:
                await asyncio.sleep(RETRY_S)

    async def reserve_tokens(
        self, prompt: int, longest_reply: int = 0, is_stated: bool = True, is_bounded: bool = True
    ) -> None:
        self._expect_own_tokens = partial(
            self._expect_tokens, prompt, longest_reply, is_stated, is_bounded
        )
        if self._is_within_limits:
            self._expect_own_tokens()

    @asynccontextmanager
    async def hold_slot(self) -> AsyncIterator[None]:
        if not self._is_within_limits:
            async with self._admission.flex.limit_locks[self.terms.team]:
                while not self._is_within_limits:
                    await self._check_limits()
        line = self._admission.flex.lines[self._model]
        queue = self._admission.queue_of(self._model) or self._queue
        line.join(self.terms.team, waiter := (self.terms, granted := asyncio.Event()))
        try:
            self._grant(line)
            queue.count_held(1)
            try:
                await granted.wait()
            finally:
                queue.count_held(-1)
            self._leave_queue()
            yield
        finally:
            line.leave(self.terms.team, waiter)
            line.running -= granted.is_set()
            line.charge(self.terms, self._prompt + self._usage.completion_tokens)
            self._grant(line)

    def _grant(self, line: FairQueue[Waiter]) -> None:
        queue = self._admission.queue_of(self._model)
        line.slots = math.ceil(queue.slots * self._calls_per_slot) if queue else None
        while waiter := line.admit():
            terms, granted = waiter
            line.leave(terms.team, waiter)
            granted.set()

    async def _check_limits(self) -> None:
        """Asks the ledger once. If the team is at a limit, it waits a while."""
        if self._number is None:
            self._number = self._admission.ledger.add(self)
        if self.terms.max_concurrent and (await self._ask("max_concurrent")).retry_s is not None:
            await asyncio.sleep(REPORT_LAG_S)
            return
        self._expect_own_tokens()
        if self.terms.tokens_per_minute:
            retry_s = (await self._ask("tokens_per_minute")).retry_s
            if retry_s is not None:
                self._expect_tokens(0)
                await asyncio.sleep(min(retry_s, RETRY_S))
                return
        self._is_within_limits = True

    def _leave_queue(self) -> None:
        self._admission.flex.waiting[self.terms.team] -= self._is_queued
        self._is_queued = False
