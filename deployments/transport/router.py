"""Sends equal keys to the same replica, for its caches, unless that replica is overloaded."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica

from beamsplit.runtime.rendezvous import measure_distance
from deployments.internals.routers import PerRequestRouter
from deployments.transport.liveness import (
    is_silent,
    record_destination,
    record_failure,
    start_watching,
)
from deployments.transport.matching import Matcher

# How far ahead of the idlest replica, as a share of its capacity, a favourite may get.
LEAD = 0.25


class AffinityRouter(PerRequestRouter):
    """Routes each call by its affinity key.

    Serve's own ConsistentHashRouter ignores load until a replica is full, and strands calls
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

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        record_failure(replica_id)
        super().on_replica_actor_died(replica_id)

    def on_replica_actor_unavailable(self, replica_id: ReplicaID) -> None:
        record_failure(replica_id)
        super().on_replica_actor_unavailable(replica_id)

    def narrow(
        self, replicas: list[RunningReplica], request: PendingRequest | None
    ) -> list[RunningReplica]:
        """Leaves out the silent replicas, and those that a retry must not go to."""
        replicas = [replica for replica in replicas if not is_silent(replica.replica_id.unique_id)]
        retry = getattr(request.args[0], "retry", None) if request and request.args else None
        if not (retry and replicas):
            return replicas
        for avoided in (retry.avoid, retry.avoid[-1:]):
            if others := [each for each in replicas if each.replica_id.unique_id not in avoided]:
                replicas = others
                break
        # Copies of one suspect go to one replica, so that they cannot crash several at once.
        home = [pick_favourite(retry.suspect, replicas)] if retry.suspect else []
        return self.select_available_replicas(home) or replicas

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        candidate_replicas = self.narrow(candidate_replicas, pending_request)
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


def pick_favourite(key: str, replicas: list[RunningReplica]) -> RunningReplica:
    return min(replicas, key=lambda replica: measure_distance(replica.replica_id.unique_id, key))
