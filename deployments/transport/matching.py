"""Keeps a router to the replicas that would read its token ids as the ingress means them."""

from collections.abc import Callable

from ray.serve.request_router import RunningReplica

from beamsplit.runtime.loops import Loop
from deployments.cluster.view import ClusterView
from deployments.transport.liveness import get_watch

# Serve makes the routers, so they and the rest of the ingress meet here.
cluster: ClusterView | None = None
_latest: dict[str, list[RunningReplica]] = {}


def count_callable_replicas(model: str) -> int:
    """Counts the live ones among the last replicas that matched."""
    return len(_drop_dead(_latest.get(model, [])))


class Matcher:
    """Stands between Serve's list of a deployment's replicas and the router's."""

    def __init__(self, use: Callable[[list[RunningReplica]], None]) -> None:
        self._use = use
        self._last: list[RunningReplica] = []
        self._kept: list[RunningReplica] = []
        self._keeping = Loop(self._keep_last_replicas)

    def update(self, replicas: list[RunningReplica]) -> None:
        matching = [replica for replica in replicas if _matches(replica)]
        if matching:
            _latest[_get_model(matching[0])] = matching
            self._keeping.stop()
        if matching or not self._keeping.is_running:
            self._use(matching)
        # A replica that Serve still lists has said that it is leaving, so it is not kept.
        listed = {replica.replica_id for replica in replicas}
        dropped = [replica for replica in self._last if replica.replica_id not in listed]
        if not matching and dropped and _get_interface(dropped[0]):
            self._kept = dropped
            self._keeping.start()
        self._last = matching

    async def _keep_last_replicas(self) -> None:
        """Goes on using the last replicas of a changed or removed model, until they have ended."""
        while cluster and self._kept:
            model = _get_model(self._kept[0])
            # There is no snapshot while Serve builds another config.
            snapshot = await cluster.wait_for_snapshot()
            is_scaled_away = snapshot and not snapshot[model].has_dropped(cluster.interfaces[model])
            self._kept = [] if is_scaled_away else _drop_dead(self._kept)
            self._use(self._kept)


def _get_interface(replica: RunningReplica) -> str | None:
    """Returns the interface that this ingress needs of the replica. The media tier has none."""
    return cluster.interfaces.get(_get_model(replica)) if cluster else None


def _matches(replica: RunningReplica) -> bool:
    if (wanted := _get_interface(replica)) is None:
        return True
    is_leaving = replica.routing_stats.get("is_leaving")
    return replica.replica_metadata.get("interface", wanted) == wanted and not is_leaving


def _drop_dead(replicas: list[RunningReplica]) -> list[RunningReplica]:
    return [replica for replica in replicas if get_watch(replica.replica_id.unique_id)]


def _get_model(replica: RunningReplica) -> str:
    return replica.replica_id.deployment_id.name
