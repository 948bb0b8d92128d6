"""Decides who gets a model's next free slot."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from beamsplit.admission.messages import Terms

Waiter = TypeVar("Waiter", bound=Hashable)


class FairQueue(Generic[Waiter]):
    """Gives each slot to the waiting team that has been served the fewest tokens for its priority.

    Tokens count only while someone waits. So an idle team earns no credit, and a team pays nothing
    for slots that nobody else wanted."""

    def __init__(self) -> None:
        self.slots: int | None = None
        self.running = 0
        self._lines: dict[str, OrderedDict[Waiter, None]] = {}
        self._served: dict[str, float] = {}
        self._last_served: dict[str, int] = {}
        self._clock = itertools.count(1)

    @property
    def is_full(self) -> bool:
        return self.slots is not None and self.running >= self.slots

    def join(self, team: str, waiter: Waiter) -> None:
        if team not in self._lines:
            least = min((self._served[other] for other in self._lines), default=0)
            self._served[team] = max(self._served.get(team, 0), least)
            self._lines[team] = OrderedDict()
        self._lines[team].setdefault(waiter)

    def leave(self, team: str, waiter: Waiter) -> None:
        if (line := self._lines.get(team)) is None:
            return
        line.pop(waiter, None)
        if not line:
            del self._lines[team]
        if not self._lines:
            self._served.clear()

    def charge(self, terms: Terms, tokens: int) -> None:
        if terms.team in self._served:
            self._served[terms.team] += tokens / terms.priority

    def admit(self) -> Waiter | None:
        """Gives out a slot, if one is free. The waiter stays in line until it leaves."""
        if self.is_full or not self._lines:
            return None
        team = min(self._lines, key=lambda t: (self._served[t], self._last_served.get(t, 0)))
        self._last_served[team] = next(self._clock)
        self.running += 1
        return next(iter(self._lines[team]))
