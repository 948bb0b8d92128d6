"""Keeps a router to the replicas that would read its token ids as the ingress means them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from ray.serve.request_router import RunningReplica

from deployments.monitoring.survey import Surveyor
from deployments.transport.liveness import watch_of

POLL_S = 2

# Serve makes the routers, so they and the rest of the ingress meet here.
interfaces: dict[str, str] = {}
"""This ingress's, by model."""
_latest: dict[str, list[RunningReplica]] = {}


def callable_replicas(model: str) -> int:
    """How many of the last replicas that matched are alive."""
    return len(_alive(_latest.get(model, [])))


class Matcher:
    """Stands between Serve's list of a deployment's replicas and the router's."""

    def __init__(self, use: Callable[[list[RunningReplica]], None]) -> None:
        self._use = use
        self._last: list[RunningReplica] = []
        self._keeping: asyncio.Task[None] | None = None

    def update(self, replicas: list[RunningReplica]) -> None:
        matching = [replica for replica in replicas if _matches(replica)]
        if matching:
            _latest[_model(matching[0])] = matching
            if self._keeping:
                self._keeping.cancel()
        if matching or not self._keeping or self._keeping.done():
            self._use(matching)
        # One that is still listed has said that it is leaving.
        listed = {replica.replica_id for replica in replicas}
        dropped = [replica for replica in self._last if replica.replica_id not in listed]
        if not matching and dropped and _model(dropped[0]) in interfaces:
            self._keeping = asyncio.create_task(self._keep(dropped))
        self._last = matching

    async def _keep(self, replicas: list[RunningReplica]) -> None:
        """The last replicas of a changed or removed model serve on, until this ingress has gone."""
        model = _model(replicas[0])
        surveyor = Surveyor(replicas[0].replica_id.deployment_id.app_name)
        while True:
            # There is no survey while Serve builds another config.
            with suppress(Exception):
                if not (await asyncio.to_thread(surveyor.read))[model].has_left(interfaces[model]):
                    replicas = []
            self._use(replicas := _alive(replicas))
            if not replicas:
                return
            await asyncio.sleep(POLL_S)


def _matches(replica: RunningReplica) -> bool:
    if (wanted := interfaces.get(_model(replica))) is None:
        return True
    is_leaving = replica.routing_stats.get("is_leaving")
    return replica.replica_metadata.get("interface", wanted) == wanted and not is_leaving


def _alive(replicas: list[RunningReplica]) -> list[RunningReplica]:
    return [replica for replica in replicas if watch_of(replica.replica_id.unique_id)]


def _model(replica: RunningReplica) -> str:
    return replica.replica_id.deployment_id.name
