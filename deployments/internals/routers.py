"""Reads and extends the router that Serve keeps behind each handle."""

from collections.abc import Collection, Container
from typing import Any

from ray.serve._private.metrics_utils import QUEUED_REQUESTS_KEY, InMemoryMetricsStore
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica


def read_router_load(handle: DeploymentHandle[Any]) -> tuple[Any, int, Collection[RunningReplica]]:
    """Returns the router's view of a deployment: its config, queued calls and replicas.

    Serve's public API shows a full queue only by refusing a call, after its input was prepared.
    """
    router = _get_router(handle)
    metrics, chooser = router._metrics_manager, router._request_router
    replicas = chooser.curr_replicas.values() if chooser else ()
    return metrics._deployment_config, metrics.num_queued_requests, replicas


def routes_to_any(handle: DeploymentHandle[Any], replicas: Container[str]) -> bool:
    """Whether any of these replicas still takes calls, as one that is draining does not."""
    chooser = _get_router(handle)._request_router
    return bool(chooser) and any(each.unique_id in replicas for each in chooser.curr_replicas)


def _get_router(handle: DeploymentHandle[Any]) -> Any:
    return vars(handle._init_router())["_asyncio_router"]


class _LoadWithHeldCalls(InMemoryMetricsStore):
    held = 0

    def add_metrics_point(self, data_points: dict[Any, float], timestamp: float) -> None:
        if QUEUED_REQUESTS_KEY in data_points:
            data_points = {QUEUED_REQUESTS_KEY: data_points[QUEUED_REQUESTS_KEY] + self.held}
        super().add_metrics_point(data_points, timestamp)


def count_held_calls(handle: DeploymentHandle[Any], change: int) -> None:
    """Tells the autoscaler of calls that the ingress holds back, as if the router had queued them.

    Serve's public custom metrics come only from a deployment's own replicas."""
    metrics = _get_router(handle)._metrics_manager
    if not isinstance(metrics.metrics_store, _LoadWithHeldCalls):
        metrics.metrics_store = _LoadWithHeldCalls()  # type: ignore[no-untyped-call]
    metrics.metrics_store.held += change


def replace_first_argument(request: PendingRequest, value: object) -> None:
    """Changes what a call will send. Serve serialises the arguments only after routing."""
    request.args[0] = value


class PerRequestRouter(FIFOMixin, RequestRouter):
    """Gives a chosen replica to the request that it was chosen for, not to the oldest one."""

    def on_replica_chosen(self, replica: RunningReplica | None) -> None:
        """Called in the caller's context, with None while the call waits for a replica.

        Serve's `on_request_routed` needs the replica's answer, which a frozen one never gives."""

    def _update_running_replicas(self, running_replicas: list[Any]) -> None:
        """Holds each replica to the slots that it has published. See `limit_this_replica`."""
        for info in running_replicas:
            if slots := info.replica_metadata.get("slots"):
                vars(info)["max_ongoing_requests"] = min(slots, info.max_ongoing_requests)
        super()._update_running_replicas(running_replicas)

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        self.on_replica_chosen(None)
        replica = await super()._choose_replica_for_request(pending_request, is_retry=is_retry)
        self.on_replica_chosen(replica)
        return replica

    def _get_pending_request_matching_metadata(
        self, request_metadata: Any = None
    ) -> PendingRequest | None:
        waiting = (p for p in self._pending_requests_to_fulfill if not p.future.done())
        return next((p for p in waiting if p.metadata is request_metadata), None)
