"""Decides which model gives up its GPU, to which, and when."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from deployments.monitoring.gpus import GpuMap, Place
from deployments.monitoring.survey import Deployment, Replica, Survey
from deployments.sharing.demand import Use

# A replica that has had room on the map for this long is kept out by something that is not on it.
UNEXPLAINED_WAIT_S = 30


class Timing(BaseModel):
    """The policy's `policy_kwargs`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    idle_s: Annotated[float, Field(ge=0)] = 3
    """A model is idle once it has had no request for this long."""
    turn_s: Annotated[float, Field(gt=0)] = 60
    """How long a busy model keeps its GPU while another waits for it."""


@dataclass
class Plan:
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
    """Models are given room in the order in which they began to wait."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._waiting_since: dict[str, float] = {}
        self._unexplained_since: dict[str, float] = {}

    def plan(self, survey: Survey, uses: Mapping[str, Use], now: float) -> Plan:
        models = [deployment for deployment in survey.deployments.values() if deployment.gpus]
        self._waiting_since = {
            model.name: self._waiting_since.get(model.name, now)
            for model in models
            if not _placed(model)
            and model.status != "DEPLOY_FAILED"
            and (model.min_replicas or uses.get(model.name, Use()).is_awaited)
        }
        line = sorted(self._waiting_since, key=self._waiting_since.__getitem__)
        self._time_unexplained_waits(survey, now)
        round_ = Round(survey, uses, self._timing, now)
        for name in line:
            if is_kept_out := now - self._unexplained_since.get(name, now) >= UNEXPLAINED_WAIT_S:
                round_.gpus.fill()
            round_.make_room(survey[name], self._waiting_since[name])
            if is_kept_out and name in round_.plan.notes:
                round_.plan.notes[name] += " It has not started on a GPU that looks free."
        for model in models:
            if model.name not in line:
                round_.keep_out(model)
        return round_.plan

    def _time_unexplained_waits(self, survey: Survey, now: float) -> None:
        gpus = GpuMap(survey)
        is_settled = not any(r.is_leaving and r.report.gpus for r in survey.replicas)
        self._unexplained_since = {
            name: self._unexplained_since.get(name, now)
            for name in self._waiting_since
            if is_settled
            and any(replica.is_pending for replica in survey[name].replicas)
            and gpus.room_for(survey[name])
        }


class Round:
    """One pass down the line. Each model reserves its room, so that later ones cannot take it."""

    def __init__(self, survey: Survey, uses: Mapping[str, Use], timing: Timing, now: float) -> None:
        self._survey, self._uses, self._timing, self._now = survey, uses, timing, now
        self.plan, self.gpus = Plan(), GpuMap(survey)
        self._going = {replica.id for replica in survey.replicas if replica.is_leaving}
        self._evicted = Counter[str]()
        self._reserved: dict[str, Place] = {}

    def make_room(self, model: Deployment, since: float) -> None:
        offers = sorted(self._offers(model, since), key=lambda offer: offer.rank)
        if not self.gpus.room_for(model, self._going | _ids(offers)):
            # If no model ahead of it is the cause, its replica stays pending, which asks the
            # cluster's autoscaler for a node.
            if ahead := self._rivals(model):
                everything = self._going | _ids(offers)
                if GpuMap(self._survey).room_for(model, everything):
                    self.plan.limits[model.name] = 0
                    self.plan.notes[model.name] = f"It is in line for a GPU, after {_names(ahead)}."
            return
        # The replicas that matter most are spared first.
        for offer in offers[::-1]:
            others = [other for other in offers if other is not offer]
            if self.gpus.room_for(model, self._going | _ids(others)):
                offers = others
        self._going |= _ids(offers)
        place = self.gpus.room_for(model) or self.gpus.room_for(model, self._going)
        assert place
        self._explain(model, place, offers)
        self.gpus.reserve(place, model)
        self._reserved[model.name] = place
        if all(offer.due <= self._now for offer in offers):
            for replica in {r.id: r for offer in offers for r in offer.replicas}.values():
                self._evicted[name := replica.deployment] += 1
                self.plan.limits[name] = len(_placed(self._survey[name])) - self._evicted[name]

    def keep_out(self, model: Deployment) -> None:
        """Ray would give a freed GPU to whichever replica has been pending longest."""
        placed = len(_placed(model))
        if not placed:
            self.plan.asleep.add(model.name)
        if self._rivals(model) and not self.gpus.room_for(model, self._going):
            self.plan.limits.setdefault(model.name, placed)

    def _offers(self, waiter: Deployment, since: float) -> Iterator[Offer]:
        """Idle models, longest idle first; then spare replicas; then the busy models' last ones."""
        for name, model in self._survey.deployments.items():
            replicas = [replica for replica in _placed(model) if replica.id not in self._going]
            if model is waiter or not replicas:
                continue
            use = self._uses.get(name, Use())
            # A model's turn begins when it has loaded.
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

    def _rivals(self, model: Deployment) -> list[str]:
        return [name for name, at in self._reserved.items() if self.gpus.suits(at.node, model)]

    def _explain(self, model: Deployment, place: Place, offers: list[Offer]) -> None:
        if self.gpus.room_for(model):
            return
        going = self.gpus.holders(place) & self._going
        holders = _names({r.deployment for r in self._survey.replicas if r.id in going})
        wait_s = max((offer.due for offer in offers), default=0) - self._now
        if wait_s == math.inf:
            note = f"Its GPU is held by {holders}, which is still loading."
        elif wait_s > 0:
            note = f"Its GPU is in use by {holders}, whose turn ends within {wait_s:.0f} s."
        else:
            note = f"Its GPU is held by {holders}, which is finishing its requests to make way."
        self.plan.notes[model.name] = note


def _placed(model: Deployment) -> list[Replica]:
    return [replica for replica in model.replicas if replica.report.gpus and not replica.is_leaving]


def _ids(offers: list[Offer]) -> set[str]:
    return {replica.id for offer in offers for replica in offer.replicas}


def _names(models: Collection[str]) -> str:
    return " and ".join(map(repr, sorted(models)))
