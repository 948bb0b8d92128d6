"""Reads each deployment's state from Serve, and says why one is stuck."""

import asyncio
import logging
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import ray
from ray import serve
from ray.serve.schema import DeploymentStatusOverview

from beamsplit.api.backend import ModelState
from beamsplit.settings import Settings

FRESH_S = 1
WATCH_S = 20
ANSWER_S = 5


def gpu_shortage(needed: float, present: float) -> str:
    if needed <= present + 1e-6:
        return ""
    return (
        f"Not enough GPUs: the graph needs {needed:g}, has {present:g}. Unless an autoscaler is "
        "adding GPU nodes, add some, or remove a model, lower its min_replicas, or share a GPU "
        "with a fractional resources.gpus (see examples/one_gpu.yaml)."
    )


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
        self._read_at = 0.0
        self._reading: asyncio.Task[dict[str, ModelState]] | None = None
        self._waits: dict[asyncio.Timeout, str] = {}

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
    async def waiting_for(self, name: str, wait_s: float) -> AsyncIterator[None]:
        """Raises TimeoutError after `wait_s`, or sooner if Serve gives the deployment up."""
        async with asyncio.timeout(wait_s) as deadline:
            self._waits[deadline] = name
            try:
                yield
            finally:
                del self._waits[deadline]

    async def watch(self) -> None:
        await asyncio.gather(self._end_hopeless_waits(), self._log_shortages())

    async def _end_hopeless_waits(self) -> None:
        """Serve refuses later calls to a failed deployment, but leaves queued ones to wait."""
        while True:
            earlier = set(self._waits)
            await asyncio.sleep(FRESH_S)
            if earlier.isdisjoint(self._waits):
                continue
            states = await self.states()
            for deadline, name in self._waits.items():
                if states[name].state == "failed" and not deadline.expired():
                    deadline.reschedule(0)

    async def _log_shortages(self) -> None:
        """Serve only says that a replica is slow to schedule; say why, and what to do."""
        while any(self._gpus.values()):
            details = {state.detail for state in (await self.states()).values()}
            for detail in details:
                if detail.startswith("Not enough GPUs"):
                    logging.getLogger(__name__).error(detail)
            await asyncio.sleep(WATCH_S)

    def _read(self) -> dict[str, ModelState]:
        overviews = serve.status().applications[self._app].deployments
        needed = sum(
            gpus * _count(overviews[name], "RUNNING", "STARTING")
            for name, gpus in self._gpus.items()
            if name in overviews
        )
        shortage = gpu_shortage(needed, ray.cluster_resources().get("GPU", 0))
        return {
            name: model_state(overview, shortage if self._gpus.get(name) else "")
            for name, overview in overviews.items()
        }
