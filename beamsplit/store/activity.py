"""The cluster's recent traffic, for the console. Ingress replicas send it here in batches.

Teams and models come from the config, and everything else has a cap, so its size is bounded."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from heapq import nlargest
from typing import NamedTuple

from beamsplit.store.tallies import Account, ActivityBatch, Failure, Failures, Load, Tally

BUCKETS = 60
STEPS_S = {"5m": 5, "1h": 60, "24h": 1440}
"""How long one bucket of each span is."""
FINEST = "5m"
# An ingress with live requests reports every second, so one that is silent for this long is gone.
SILENT_S = 5
MOST_FAILURES = 200


@dataclass
class Figures:
    """One model's traffic. Each series has a value for every bucket of the span, oldest first."""

    waiting: int
    running: int
    held: int
    requests: int
    faults: int
    overloads: int
    prompt_tokens: int
    cached_tokens: int
    tokens_per_s: float
    """Over the last five to ten seconds."""
    first_token_p50_s: float | None
    first_token_p95_s: float | None
    replicas_series: list[int | None]
    waiting_series: list[int]
    first_token_series: list[float | None]
    tokens_per_s_series: list[float]


@dataclass
class AccountUsage:
    team: str
    model: str
    requests: int
    refused: int
    failed: int
    prompt_tokens: int
    completion_tokens: int
    first_token_p50_s: float | None


class ActivityReport(NamedTuple):
    time: float
    figures: dict[str, Figures]
    usage: list[AccountUsage]
    failures: list[Failure]


class _Bucket:
    def __init__(self) -> None:
        self.tallies: defaultdict[tuple[str | None, str], Tally] = defaultdict(Tally)
        """By account. The team None holds the sum of all teams."""
        self.replicas: dict[str, int] = {}


