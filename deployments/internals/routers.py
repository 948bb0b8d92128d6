"""Reads and extends the router that Serve keeps behind each handle."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Container
from contextlib import aclosing
from typing import Any

from opentelemetry import trace
from ray.serve._private.default_impl import get_request_metadata
from ray.serve._private.metrics_utils import QUEUED_REQUESTS_KEY, InMemoryMetricsStore
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica

from deployments.internals.constants import BY_REFERENCE
from deployments.internals.links import LinkedReplica, LinkRequest

# Serve's default, cloudpickle, builds a pickler for every message.
PICKLED: dict[str, Any] = {"request_serialization": "pickle", "response_serialization": "pickle"}


async def call_replica(
    handle: DeploymentHandle[Any],
    method: str,
    *arguments: object,
    session_id: str = "",
    is_bulky: bool = False,
    yields: bool = True,
) -> Any:
    """Calls a method that yields one result, and returns that. Cancelling this cancels the call.

    Without `yields`, the method returns its result, which may be too large for gRPC.
    Where Serve's router runs on this event loop, this skips the handle, whose objects and tasks
    cost more than the routing does. Only a handle carries a trace, or uses the object store."""
    router, is_traced = _get_router(handle), trace.get_current_span().is_recording()
    transport = BY_REFERENCE if is_bulky or not yields else PICKLED
    uses_handle = is_bulky or is_traced or router._event_loop is not asyncio.get_running_loop()
    if uses_handle:
        options = {"method_name": method, "stream": yields, "session_id": session_id, **transport}
        call: Any = handle.options(**options).remote(*arguments)
    else:
        if not router._deployment_available:
            raise DeploymentUnavailableError(router.deployment_id)
        metadata = get_request_metadata(handle.init_options, handle.handle_options)
        vars(metadata).update(
            transport, call_method=method, is_streaming=yields, session_id=session_id
        )
        request = LinkRequest(list(arguments), {}, metadata, resolved=True)
        await router._request_router_initialized.wait()
        with router._metrics_manager.wrap_request_assignment(metadata):
            call = await router.route_and_send_request(request, "")
    try:
        if not yields:
            return await (call if uses_handle else call.get_async())
        result = await anext(call)
        # Serve counts the call until its end has been read.
        await anext(call, None)
    except BaseException:
        call.cancel()
        raise
    return result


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

    def create_replica_wrapper(self, replica_info: Any) -> RunningReplica:
        return LinkedReplica(replica_info)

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
        replica = await self._choose_at_once(pending_request)
        if replica is None:
            replica = await super()._choose_replica_for_request(pending_request, is_retry=is_retry)
        self.on_replica_chosen(replica)
        return replica

    async def _choose_at_once(self, request: PendingRequest) -> RunningReplica | None:
        """Chooses with no routing task, if nobody waits and the first choice has a free slot."""
        if self.num_pending_requests or not self._replicas_list:
            return None
        ranks = list(filter(None, await self.choose_replicas(self._replicas_list, request)))
        loads: dict[RunningReplica, Any] = {
            replica: self.replica_queue_len_cache.get(replica.replica_id)
            for rank in ranks[:1]
            for replica in rank
        }
        if None not in loads.values() and (
            free := [each for each, load in loads.items() if load < each.max_ongoing_requests]
        ):
            return min(free, key=loads.__getitem__)
        vars(request)["ranks"] = ranks
        return None

    async def _choose_replicas_with_backoff(
        self, pending_request: PendingRequest | None = None
    ) -> AsyncGenerator[list[RunningReplica]]:
        """Starts with the ranks that were chosen already, since choosing them counted as load."""
        for rank in vars(pending_request).pop("ranks", ()) if pending_request else ():
            yield rank
        async with aclosing(super()._choose_replicas_with_backoff(pending_request)) as ranks:
            async for rank in ranks:
                yield rank

    def _get_pending_request_matching_metadata(
        self, request_metadata: Any = None
    ) -> PendingRequest | None:
        waiting = (p for p in self._pending_requests_to_fulfill if not p.future.done())
        return next((p for p in waiting if p.metadata is request_metadata), None)
