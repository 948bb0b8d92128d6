"""Counts this ingress's requests for the console, and sends the counts on once a second."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from beamsplit.admission.states import ModelState
from beamsplit.admission.usage import HUNG_UP, UsageRecord
from beamsplit.errors import Overloaded, Unauthorized
from beamsplit.runtime.loops import Loop
from beamsplit.store.activity import Activity
from beamsplit.store.backend import StoreDown
from beamsplit.store.shared import Shared, proxy
from beamsplit.store.tallies import ActivityBatch, Failure, Load, Tally

logger = logging.getLogger(__name__)

PERIOD_S = 1.0
# A client chooses the id and the path, and a message may quote it.
LONGEST_LABEL = 128
LONGEST_MESSAGE = 600
# A browser asks for these by itself, so their errors are nobody's concern.
UNWATCHED = frozenset({"GET /console/data", "GET /favicon.ico"})


@dataclass(slots=True)
class _Counted:
    """How much of an open request has been counted."""

    model: str = ""
    tokens: int = 0
    has_first_token: bool = False


class Recorder:
    """Collects an ingress's activity for the console.

    It reads each open request's usage once a second, so a chunk costs nothing."""

    def __init__(
        self, shared: Shared, read_states: Callable[[], Awaitable[dict[str, ModelState]]]
    ) -> None:
        self._activity, self._read_states = proxy(shared, Activity), read_states
        self._name = secrets.token_hex(8)
        self._live: dict[UsageRecord, _Counted] = {}
        self._batch = ActivityBatch()
        self._has_news = False
        self._sending = Loop(self._send_all)
        self._is_down = False

    def begin(self, usage: UsageRecord) -> None:
        if usage.is_counted:
            self._live[usage] = _Counted()
            self._wake()

    def end(self, usage: UsageRecord) -> None:
        status = usage.status or HUNG_UP
        is_error = status >= 400 and status != HUNG_UP
        if is_error and usage.endpoint not in UNWATCHED:
            self._batch.failures.add(_describe_failure(usage, status))
            self._wake()
        if usage not in self._live:
            return
        if not usage.is_counted:
            # It has started a job, or is a job's try that is to be repeated. Its tokens go back.
            if self._live[usage].tokens:
                self._count_progress(usage)
        elif status != Unauthorized.status:  # A stranger belongs to no team.
            tally = self._count_progress(usage)
            tally.requests += 1
            tally.refused += status == Overloaded.status
            tally.failed += is_error and status != Overloaded.status
            tally.faults += status >= 500
            tally.overloads += usage.error is not None and usage.error.code == "overloaded"
            tally.prompt_tokens += usage.prompt_tokens
            tally.cached_tokens += min(usage.cached_tokens, usage.prompt_tokens)
        del self._live[usage]
        self._wake()

    def _count_progress(self, usage: UsageRecord) -> Tally:
        counted, tally = self._live[usage], self._batch.tallies[usage.caller.team, usage.model]
        if counted.tokens:
            # After a route falls back, these were another model's.
            self._batch.tallies[
                usage.caller.team, counted.model
            ].completion_tokens -= counted.tokens
        tally.completion_tokens += usage.completion_tokens
        counted.model, counted.tokens = usage.model, usage.completion_tokens
        if usage.first_token_s is not None and not counted.has_first_token:
            counted.has_first_token = True
            tally.count_first_token(usage.first_token_s)
        return tally

    def _wake(self) -> None:
        self._has_news = True
        self._sending.start()

    async def _send_all(self) -> None:
        """Ends when the traffic does."""
        while self._live or self._has_news:
            await asyncio.sleep(PERIOD_S - time.time() % PERIOD_S)
            try:
                if await self._activity.add(self._name, self._take()):
                    states = await self._read_states()
                    await self._activity.count_replicas({n: s.replicas for n, s in states.items()})
                self._is_down = False
            except StoreDown as error:
                # It may have arrived all the same, so a second try could count it twice.
                if not self._is_down:
                    logger.warning("The console is missing some traffic: %s.", error)
                self._is_down = True

    def _take(self) -> ActivityBatch:
        waiting, running, held = (Counter[tuple[str, str]]() for _ in Load._fields)
        for usage in self._live:
            if usage.model:
                self._count_progress(usage)
                is_running = usage.is_taken or usage.completion_tokens
                (running if is_running else waiting)[usage.caller.team, usage.model] += 1
                held[usage.caller.team, usage.model] += usage.held > 0
        batch, self._batch, self._has_news = self._batch, ActivityBatch(), False
        batch.loads = {
            key: Load(waiting[key], running[key], held[key]) for key in waiting + running
        }
        return batch


def _describe_failure(usage: UsageRecord, status: int) -> Failure:
    error = usage.error
    return Failure(
        time=time.time(),
        request_id=_cut(usage.caller.request_id, LONGEST_LABEL),
        team=usage.caller.team,
        owner=usage.caller.owner,
        model=usage.model,
        route=_cut(usage.endpoint, LONGEST_LABEL),
        status=status,
        code=error.any_code if error else "",
        message=_cut(error.message, LONGEST_MESSAGE) if error else "",
        origin=error.origin if error else "",
    )


def _cut(text: str, limit: int) -> str:
    """Shortens a text and makes it valid Unicode.

    Half of a surrogate pair cannot be written as JSON, and would spoil the whole report."""
    return text[:limit].encode(errors="replace").decode() + "…" * (len(text) > limit)
