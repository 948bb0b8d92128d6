"""What each ingress tells the sharing policy: which models are in use, and which are waited for.

Serve's own figures are samples, averaged over half a minute. They miss short requests, and show a
model as busy long after it has fallen idle.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from pydantic import BaseModel


class Use(BaseModel):
    is_awaited: bool = False
    is_busy: bool = False
    last_used: float = 0


class Demand(BaseModel):
    models: dict[str, Use] = {}


class Turns(BaseModel):
    """The policy's answer: why each model that waits for a GPU does so."""

    notes: dict[str, str] = {}
    written_at: float = 0


class Calls:
    """One ingress's calls to the models."""

    def __init__(self) -> None:
        self._open = Counter[str]()
        self._last_used: dict[str, float] = {}

    @contextmanager
    def to(self, model: str) -> Iterator[None]:
        self._open[model] += 1
        try:
            yield
        finally:
            self._open[model] -= 1
            self._last_used[model] = time.time()

    def demand(self, awaited: Collection[str]) -> Demand:
        return Demand(
            models={
                model: Use(
                    is_awaited=model in awaited,
                    is_busy=count > 0,
                    last_used=0 if count else self._last_used[model],
                )
                for model, count in self._open.items()
            }
        )


def combined(demands: Iterable[Demand]) -> dict[str, Use]:
    uses: dict[str, Use] = {}
    for demand in demands:
        for model, use in demand.models.items():
            other = uses.get(model, use)
            uses[model] = Use(
                is_awaited=use.is_awaited or other.is_awaited,
                is_busy=use.is_busy or other.is_busy,
                last_used=max(use.last_used, other.last_used),
            )
    return uses