class Activity:
    """Keeps the recent usage, load and failures that the console shows.

    It files everything by its own clock, so the nodes' clocks need not agree."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._spans: dict[str, dict[int, _Bucket]] = {span: {} for span in STEPS_S}
        self._loads: dict[str, tuple[float, dict[Account, Load]]] = {}
        self._failures = Failures()
        self._asked_for_replicas: _Bucket | None = None

    async def add(self, ingress: str, batch: ActivityBatch) -> bool:
        """Returns True to one ingress a bucket, which should then call `count_replicas`."""
        now = self._clock()
        self._loads[ingress] = now, batch.loads
        loads, buckets = self._sum_loads(now), self._open_buckets(now)
        for bucket in buckets.values():
            for (team, model), tally in batch.tallies.items():
                bucket.tallies[team, model].add(tally)
                bucket.tallies[None, model].add(tally)
            for account, load in loads.items():
                tally = bucket.tallies[account]
                tally.most_waiting = max(tally.most_waiting, load.waiting)
        for failure in batch.failures:
            self._failures.add(failure)
        asked, self._asked_for_replicas = self._asked_for_replicas, buckets[FINEST]
        return asked is not buckets[FINEST]

    async def count_replicas(self, replicas: Mapping[str, int]) -> None:
        for bucket in self._open_buckets(self._clock()).values():
            for model, count in replicas.items():
                bucket.replicas[model] = max(count, bucket.replicas.get(model, 0))

    async def report(
        self, span: str, team: str | None, replicas: Mapping[str, int], routes: Collection[str] = ()
    ) -> ActivityReport:
        """Reports one span's activity to one reader.

        `replicas` and `routes` name what the reader may see. An operator's team is None, and its
        usage and failures also cover names that are no longer served."""
        await self.count_replicas(replicas)
        now, names = self._clock(), {"", *replicas, *routes}

        def is_visible(own_team: str, model: str) -> bool:
            return team is None or (own_team == team and model in names)

        totals: defaultdict[Account, Tally] = defaultdict(Tally)
        for bucket in self._list_buckets(span, now):
            for (own_team, model), tally in bucket.tallies.items():
                if own_team is not None and is_visible(own_team, model):
                    totals[own_team, model].add(tally)
            # Requests wait on this actor for admission, so a long report must let them by.
            await asyncio.sleep(0)
        failures = (each for each in self._failures if is_visible(each.team, each.model))
        return ActivityReport(
            now,
            self._compute_figures(span, team, replicas, now),
            [_summarise_usage(account, totals[account]) for account in sorted(totals)],
            nlargest(MOST_FAILURES, failures),
        )

    def _compute_figures(
        self, span: str, team: str | None, models: Collection[str], now: float
    ) -> dict[str, Figures]:
        buckets, latest = self._list_buckets(span, now), self._list_buckets(FINEST, now)[-2:]
        loads, nothing, figures = self._sum_loads(now), Tally(), {}
        for model in models:
            tallies = [bucket.tallies.get((team, model), nothing) for bucket in buckets]
            recent = [bucket.tallies.get((team, model), nothing) for bucket in latest]
            total, load = Tally(), loads.get((team, model), Load())
            for tally in tallies:
                total.add(tally)
            figures[model] = Figures(
                waiting=load.waiting,
                running=load.running,
                held=load.held,
                requests=total.requests,
                faults=total.faults,
                overloads=total.overloads,
                prompt_tokens=total.prompt_tokens,
                cached_tokens=total.cached_tokens,
                tokens_per_s=_compute_rates(recent, STEPS_S[FINEST], now)[-1],
                first_token_p50_s=total.first_token_s(0.5),
                first_token_p95_s=total.first_token_s(0.95),
                replicas_series=[bucket.replicas.get(model) for bucket in buckets],
                waiting_series=[tally.most_waiting for tally in tallies],
                first_token_series=[tally.first_token_s(0.5) for tally in tallies],
                tokens_per_s_series=_compute_rates(tallies, STEPS_S[span], now),
            )
        return figures

    def _open_buckets(self, now: float) -> dict[str, _Bucket]:
        """Returns each span's newest bucket. Starting a new one drops those that have left the
        span."""
        current = {}
        for span, buckets in self._spans.items():
            if (number := int(now // STEPS_S[span])) not in buckets:
                for old in [old for old in buckets if not number - BUCKETS < old < number]:
                    del buckets[old]
                buckets[number] = _Bucket()
            current[span] = buckets[number]
        return current

    def _list_buckets(self, span: str, now: float) -> list[_Bucket]:
        last, empty = int(now // STEPS_S[span]), _Bucket()
        return [self._spans[span].get(last - age, empty) for age in reversed(range(BUCKETS))]

    def _sum_loads(self, now: float) -> dict[tuple[str | None, str], Load]:
        self._loads = {key: last for key, last in self._loads.items() if now - last[0] < SILENT_S}
        totals: defaultdict[tuple[str | None, str], Load] = defaultdict(Load)
        for _, loads in self._loads.values():
            for (team, model), load in loads.items():
                for account in ((team, model), (None, model)):
                    totals[account] = Load(*map(sum, zip(totals[account], load, strict=True)))
        return totals


def _compute_rates(tallies: list[Tally], step_s: int, now: float) -> list[float]:
    """Tokens a second. The newest bucket is unfinished, and joins the one before while young."""
    tokens = [tally.completion_tokens for tally in tallies]
    # Batches leave on whole seconds, and the one at a bucket's start holds the second before it.
    age_s = int(now % step_s) + 1
    is_young = age_s <= STEPS_S[FINEST]
    newest = sum(tokens[-2:]) / (step_s + age_s) if is_young else tokens[-1] / age_s
    return [round(rate, 2) for rate in (*(count / step_s for count in tokens[:-1]), newest)]


def _summarise_usage(account: Account, tally: Tally) -> AccountUsage:
    requests = tally.requests, tally.refused, tally.failed
    tokens = tally.prompt_tokens, tally.completion_tokens
    return AccountUsage(*account, *requests, *tokens, tally.first_token_s(0.5))
