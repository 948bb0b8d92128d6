"""Sends equal keys to the same replica, for its caches, unless that replica is overloaded."""

from typing import Any

from ray.serve.request_router import PendingRequest, RunningReplica

from beamsplit.runtime.rendezvous import measure_distance
from deployments.internals.routers import PerRequestRouter
from deployments.transport.liveness import is_silent, record_destination, start_watching
from deployments.transport.matching import Matcher

# How far ahead of the idlest replica, as a share of its capacity, a favourite may get.
LEAD = 0.25


class AffinityRouter(PerRequestRouter):
    """Serve's own ConsistentHashRouter ignores load until a replica is full, and strands calls
    when one request makes several at once, as it does for its images."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)  # type: ignore[no-untyped-call]
        self._matcher = Matcher(self.use_replicas)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        self._matcher.update(replicas)

    def use_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        for replica in replicas:
            start_watching(replica, self.on_replica_actor_died)

    def on_replica_chosen(self, replica: RunningReplica | None) -> None:
        record_destination(replica)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        candidate_replicas = drop_silent(candidate_replicas)
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        key = pending_request.metadata.session_id
        if not key or len(candidate_replicas) < 2:
            return [candidate_replicas]
        favourite = pick_favourite(key, candidate_replicas)
        lead = self._get_load(favourite) - min(map(self._get_load, candidate_replicas))
        if lead > LEAD * favourite.max_ongoing_requests:
            return [candidate_replicas]
        return [[favourite], candidate_replicas]

    def _get_load(self, replica: RunningReplica) -> int:
        return self.replica_queue_len_cache.get(replica.replica_id) or 0


def drop_silent(replicas: list[RunningReplica]) -> list[RunningReplica]:
    return [replica for replica in replicas if not is_silent(replica.replica_id.unique_id)]


def pick_favourite(key: str, replicas: list[RunningReplica]) -> RunningReplica:
    return min(replicas, key=lambda replica: measure_distance(replica.replica_id.unique_id, key))
