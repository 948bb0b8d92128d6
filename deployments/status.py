"""Reads each deployment's state from Serve, and says why one is stuck."""

import asyncio
import logging
import re
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import ray
from ray import serve
from ray.serve.schema import DeploymentDetails, DeploymentStatusOverview

from beamsplit.pipeline.backend import ModelState, Phase
from beamsplit.settings import Settings
from deployments.monitoring.placement import gpu_shortage, unmet_need
from deployments.monitoring.reports import Reports
from deployments.ray_internals import deployment_details
from deployments.transport.liveness import Destination, current_destination, is_silent

FRESH_S = 1
WATCH_S = 20
ANSWER_S = 5
SILENT = "A replica has stopped answering. Serve replaces it unless it recovers."


def cause(message: str) -> str:
    """The exception at the end of the traceback that Serve reports."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", message)
    found = re.findall(r"^(?:\w+\.)*(\w*(?:Error|Exception|Outage)): (.+)$", plain, re.MULTILINE)
    if not found:
        return plain.strip()[-500:]
    kind, text = found[-1]
    return str(text) if kind == "ConfigError" else f"{kind}: {text}"


def model_state(overview: DeploymentStatusOverview, shortage: str = "") -> ModelState:
    counts = overview.replica_states
    running = _count(overview, "RUNNING", "PENDING_MIGRATION")
    failing = overview.status in ("DEPLOY_FAILED", "UNHEALTHY")
    detail = cause(overview.message) if failing else shortage if "STARTING" in counts else ""
    if running:
        return ModelState("ready", running, detail)
    if overview.status == "DEPLOY_FAILED":
        return ModelState("failed", 0, detail)
    asleep = overview.status in ("HEALTHY", "DOWNSCALING") and "STARTING" not in counts
    return ModelState("asleep" if asleep else "starting", 0, detail)


def _count(overview: DeploymentStatusOverview, *states: str) -> int:
    return sum(count for state, count in overview.replica_states.items() if state in states)


class ClusterStatus:
    def __init__(self, settings: Settings) -> None:
        self._gpus = {model.name: model.gpus for model in settings.models}
        self._app = serve.get_replica_context().app_name
        self._reports = {model.name: Reports(self._app, model) for model in settings.models}
        self._read_at = 0.0
        self._reading: asyncio.Task[dict[str, ModelState]] | None = None
        self._waits: dict[asyncio.Timeout, tuple[str, Destination]] = {}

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
        self._waits[deadline] = name, destination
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

    async def watch(self) -> None:
        await asyncio.gather(
            self._end_silent_waits(), self._end_hopeless_waits(), self._log_shortages()
        )

    async def _end_silent_waits(self) -> None:
        while True:
            await asyncio.sleep(FRESH_S)
            for deadline, (_, destination) in self._waits.items():
                if destination.is_silent and not deadline.expired():
                    deadline.reschedule(0)

    async def _end_hopeless_waits(self) -> None:
        """Serve refuses later calls to a failed deployment, but leaves queued ones to wait."""
        while True:
            earlier = set(self._waits)
            await asyncio.sleep(FRESH_S)
            if earlier.isdisjoint(self._waits):
                continue
            states = await self.states()
            for deadline, (name, _) in self._waits.items():
                if states[name].state == "failed" and not deadline.expired():
                    deadline.reschedule(0)

    async def _log_shortages(self) -> None:
        """Serve only says that a replica is slow to schedule; say why, and what to do."""
        while True:
            for name, state in (await self.states()).items():
                if state.phase == "waiting_for_resources":
                    logging.getLogger(__name__).error("%r is waiting. %s", name, state.detail)
            await asyncio.sleep(WATCH_S)

    def _read(self) -> dict[str, ModelState]:
        deployments = deployment_details(self._app)
        gpus = sum(
            self._gpus.get(name, 0)
            for name, deployment in deployments.items()
            for replica in deployment.replicas
            if replica.state in ("RUNNING", "STARTING")
        )
        return {name: self._state(deployment, gpus) for name, deployment in deployments.items()}

    def _state(self, deployment: DeploymentDetails, gpus_needed: float) -> ModelState:
        starting = [replica for replica in deployment.replicas if replica.state == "STARTING"]
        is_waiting = any(replica.node_id is None for replica in starting)
        shortage = self._shortage(deployment, gpus_needed) if is_waiting else ""
        running = [replica for replica in deployment.replicas if replica.state == "RUNNING"]
        silent = [replica for replica in running if is_silent(replica.replica_id)]
        counts = Counter(replica.state for replica in deployment.replicas if replica not in silent)
        overview = DeploymentStatusOverview(
            deployment.status, deployment.status_trigger, counts, deployment.message
        )
        state = model_state(overview, shortage)
        if silent:
            state = replace(state, state="ready" if state.replicas else "starting", detail=SILENT)
        if (reports := self._reports.get(deployment.name)) is None:
            return state

        reported = reports.read({replica.replica_id for replica in deployment.replicas})
        phases: list[Phase] = [
            (reported[r.replica_id].phase if r.replica_id in reported else None) or "loading"
            for r in starting
        ]
        # A replica that is killed reports nothing, so only Serve knows of that failure.
        crash = cause(deployment.message) if "failed to start" in deployment.message else None
        return replace(
            state,
            phase="waiting_for_resources" if shortage else next(iter(phases), None),
            last_failure=reports.read_failure() or crash,
            # Replicas on different GPUs may fit different lengths, and any of them may be asked.
            max_model_len=min(
                filter(None, (r.max_model_len for r in reported.values())), default=None
            ),
        )

    def _shortage(self, deployment: DeploymentDetails, gpus_needed: float) -> str:
        """Empty for a replica that has a place, and whose process is still on its way."""
        nodes = [node for node in ray.nodes() if node["Alive"]]
        actor = deployment.deployment_config.model_dump()["ray_actor_options"]
        causes = [unmet_need(actor, nodes)]
        if self._gpus.get(deployment.name):
            causes.insert(0, gpu_shortage(gpus_needed, ray.cluster_resources().get("GPU", 0)))
        if not any(causes) and "to be scheduled" in deployment.message:
            return f"Every node that could take it is full. {deployment.message}"
        return " ".join(filter(None, causes))
