"""Checks teams' limits and gives out models' slots, for all the ingress replicas.

It lives in the shared actor. The ingresses hold the truth about their own requests, so they can
rebuild it, all but the last minute's tokens."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from beamsplit.admission.fairness import FairQueue
from beamsplit.admission.messages import LedgerAnswer, LedgerReport, RateLimitStatus, Totals
from beamsplit.admission.quota import Quota

# An ingress with open requests reports twice a second. After this long it is taken for dead.
SILENT_S = 5.0
POLL_S = 0.5


@dataclass(eq=False)
class _Ingress:
    heard: float = 0
    totals: dict[int, Totals] = field(default_factory=dict)
    """Of each of its reservations, by number."""
    grants: dict[int, int] = field(default_factory=dict)
    """Those that it has not been told of."""
    has_grants: asyncio.Event = field(default_factory=asyncio.Event)

    def take_grants(self) -> dict[int, int]:
        grants, self.grants = self.grants, {}
        self.has_grants.clear()
        return grants


class Ledger:
    def __init__(self) -> None:
        self._ingresses: dict[str, _Ingress] = {}
        self._quotas: defaultdict[str, Quota] = defaultdict(Quota)
        self._queues: defaultdict[str, FairQueue[tuple[_Ingress, int]]] = defaultdict(FairQueue)

    async def record(self, report: LedgerReport) -> LedgerAnswer | None:
        """Takes in a report. None asks for a whole one, from an ingress that is not known."""
        now = time.monotonic()
        if report.ingress not in self._ingresses and not report.is_whole:
            return None
        ingress = self._ingresses.setdefault(report.ingress, _Ingress())
        ingress.heard = now
        self._forget_the_silent(now)
        for model, slots in report.slots.items():
            self._queues[model].slots = slots
        if report.is_whole:
            for number in ingress.totals.keys() - report.totals.keys():
                self._remove(ingress, number)
        statuses = {}
        # Handle ended requests first, since they free what they held, and then the oldest.
        for number in sorted(report.totals, key=lambda n: (not report.totals[n].is_over, n)):
            if status := self._update(ingress, number, report.totals[number], now):
                statuses[number] = status
        self._grant()
        return LedgerAnswer(statuses, ingress.take_grants())

    async def wait_for_grants(self, name: str) -> dict[int, int]:
        """Waits a little for slots that other ingresses free."""
        ingress = self._ingresses.get(name) or _Ingress()
        with suppress(TimeoutError):
            await asyncio.wait_for(ingress.has_grants.wait(), POLL_S)
        return ingress.take_grants()

    async def find_full(self) -> set[str]:
        self._forget_the_silent(time.monotonic())
        self._grant()
        return {model for model, queue in self._queues.items() if queue.is_full}

    def _update(
        self, ingress: _Ingress, number: int, totals: Totals, now: float
    ) -> RateLimitStatus | None:
        terms = totals.terms
        quota, queue = self._quotas[terms.team], self._queues[totals.model]
        if before := ingress.totals.get(number):
            self._count(before, -1)
            quota.spend(totals.used - before.used, terms.tokens_per_minute, now)
            queue.charge(terms, totals.written - before.written)
            if (granted := min(before.granted, totals.asked)) > totals.granted:
                # The grant is on its way to the ingress, or was lost on the way.
                totals = totals._replace(granted=granted)
                ingress.grants[number] = granted
        status = quota.check(totals, now) if totals.check else None
        ingress.totals[number] = totals
        self._count(totals, 1)
        if totals.is_over or (status and status.retry_s is not None):
            self._remove(ingress, number)
        elif totals.asked > totals.granted:
            queue.join(terms.team, (ingress, number))
        else:
            queue.leave(terms.team, (ingress, number))
        return status

    def _count(self, totals: Totals, sign: int) -> None:
        quota = self._quotas[totals.terms.team]
        quota.requests[totals.terms.tier] += sign
        quota.reserved += sign * totals.reserved
        self._queues[totals.model].running += sign * (totals.granted - totals.freed)

    def _remove(self, ingress: _Ingress, number: int) -> None:
        self._count(totals := ingress.totals.pop(number), -1)
        self._queues[totals.model].leave(totals.terms.team, (ingress, number))

    def _grant(self) -> None:
        for queue in self._queues.values():
            while waiter := queue.admit():
                ingress, number = waiter
                before = ingress.totals[number]
                totals = ingress.totals[number] = before._replace(granted=before.granted + 1)
                if totals.granted == 1:
                    queue.charge(totals.terms, totals.prompt)
                if totals.granted == totals.asked:
                    queue.leave(totals.terms.team, waiter)
                ingress.grants[number] = totals.granted
                ingress.has_grants.set()

    def _forget_the_silent(self, now: float) -> None:
        for name, ingress in list(self._ingresses.items()):
            if now > ingress.heard + SILENT_S:
                for number in list(ingress.totals):
                    self._remove(ingress, number)
                del self._ingresses[name]
