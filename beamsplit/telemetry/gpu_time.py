"""Divides the time for which a replica holds GPUs among those whose replies it was making."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date

from beamsplit.store.usage import Entries, Payer, ReplicaRow, find_day

IDLE = "idle"
"""The tier of the time in which a replica had no work."""
DAY_S = 24 * 3600
# A replica's time is divided once this much of it has gathered, by when every ingress has reported.
SETTLE_S = 5
# Ingresses report at different moments, so this much work may be carried to the next period.
CARRIED_S = 2


@dataclass(frozen=True)
class Tenure:
    """A replica's hold on GPUs, as far as one ingress has seen it."""

    model: str
    gpus: float
    since: float
    until: float
    has_ended: bool = False


@dataclass
class Work:
    """What one ingress has had a replica do since its last report."""

    busy_s: float = 0
    seconds: defaultdict[Payer, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, periods: Iterable[tuple[float, float, Payer]]) -> None:
        covered = -math.inf
        for start, stop, payer in sorted(periods):
            self.seconds[payer] += stop - start
            self.busy_s += max(stop - max(start, covered), 0)
            covered = max(covered, stop)


def count_time(
    row: ReplicaRow | None, tenure: Tenure, work: Work, entries: Entries, must_settle: bool
) -> ReplicaRow:
    """Adds work to a replica's row and, if it is due, divides its uncounted time among `entries`.

    Each moment of a tenure is counted once, whichever ingress comes first."""
    row = row or ReplicaRow(tenure.since)
    busy_s, seconds = row.busy_s + work.busy_s, defaultdict(float, row.work)
    for payer, own in work.seconds.items():
        seconds[payer] += own
    held_s = tenure.until - row.counted_until
    if held_s <= 0 or not (held_s >= SETTLE_S or must_settle or tenure.has_ended):
        return ReplicaRow(row.counted_until, busy_s, list(seconds.items()))

    used_s, total_s = min(busy_s, held_s), sum(seconds.values())
    shares = {payer: used_s / held_s * own / total_s for payer, own in seconds.items() if own}
    shares[Payer("", tenure.model, IDLE)] = 1 - used_s / held_s
    for day, length_s in _split_days(row.counted_until, tenure.until):
        for payer, share in shares.items():
            if share:
                entries[day, payer].gpu_seconds += share * length_s * tenure.gpus
    if not (carried_s := min(busy_s - used_s, CARRIED_S)):
        return ReplicaRow(tenure.until)
    kept = carried_s / (used_s + carried_s)
    left = [(payer, own * kept) for payer, own in seconds.items() if own * kept > total_s * 1e-6]
    return ReplicaRow(tenure.until, carried_s if left else 0, left)


def _split_days(start: float, stop: float) -> Iterator[tuple[date, float]]:
    while start < stop:
        end = min((start // DAY_S + 1) * DAY_S, stop)
        yield find_day(start), end - start
        start = end
