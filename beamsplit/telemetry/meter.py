"""Adds this ingress's requests, and the time of the replicas that it sees, to the stored usage."""

import asyncio
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from beamsplit.admission.usage import HUNG_UP, UsageRecord
from beamsplit.errors import Unavailable
from beamsplit.runtime.loops import Loop
from beamsplit.store.usage import Amounts, Entries, Payer, ReplicaRow, UsageStore, find_day
from beamsplit.telemetry.gpu_time import SETTLE_S, Tenure, Work, count_time

PERIOD_S = 1.0
LAST_WRITE_S = 2
# A replica that is new to the store is counted from at most this long before the ingress saw it.
LOOK_BACK_S = 300
# If a replica leaves between two readings of the cluster, take the gap to be at most this.
LONGEST_GAP_S = 10


class GpuHolder(NamedTuple):
    """A replica that has GPUs, or waits for them."""

    id: str
    model: str
    gpus: float
    created_at: float
    is_placed: bool = True


class Meter:
    def __init__(self, store: UsageStore) -> None:
        self._store = store
        self._open: set[UsageRecord] = set()
        self._entries = Entries(Amounts)
        self._periods: defaultdict[str, list[tuple[float, float, Payer]]] = defaultdict(list)
        self._work: defaultdict[str, Work] = defaultdict(Work)
        self._tenures: dict[str, Tenure] = {}
        self._unplaced: set[str] = set()
        self._seen_at = self._settled_at = -math.inf
        self._unsent: Callable[[], Awaitable[None]] | None = None
        self._lock, self._writing = asyncio.Lock(), Loop(self._write_all)

    def begin(self, usage: UsageRecord) -> None:
        if usage.is_counted:
            self._open.add(usage)

    def end(self, usage: UsageRecord) -> None:
        self._open.discard(usage)
        # A job's try that is to be repeated is not a request, but it did use the GPU.
        self._take_stays(usage, time.monotonic())
        # A request that was refused before it named a model belongs to none.
        if usage.is_counted and usage.model:
            payer = Payer(usage.caller.team, usage.model, usage.tier)
            has_failed = usage.status != HUNG_UP and (usage.status or 0) >= 400
            cached = min(usage.cached_tokens, usage.prompt_tokens)
            amounts = Amounts(1, has_failed, usage.prompt_tokens, cached, usage.completion_tokens)
            self._entries[find_day(time.time()), payer].add(amounts)
            self._writing.start()

    def see_replicas(self, holders: Iterable[GpuHolder]) -> None:
        """Takes a new reading of the cluster. Assumes that changes came halfway since the last."""
        now, listed = time.time(), {holder.id: holder for holder in holders}
        halfway = self._seen_at + min(now - self._seen_at, LONGEST_GAP_S) / 2
        for key, tenure in self._tenures.items():
            if key not in listed and not tenure.has_ended:
                self._tenures[key] = replace(tenure, until=halfway, has_ended=True)
        for key, holder in listed.items():
            if earlier := self._tenures.get(key):
                self._tenures[key] = replace(earlier, until=now, has_ended=False)
            elif holder.is_placed:
                created_at = min(max(holder.created_at, now - LOOK_BACK_S), now)
                since = halfway if key in self._unplaced else created_at
                self._tenures[key] = Tenure(holder.model, holder.gpus, since, now)
        self._unplaced = {key for key, holder in listed.items() if not holder.is_placed}
        self._seen_at = now
        if self._tenures and (self._open or now > self._settled_at + SETTLE_S):
            self._writing.start()

    async def write(self, must_settle: bool = False) -> None:
        """Writes what has been counted. If the store is down, it is kept for the next call."""
        async with self._lock:
            if self._unsent:
                await self._unsent()
            self._unsent = self._take_all(must_settle)
            if self._unsent:
                await self._unsent()
            self._unsent = None

    async def close(self) -> None:
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(LAST_WRITE_S):
                await self.write(must_settle=True)

    async def _write_all(self) -> None:
        """Ends when there is nothing to write."""
        while True:
            await asyncio.sleep(PERIOD_S)
            self._gather_work()
            with suppress(Unavailable):
                await self.write()
            if not (self._entries or self._unsent or (self._open and self._tenures)):
                return

    def _take_all(self, must_settle: bool) -> Callable[[], Awaitable[None]] | None:
        self._gather_work()
        entries, self._entries = self._entries, Entries(Amounts)
        work, self._work = self._work, defaultdict(Work)
        is_due = must_settle or self._seen_at > self._settled_at + SETTLE_S
        self._settled_at = self._seen_at if is_due else self._settled_at
        tenures = {k: t for k, t in self._tenures.items() if is_due or t.has_ended or k in work}
        self._tenures = {k: t for k, t in self._tenures.items() if not t.has_ended}

        def count(replica: str, row: ReplicaRow | None, added: Entries) -> ReplicaRow:
            return count_time(row, tenures[replica], work[replica], added, must_settle)

        if not (entries or tenures):
            return None
        return partial(self._store.add, secrets.token_hex(8), entries, list(tenures), count)

    def _gather_work(self) -> None:
        now = time.monotonic()
        for usage in self._open:
            self._take_stays(usage, now)
        for replica, periods in self._periods.items():
            self._work[replica].add(periods)
        self._periods.clear()

    def _take_stays(self, usage: UsageRecord, now: float) -> None:
        for stay in usage.stays:
            if stay.replica in self._tenures:
                payer = Payer(usage.caller.team, stay.model, usage.tier)
                self._periods[stay.replica].append((stay.start, min(stay.stop, now), payer))
            stay.start = now
        usage.stays[:] = [stay for stay in usage.stays if stay.stop > now]
