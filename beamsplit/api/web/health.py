"""Says what is wrong with each model, and why, from its state and its recent requests."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import BaseModel

from beamsplit.admission.states import ModelState
from beamsplit.store.activity import Figures
from beamsplit.store.tallies import Failure

# As in the alerts, errors matter from this share of the requests on.
WORRYING_SHARE = 0.05


class Concern(BaseModel):
    model: str
    health: Literal["failed", "stuck", "failing", "overloaded"]
    summary: str
    cause: str


def find_concerns(
    name: str, state: ModelState, figures: Figures | None, failures: Sequence[Failure]
) -> Iterator[Concern]:
    """Yields the worst first. `failures` are those that the reader may see."""
    if state.state == "failed":
        yield Concern(model=name, health="failed", summary="cannot start", cause=state.detail)
    elif state.state == "starting" and (cause := state.detail or state.last_failure):
        yield Concern(model=name, health="stuck", summary="has no replica yet", cause=cause)
    if not figures:
        return
    if figures.faults > WORRYING_SHARE * figures.requests:
        faults = (each for each in failures if each.model == name and each.status >= 500)
        # A 500's message has its request's id, so its origin is what they have in common.
        causes = Counter(each.origin or each.message for each in faults).most_common(1)
        summary = f"failed {figures.faults:,} of {figures.requests:,} requests"
        yield Concern(model=name, health="failing", summary=summary, cause="".join(dict(causes)))
    if figures.overloads > WORRYING_SHARE * figures.requests:
        summary = f"refused {figures.overloads:,} of {figures.requests:,} requests"
        cause = f"Its queue was full. It has {state.replicas} replica(s); allow it more."
        yield Concern(model=name, health="overloaded", summary=summary, cause=cause)
