"""Decides which model gives up its GPU, to which, and when."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from deployments.cluster.gpus import GpuMap, Place
from deployments.cluster.records import Demand, Use
from deployments.cluster.snapshot import Deployment, Replica, Snapshot

# If a replica stays pending this long on a GPU that looks free, assume that another job holds it.
UNEXPLAINED_WAIT_S = 30


class Timing(BaseModel):
    """The policy's `policy_kwargs`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    idle_s: Annotated[float, Field(ge=0)] = 3
    """A model is idle once it has had no request for this long."""
    turn_s: Annotated[float, Field(gt=0)] = 60
    """The time slice: how long a busy model keeps its GPU while another waits for it."""


@dataclass
class SharingPlan:
    limits: dict[str, int] = field(default_factory=dict)
    """The most replicas that a model may have for now."""
    asleep: set[str] = field(default_factory=set)
    """The models that are not to be woken."""
    notes: dict[str, str] = field(default_factory=dict)
    """Why each model that waits does so."""


class Offer(NamedTuple):
    """Replicas that a model would give up, from the time `due`. The lowest `rank` goes first."""

    rank: tuple[int, float]
    due: float
    replicas: tuple[Replica, ...]


class Planner:
    """Gives models GPUs in the order in which they began to wait."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._waiting_since: dict[str, float] = {}
        self._unexplained_since: dict[str, float] = {}

    def plan(self, snapshot: Snapshot, uses: Mapping[str, Use], now: float) -> SharingPlan:
        models = [deployment for deployment in snapshot.deployments.values() if deployment.gpus]
        self._waiting_since = {
            model.name: self._waiting_since.get(model.name, now)
            for model in models
            if not _list_placed(model)
            and not model.next_try_s
            and (model.failure or model.status != "DEPLOY_FAILED")
            and (model.min_replicas or uses.get(model.name, Use()).is_awaited)
        }
        line = sorted(self._waiting_since, key=self._waiting_since.__getitem__)
        self._time_unexplained_waits(snapshot, now)
        round_ = Round(snapshot, uses, self._timing, now)
        for name in line:
            if is_kept_out := now - self._unexplained_since.get(name, now) >= UNEXPLAINED_WAIT_S:
                round_.gpus.fill()
            round_.reserve_gpus(snapshot[name], self._waiting_since[name])
            if is_kept_out and name in round_.plan.notes:
                round_.plan.notes[name] += " It has not started on a GPU that looks free."
        for model in models:
            if model.name not in line:
                round_.keep_out(model)
        return round_.plan

    def _time_unexplained_waits(self, snapshot: Snapshot, now: float) -> None:
        gpus = GpuMap(snapshot)
        is_settled = not any(r.is_leaving and r.report.gpus for r in snapshot.replicas)
        self._unexplained_since = {
            name: self._unexplained_since.get(name, now)
            for name in self._waiting_since
            if is_settled
            and any(replica.is_pending for replica in snapshot[name].replicas)
            and gpus.find_place(snapshot[name])
        }


class Round:
    """One pass down the line. Each model reserves its GPUs, so that later ones cannot take them."""

    def __init__(
        self, snapshot: Snapshot, uses: Mapping[str, Use], timing: Timing, now: float
    ) -> None:
        self._snapshot, self._uses, self._timing, self._now = snapshot, uses, timing, now
        self.plan, self.gpus = SharingPlan(), GpuMap(snapshot)
        self._going = snapshot.leaving
        self._evicted = Counter[str]()
        self._reserved: dict[str, Place] = {}

    def reserve_gpus(self, model: Deployment, since: float) -> None:
        offers = sorted(self._list_offers(model, since), key=lambda offer: offer.rank)
        if not self.gpus.find_place(model, self._going | _collect_ids(offers)):
            # If no model ahead of it is the cause, its replica stays pending, which asks the
            # cluster's autoscaler for a node.
            if ahead := self._find_rivals(model):
                everything = self._going | _collect_ids(offers)
                if GpuMap(self._snapshot).find_place(model, everything):
                    self.plan.limits[model.name] = 0
                    self.plan.notes[model.name] = (
                        f"It is in line for a GPU, after {_join_names(ahead)}."
                    )
            return
        # Drop the offers that are not needed, starting with the most costly.
        for offer in offers[::-1]:
            others = [other for other in offers if other is not offer]
            if self.gpus.find_place(model, self._going | _collect_ids(others)):
                offers = others
        self._going |= _collect_ids(offers)
        place = self.gpus.find_place(model) or self.gpus.find_place(model, self._going)
        assert place
        self._explain(model, place, offers)
        self.gpus.reserve(place, model)
        self._reserved[model.name] = place
        if all(offer.due <= self._now for offer in offers):
            for replica in {r.id: r for offer in offers for r in offer.replicas}.values():
                self._evicted[name := replica.deployment] += 1
                self.plan.limits[name] = (
                    len(_list_placed(self._snapshot[name])) - self._evicted[name]
                )

    def keep_out(self, model: Deployment) -> None:
        """Keeps a model that is not in line from growing, or it could take a GPU being freed."""
        placed = len(_list_placed(model))
        if not placed:
            self.plan.asleep.add(model.name)
        if self._find_rivals(model) and not self.gpus.find_place(model, self._going):
            self.plan.limits.setdefault(model.name, placed)

    def _list_offers(self, waiter: Deployment, since: float) -> Iterator[Offer]:
        """Yields what others could give up. Idle models rank first, and busy ones last."""
        for name, model in self._snapshot.deployments.items():
            replicas = [replica for replica in _list_placed(model) if replica.id not in self._going]
            if model is waiter or not replicas:
                continue
            use = self._uses.get(name, Use())
            # A model's time slice begins when it has loaded.
            ready_at = min(replica.report.ready_at or math.inf for replica in replicas)
            last_used = max(use.last_used, ready_at)
            is_idle = not use.is_busy and self._now - last_used >= self._timing.idle_s
            due = self._now if is_idle else max(since, ready_at) + self._timing.turn_s
            if not model.min_replicas:
                yield Offer((0, last_used) if is_idle else (3, ready_at), due, tuple(replicas))
            spare = max(0, len(replicas) - max(1, model.min_replicas))
            useful = [replica for replica in replicas if self.gpus.suits(replica.node, waiter)]
            for replica in useful[:spare]:
                yield Offer((1, last_used) if is_idle else (2, -spare), due, (replica,))

    def _find_rivals(self, model: Deployment) -> list[str]:
        return [
            name
            for name, place in self._reserved.items()
            if any(self.gpus.suits(node, model) for node in place)
        ]

    def _explain(self, model: Deployment, place: Place, offers: list[Offer]) -> None:
        if self.gpus.find_place(model):
            return
        going = self.gpus.find_holders(place) & self._going
        holders = _join_names({r.deployment for r in self._snapshot.replicas if r.id in going})
        wait_s = max((offer.due for offer in offers), default=0) - self._now
        if wait_s == math.inf:
            note = f"Its GPU is held by {holders}, which is still loading."
        elif wait_s > 0:
            note = f"Its GPU is in use by {holders}, whose turn ends within {wait_s:.0f} s."
        else:
            note = f"Its GPU is held by {holders}, which is finishing its requests to make way."
        self.plan.notes[model.name] = note


def merge_demands(demands: Iterable[Demand]) -> dict[str, Use]:
    """Returns each model's use over all the ingress replicas."""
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


def _list_placed(model: Deployment) -> list[Replica]:
    return [replica for replica in model.replicas if replica.report.gpus and not replica.is_leaving]


def _collect_ids(offers: list[Offer]) -> set[str]:
    return {replica.id for offer in offers for replica in offer.replicas}


def _join_names(models: Collection[str]) -> str:
    return " and ".join(map(repr, sorted(models)))
