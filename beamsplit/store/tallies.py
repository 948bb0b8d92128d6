"""What an ingress replica counts for the console, in forms that can be added together."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

# Each team's failures are kept by status, so that a flood of one kind does not push out the rest.
FAILURES_OF_A_KIND = 20
# Times are counted in bins that each end this many times later than they start.
BIN_RATIO = 1.05

Account = tuple[str, str]
"""A team and a model. The team is empty for operators. The model is empty until one is picked,
and is a route's name if none of the route's models answered."""


class Load(NamedTuple):
    waiting: int = 0
    running: int = 0
    held: int = 0
    """Of the running, those that a replica holds or has paused."""


@dataclass(slots=True)
class Tally:
    requests: int = 0
    refused: int = 0
    """Of the requests, those that got 429. `failed` counts the other errors."""
    failed: int = 0
    faults: int = 0
    """Of the failed, those that got a 5xx."""
    overloads: int = 0
    """Of the refused, those that no team's limit explains."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    most_waiting: int = 0
    first_tokens: Counter[int] = field(default_factory=Counter)

    def add(self, other: "Tally") -> None:
        self.requests += other.requests
        self.refused += other.refused
        self.failed += other.failed
        self.faults += other.faults
        self.overloads += other.overloads
        self.cached_tokens += other.cached_tokens
        self.prompt_tokens += other.prompt_tokens
        self.completion_tokens += other.completion_tokens
        self.first_tokens.update(other.first_tokens)

    def count_first_token(self, seconds: float) -> None:
        self.first_tokens[round(math.log(max(seconds, 1e-4), BIN_RATIO))] += 1

    def first_token_s(self, quantile: float) -> float | None:
        rank = quantile * self.first_tokens.total()
        for power, count in sorted(self.first_tokens.items()):
            if (rank := rank - count) <= 0:
                return round(BIN_RATIO**power, 4)
        return None


class Failure(NamedTuple):
    time: float
    request_id: str
    team: str
    owner: str
    model: str
    route: str
    status: int
    code: str
    message: str
    origin: str = ""


class Failures:
    def __init__(self) -> None:
        self._kinds: dict[tuple[str, int], deque[Failure]] = {}

    def add(self, failure: Failure) -> None:
        kind = failure.team, failure.status
        self._kinds.setdefault(kind, deque(maxlen=FAILURES_OF_A_KIND)).append(failure)

    def __iter__(self) -> Iterator[Failure]:
        return (failure for kind in self._kinds.values() for failure in kind)


@dataclass
class ActivityBatch:
    """What one ingress replica has seen since its last batch."""

    tallies: defaultdict[Account, Tally] = field(default_factory=lambda: defaultdict(Tally))
    failures: Failures = field(default_factory=Failures)
    loads: dict[Account, Load] = field(default_factory=dict)
    """Its live requests now."""
