"""An ingress's view of the other deployments: their states, and the calls that wait for them."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from ray import serve

from beamsplit.pipeline.backend import ModelState
from beamsplit.settings import Settings
from deployments.monitoring.reports import LastFailure, Records
from deployments.monitoring.states import REPLACING, state_of
from deployments.monitoring.survey import NotBuilt, Survey, Surveyor
from deployments.sharing.demand import Calls, Demand, Turns
from deployments.transport.liveness import Destination, current_destination
from deployments.transport.matching import callable_replicas
from deployments.updates import handover
from deployments.updates.versions import interface_of

logger = logging.getLogger(__name__)

FRESH_S = 1
WATCH_S = 20
ANSWER_S = 5
DEMAND_S = 0.25
# The policy repeats its notes while they hold, so older ones are from a policy that has gone.
NOTES_LAST_S = 15
NOT_BUILT = "Serve is building a new config, or has failed to. This is the last state that it gave."


class Wait(NamedTuple):
    deployment: str
    destination: Destination
    wait_s: float
    began: float


class ClusterStatus:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._app = serve.get_replica_context().app_name
        self.interfaces = {model.name: interface_of(model) for model in settings.models}
        self.calls = Calls()
        self.stranded: set[str] = set()
        """The models that have changed or gone, and left this ingress no replica to call."""
        self._surveyor, self._survey = Surveyor(self._app), Survey({})
        self._failures = {model.name: LastFailure(self._app, model) for model in settings.models}
        self._on_their_way: set[str] = set()
        self._states: dict[str, ModelState] = {}
        self._read_at = 0.0
        self._reading: asyncio.Task[dict[str, ModelState]] | None = None
        self._waits: dict[asyncio.Timeout, Wait] = {}

    async def states(self) -> dict[str, ModelState]:
        """However many ask, the controller is asked once a second at most."""
        stale = time.monotonic() > self._read_at + FRESH_S
        if self._reading is None or (stale and self._reading.done()):
            self._read_at = time.monotonic()
            self._reading = asyncio.create_task(asyncio.to_thread(self._read))
        known = {}
        await asyncio.wait([self._reading], timeout=ANSWER_S)
        if self._reading.done() and not self._reading.exception():
            known = self._reading.result()
        unknown = ModelState("starting", 0, "Serve's controller gave no state.")
        return defaultdict(lambda: unknown, known)

    @asynccontextmanager
    async def waiting_for(self, name: str, wait_s: float) -> AsyncIterator[Destination]:
        """Raises TimeoutError after `wait_s`, or sooner if Serve gives the deployment up.

        Make the Serve call inside it. It then raises ConnectionError if that replica is silent."""
        destination, deadline = Destination(), asyncio.timeout(wait_s)
        token = current_destination.set(destination)
        self._waits[deadline] = Wait(name, destination, wait_s, asyncio.get_running_loop().time())
        try:
            async with deadline:
                yield destination
        except TimeoutError:
            if destination.is_silent:
                raise ConnectionError from None
            raise
        finally:
            del self._waits[deadline]
            current_destination.reset(token)

    async def take_over(self) -> None:
        """Returns when this ingress can serve every model as well as the one that it replaces."""
        told: list[str] = []
        while True:
            await self.states()
            if not (models := handover.models_not_taken_over(self._survey, self.interfaces)):
                return
            if models != told:
                logger.info("The old ingress serves on until %s has loaded.", ", ".join(models))
            told = models
            await asyncio.sleep(FRESH_S)

    async def watch(self) -> None:
        await asyncio.gather(
            self._end_silent_waits(),
            self._review_waits(),
            self._log_shortages(),
            self._clear_the_way(),
            self._publish_demand(),
        )

    async def _end_silent_waits(self) -> None:
        while True:
            await asyncio.sleep(FRESH_S)
            for deadline, wait in self._waits.items():
                if wait.destination.is_silent and not deadline.expired():
                    deadline.reschedule(0)

    async def _review_waits(self) -> None:
        """Serve refuses later calls to a failed deployment, but leaves queued ones to wait.

        The clock stops for a model that is being replaced, or is in line for a shared GPU."""
        while True:
            earlier = set(self._waits)
            await asyncio.sleep(FRESH_S)
            if earlier.isdisjoint(self._waits):
                continue
            states, now = await self.states(), asyncio.get_running_loop().time()
            for deadline, (name, destination, wait_s, began) in self._waits.items():
                if deadline.expired() or not deadline.when():
                    continue
                is_stranded = name in self.stranded and not destination.replica
                if states[name].state == "failed" or is_stranded:
                    deadline.reschedule(0)
                elif name in self._on_their_way:
                    deadline.reschedule(min(now, began + self._settings.longest_stream_s) + wait_s)

    async def _log_shortages(self) -> None:
        """Serve only says that a replica is slow to schedule; say why, and what to do."""
        while True:
            for name, state in (await self.states()).items():
                if state.phase == "waiting_for_resources":
                    is_expected = name in self._on_their_way or state.detail == REPLACING
                    level = logging.INFO if is_expected else logging.ERROR
                    logger.log(level, "%r is waiting. %s", name, state.detail)
            await asyncio.sleep(WATCH_S)

    async def _clear_the_way(self) -> None:
        """Without this, an update that has no spare GPU would wait for ever."""
        while True:
            await asyncio.sleep(FRESH_S)
            if not any(map(handover.is_surging, self._survey.deployments.values())):
                continue
            await self.states()
            wait_s, reports = self._settings.spare_gpu_wait_s, self._surveyor.reports
            for replica in handover.replicas_in_the_way(self._survey, time.time(), wait_s):
                report = replica.report.model_copy(update={"is_dismissed": True})
                with suppress(Exception):  # The head node may be restarting.
                    await asyncio.to_thread(reports.write, replica.id, report)

    async def _publish_demand(self) -> None:
        records, published = Records(self._app, Demand), Demand()
        while any(model.gpus for model in self._settings.models):
            await asyncio.sleep(DEMAND_S)
            awaited = {w.deployment for w in self._waits.values() if not w.destination.replica}
            if (demand := self.calls.demand(awaited)) != published:
                replica = serve.get_replica_context().replica_id.unique_id
                with suppress(Exception):  # The head node may be restarting.
                    await asyncio.to_thread(records.write, replica, demand)
                    published = demand

    def _read(self) -> dict[str, ModelState]:
        try:
            survey = self._surveyor.read()
        except NotBuilt:
            return {name: replace(state, detail=NOT_BUILT) for name, state in self._states.items()}
        turns = Records(self._app, Turns).get("policy") or Turns()
        notes = turns.notes if time.time() < turns.written_at + NOTES_LAST_S else {}
        states = {name: state_of(survey, name) for name in ("ingress", "media")}
        stranded, on_their_way = set(), set()
        for name, interface in self.interfaces.items():
            state = state_of(survey, name, interface, notes.get(name, ""))
            failure = self._failures[name].read() or state.last_failure
            states[name] = replace(state, last_failure=failure)
            if handover.usable_replicas(survey[name], interface):
                continue
            if survey[name].has_left(interface):
                if count := callable_replicas(name):
                    states[name] = ModelState("ready", count, "It is being removed.")
                else:
                    stranded.add(name)
            elif name in notes or (handover.is_being_replaced(survey[name]) and not failure):
                on_their_way.add(name)
        self._survey, self._states = survey, states
        self.stranded, self._on_their_way = stranded, on_their_way
        return states
