"""Every ingress replica's requests, in the one place that checks limits and gives out slots.

It lives in the shared actor. The ingresses hold the truth about their own requests, so they can
rebuild it, all but the last minute's tokens."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from beamsplit.teams.claims import Answer, Claim, Report, Standing
from beamsplit.teams.fairness import FairQueue
from beamsplit.teams.quota import Quota

# An ingress with open requests reports twice a second. After this long it is taken for dead.
SILENT_S = 5.0
POLL_S = 0.5


@dataclass(eq=False)
class _Ingress:
    heard: float = 0
    entries: dict[int, "_Entry"] = field(default_factory=dict)
    grants: dict[int, int] = field(default_factory=dict)
    """Those that it has not been told of."""
    has_grants: asyncio.Event = field(default_factory=asyncio.Event)

    def take_grants(self) -> dict[int, int]:
        grants, self.grants = self.grants, {}
        self.has_grants.clear()
        return grants


@dataclass(eq=False)
class _Entry:
    ingress: _Ingress
    number: int
    claim: Claim


class Ledger:
    def __init__(self) -> None:
        self._ingresses: dict[str, _Ingress] = {}
        self._quotas: defaultdict[str, Quota] = defaultdict(Quota)
        self._queues: defaultdict[str, FairQueue[_Entry]] = defaultdict(FairQueue)

    async def record(self, report: Report) -> Answer | None:
        """None asks for a whole report, from an ingress that the ledger does not know."""
        now = time.monotonic()
        if report.ingress not in self._ingresses and not report.is_whole:
            return None
        ingress = self._ingresses.setdefault(report.ingress, _Ingress())
        ingress.heard = now
        self._forget_the_silent(now)
        for model, slots in report.slots.items():
            self._queues[model].slots = slots
        if report.is_whole:
            for number in ingress.entries.keys() - report.claims.keys():
                self._remove(ingress.entries[number])
        standings = {}
        # The oldest first, and before them those that ended, which make room.
        for number, claim in sorted(report.claims.items(), key=lambda c: (not c[1].is_over, c[0])):
            if standing := self._update(ingress, number, claim, now):
                standings[number] = standing
        self._grant()
        return Answer(standings, ingress.take_grants())

    async def grants(self, name: str) -> dict[int, int]:
        """Waits a little for slots that other ingresses free."""
        ingress = self._ingresses.get(name) or _Ingress()
        with suppress(TimeoutError):
            await asyncio.wait_for(ingress.has_grants.wait(), POLL_S)
        return ingress.take_grants()

    async def full_models(self) -> set[str]:
        self._forget_the_silent(time.monotonic())
        self._grant()
        return {model for model, queue in self._queues.items() if queue.is_full}

    def _update(self, ingress: _Ingress, number: int, claim: Claim, now: float) -> Standing | None:
        terms, quota = claim.terms, self._quotas[claim.terms.team]
        queue = self._queues[claim.model]
        entry = ingress.entries.get(number)
        if entry:
            self._count(before := entry.claim, -1)
            quota.spend(claim.used - before.used, terms.tokens_per_minute, now)
            queue.charge(terms, claim.written - before.written)
            if (granted := min(before.granted, claim.asked)) > claim.granted:
                # The grant is on its way, or was lost on it.
                claim = claim._replace(granted=granted)
                ingress.grants[number] = granted
        else:
            entry = ingress.entries[number] = _Entry(ingress, number, claim)
        standing = quota.check(claim, now) if claim.check else None
        entry.claim = claim
        self._count(claim, 1)
        if claim.is_over or (standing and standing.retry_s is not None):
            self._remove(entry)
        elif claim.asked > claim.granted:
            queue.join(terms.team, entry)
        else:
            queue.leave(terms.team, entry)
        return standing

    def _count(self, claim: Claim, sign: int) -> None:
        quota = self._quotas[claim.terms.team]
        quota.requests += sign
        quota.reserved += sign * claim.reserved
        self._queues[claim.model].running += sign * (claim.granted - claim.freed)

    def _remove(self, entry: _Entry) -> None:
        self._count(entry.claim, -1)
        self._queues[entry.claim.model].leave(entry.claim.terms.team, entry)
        del entry.ingress.entries[entry.number]

    def _grant(self) -> None:
        for queue in self._queues.values():
            while entry := queue.admit():
                claim = entry.claim = entry.claim._replace(granted=entry.claim.granted + 1)
                if claim.granted == 1:
                    queue.charge(claim.terms, claim.prompt)
                if claim.granted == claim.asked:
                    queue.leave(claim.terms.team, entry)
                entry.ingress.grants[entry.number] = claim.granted
                entry.ingress.has_grants.set()

    def _forget_the_silent(self, now: float) -> None:
        for name, ingress in list(self._ingresses.items()):
            if now > ingress.heard + SILENT_S:
                for entry in list(ingress.entries.values()):
                    self._remove(entry)
                del self._ingresses[name]


class LastGood:
    """The last teams file that an ingress could read, for one that starts during a bad edit."""

    def __init__(self) -> None:
        self._rosters: dict[str, object] = {}

    async def put(self, path: str, roster: object) -> None:
        self._rosters[path] = roster

    async def get(self, path: str) -> Any:
        return self._rosters.get(path)
