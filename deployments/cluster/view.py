"""An ingress's view of the cluster: the one loop that reads it, and the latest snapshot."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace

from beamsplit.admission.states import ModelState
from beamsplit.settings import Settings
from beamsplit.telemetry.meter import GpuHolder
from deployments.cluster import handover
from deployments.cluster.failed_starts import find_statuses_to_change
from deployments.cluster.snapshot import NotBuilt, Snapshot, SnapshotReader
from deployments.cluster.states import REPLACING, Liveness, describe_states
from deployments.cluster.versions import hash_interface
from deployments.internals.retries import set_failing_status

logger = logging.getLogger(__name__)

READ_S = 1
# A reading costs the controller and this ingress some CPU. So while nothing is changing and nobody
# asks for a state, only one tick in this many reads.
QUIET_TICKS = 3
# A controller that takes longer than this over a reading counts as down.
ANSWER_S = 5
LOG_SHORTAGES_S = 20
NOT_BUILT = "Serve is building a new config, or has failed to. This is the last state that it gave."
NO_STATE = "Serve's controller gave no state."


class ClusterView:
    def __init__(
        self, application: str, replica_id: str, settings: Settings, liveness: Liveness
    ) -> None:
        self.application, self.replica_id = application, replica_id
        self.interfaces = {model.name: hash_interface(model) for model in settings.models}
        self.snapshot = Snapshot({})
        self.states = dict.fromkeys(
            ["media", *self.interfaces], ModelState("starting", 0, NO_STATE)
        )
        """Each deployment's state in that snapshot."""
        self._settings, self._liveness = settings, liveness
        self._reader = SnapshotReader(application, settings.models)
        self._is_wanted = False
        self._read_at = self._logged_at = -math.inf
        # Serve may run the routers, which wait for this too, in another thread.
        self._next_reading: Future[Snapshot | None] = Future()

    def get_state(self, name: str) -> ModelState:
        """Returns the deployment's latest state, and has the loop read again at its next tick."""
        self._is_wanted = True
        if time.monotonic() > self._read_at + QUIET_TICKS * READ_S + ANSWER_S:
            return replace(self.states[name], state="starting", replicas=0, detail=NO_STATE)
        return self.states[name]

    async def wait_for_snapshot(self) -> Snapshot | None:
        """Returns a snapshot that is newer than this call, or None if the controller gives none."""
        reading, self._is_wanted = asyncio.wrap_future(self._next_reading), True
        await asyncio.wait([reading], timeout=READ_S + ANSWER_S)
        return reading.result() if reading.done() else None

    async def follow(self, on_snapshot: Callable[[Snapshot], Awaitable[None]]) -> None:
        """Reads the cluster for ever, and acts on each snapshot."""
        while True:
            if snapshot := await self._read():
                await self._dismiss_old_replicas(snapshot)
                self._log_shortages()
                for model, is_blocking in find_statuses_to_change(snapshot):
                    await asyncio.to_thread(
                        set_failing_status, self.application, model.name, model.version, is_blocking
                    )
                await on_snapshot(snapshot)
            for _ in range(QUIET_TICKS):
                await asyncio.sleep(READ_S)
                if self._is_wanted or not (snapshot and snapshot.is_settled):
                    break

    async def take_over(self) -> None:
        """Returns when this ingress can serve every model as well as the one that it replaces."""
        logged: list[str] = []
        while True:
            snapshot = await self.wait_for_snapshot() or self.snapshot
            if not (models := handover.find_models_not_taken_over(snapshot, self.interfaces)):
                return
            if models != logged:
                logger.info("The old ingress serves on until %s has loaded.", ", ".join(models))
            logged = models

    async def _read(self) -> Snapshot | None:
        reading, self._next_reading = self._next_reading, Future()
        snapshot, self._is_wanted = None, False
        try:
            self.snapshot = snapshot = await asyncio.to_thread(self._reader.read)
            self.states = describe_states(snapshot, self.interfaces, self._liveness)
        except NotBuilt:
            self.states = {n: replace(state, detail=NOT_BUILT) for n, state in self.states.items()}
        finally:
            reading.set_result(snapshot)
        self._read_at = time.monotonic()
        return snapshot

    async def _dismiss_old_replicas(self, snapshot: Snapshot) -> None:
        """Has old replicas free their GPUs, or an update with no spare GPU would wait for ever."""
        wait_s = self._settings.spare_gpu_wait_s
        for replica in handover.find_replicas_to_dismiss(snapshot, time.time(), wait_s):
            report = replica.report.model_copy(update={"is_dismissed": True})
            await asyncio.to_thread(self._reader.reports.write, replica.id, report)

    def _log_shortages(self) -> None:
        """Logs why a replica waits and what to do. Serve says only that it is slow to schedule."""
        if time.monotonic() < self._logged_at + LOG_SHORTAGES_S:
            return
        self._logged_at = time.monotonic()
        for name, state in self.states.items():
            if state.phase == "waiting_for_resources":
                is_expected = state.is_on_its_way or state.detail == REPLACING
                level = logging.INFO if is_expected else logging.ERROR
                logger.log(level, "%r is waiting. %s", name, state.detail)


def list_gpu_holders(snapshot: Snapshot) -> Iterator[GpuHolder]:
    for name, deployment in snapshot.deployments.items():
        for replica in deployment.replicas:
            # A replica of an earlier config may hold other GPUs than the deployment now asks for.
            gpus = sum(replica.report.gpus.values()) if replica.is_outdated else deployment.gpus
            if gpus := gpus * deployment.nodes:
                yield GpuHolder(replica.id, name, gpus, replica.created_at, not replica.is_pending)
