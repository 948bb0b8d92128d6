"""One ingress's open calls: how long each waits for a replica, and the demand that they make."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from beamsplit.admission.states import ModelState
from beamsplit.admission.waiting import wait_for_model
from beamsplit.runtime.loops import Loop
from beamsplit.settings import Settings
from deployments.cluster.records import Demand, Records, Use
from deployments.cluster.view import ClusterView
from deployments.transport.liveness import Destination, current_destination

PUBLISH_S = 0.25


class OpenCalls:
    def __init__(self, settings: Settings, cluster: ClusterView) -> None:
        self._settings, self._cluster = settings, cluster
        self._counts = Counter[str]()
        self._last_used: dict[str, float] = {}
        self._waits: dict[Destination, str] = {}
        self._has_gpus = any(model.gpus for model in settings.models)
        self._records, self._published = Records(cluster.application, Demand), Demand()
        self._publishing = Loop(self._publish_demand)

    @contextmanager
    def count(self, model: str) -> Iterator[None]:
        """Counts the model as busy for the sharing policy."""
        self._counts[model] += 1
        if self._has_gpus:
            self._publishing.start()
        try:
            yield
        finally:
            self._counts[model] -= 1
            self._last_used[model] = time.time()

    @asynccontextmanager
    async def wait_for(self, deployment: str) -> AsyncIterator[Destination]:
        """Limits the Serve call that is made inside it.

        Raises TimeoutError as `wait_for_model` does, and ConnectionError if the replica that was
        chosen falls silent."""
        destination = Destination()

        async def read_state() -> ModelState:
            if destination.is_silent:
                return ModelState("failed")
            return self._cluster.get_state(deployment)

        token = current_destination.set(destination)
        self._waits[destination] = deployment
        try:
            async with wait_for_model(
                self._settings, read_state, lambda: bool(destination.replica)
            ):
                yield destination
        except TimeoutError:
            if destination.is_silent:
                raise ConnectionError from None
            raise
        finally:
            del self._waits[destination]
            current_destination.reset(token)

    def measure_demand(self) -> Demand:
        awaited = {name for destination, name in self._waits.items() if not destination.replica}
        uses = {
            model: Use(
                is_awaited=model in awaited,
                is_busy=count > 0,
                last_used=0 if count else self._last_used[model],
            )
            for model, count in self._counts.items()
        }
        return Demand(models=uses)

    async def _publish_demand(self) -> None:
        """Publishes each change, and returns once the policy has been told that all is idle."""
        while True:
            await asyncio.sleep(PUBLISH_S)
            if (demand := self.measure_demand()) != self._published:
                await asyncio.to_thread(self._records.write, self._cluster.replica_id, demand)
                self._published = demand
            elif not self._counts.total():
                return
