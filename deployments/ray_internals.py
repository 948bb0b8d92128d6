"""Every use of a private name of Ray's, each with its reason.

tests/unit/deployments/test_ray_internals.py fails when an upgrade of Ray removes one.
"""

import secrets
from collections.abc import Awaitable, Callable, Container
from typing import Any

import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray.experimental import internal_kv
from ray.serve import Deployment
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.constants import (
    RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S,
    RAY_SERVE_ENABLE_HA_PROXY,
    RAY_SERVE_USE_GRPC_BY_DEFAULT,
)
from ray.serve._private.metrics_utils import QUEUED_REQUESTS_KEY, InMemoryMetricsStore
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica
from ray.serve.schema import ServeDeploySchema

# Serve derives its mode from several variables, and has no public way to ask for the result.
USES_GRPC: bool = RAY_SERVE_USE_GRPC_BY_DEFAULT
USES_HAPROXY: bool = RAY_SERVE_ENABLE_HA_PROXY

# An ingress replica that is stopping takes new requests for this long.
INGRESS_LINGERS_S: float = RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S

# gRPC calls are limited to 4 MiB. This handle option sends a call through the object store.
BY_REFERENCE: dict[str, Any] = {"_by_reference": True}

# Only the head node has this resource. Serve places its own controller with it.
ON_HEAD_NODE: dict[str, float] = {HEAD_NODE_RESOURCE_NAME: 0.001}

STORE_NAMESPACE = "beamsplit"


def deploy_config(config: ServeDeploySchema) -> None:
    """Outside the `serve` command, only the dashboard deploys a config file, and it is off."""
    _client().deploy_apps(config)


class _OwnVersion(DeploymentConfig):
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "version":
            super().__setattr__(name, value)


def with_version(deployment: Deployment, version: str) -> Deployment:
    """Serve gives every deployment one version, a hash of all the `args`, and has no other way."""
    fields = vars(deployment._deployment_config) | {"version": version}
    # After a build, Serve forgets how to scale each deployment until it sees its config change.
    # This changes the config, in a field that restarts nothing.
    names = {*fields.pop("user_configured_option_names"), f"build {secrets.token_hex(8)}"}
    deployment._deployment_config = _OwnVersion(**fields, user_configured_option_names=names)
    return deployment


def before_draining(wait: Callable[[], Awaitable[None]]) -> None:
    """Has this process's replica go on taking calls, once Serve stops it, until `wait` returns.

    Serve's only public hook, `__del__`, runs after the replica has stopped taking them."""
    from ray.serve._private.replica import Replica

    drain = Replica._drain_ongoing_requests

    async def wait_and_drain(*arguments: Any, **keywords: Any) -> None:
        await wait()
        await drain(*arguments, **keywords)

    Replica._drain_ongoing_requests = wait_and_drain  # type: ignore[method-assign]


async def drain_this_replica() -> None:
    """As Serve's controller does. It has no public way to stop a chosen replica."""
    await ray.get_runtime_context().current_actor.perform_graceful_shutdown.remote()


def deployment_details(application: str) -> dict[str, dict[str, Any]]:
    """`serve.status()` counts replicas, but omits their ids, nodes and resources.

    Each is a `DeploymentDetails`, left as a dict. Validating one changes cloudpickle's global
    registry, which from a thread in the controller can fail a `serve deploy`."""
    deployments = _client().get_serve_details()["applications"][application]["deployments"]
    return dict(deployments)


def remote_details(dashboard: str) -> dict[str, Any]:
    """The client behind `serve status`, which finds Ray's token as that command does."""
    from ray.dashboard.modules.serve.sdk import ServeSubmissionClient

    return ServeSubmissionClient(dashboard).get_serve_details()


def router_load(handle: DeploymentHandle[Any]) -> tuple[Any, int, int]:
    """A deployment's config, its calls that wait here, and its replicas, as the router sees them.

    In public, Serve tells that a queue is full only by refusing a call, whose input is then made.
    """
    router = vars(handle._init_router())["_asyncio_router"]
    metrics, chooser = router._metrics_manager, router._request_router
    replicas = len(chooser.curr_replicas) if chooser else 0
    return metrics._deployment_config, metrics.num_queued_requests, replicas


def routes_to_any(handle: DeploymentHandle[Any], replicas: Container[str]) -> bool:
    """Whether any of these replicas still takes calls, as one that is draining does not."""
    chooser = vars(handle._init_router())["_asyncio_router"]._request_router
    return bool(chooser) and any(each.unique_id in replicas for each in chooser.curr_replicas)


class _LoadWithHeldCalls(InMemoryMetricsStore):
    held = 0

    def add_metrics_point(self, data_points: dict[Any, float], timestamp: float) -> None:
        if QUEUED_REQUESTS_KEY in data_points:
            data_points = {QUEUED_REQUESTS_KEY: data_points[QUEUED_REQUESTS_KEY] + self.held}
        super().add_metrics_point(data_points, timestamp)


def count_held_calls(handle: DeploymentHandle[Any], change: int) -> None:
    """Tells the autoscaler of calls that the ingress holds back, as if the router had queued them.

    Serve's public custom metrics come only from a deployment's own replicas."""
    metrics = vars(handle._init_router())["_asyncio_router"]._metrics_manager
    if not isinstance(metrics.metrics_store, _LoadWithHeldCalls):
        metrics.metrics_store = _LoadWithHeldCalls()  # type: ignore[no-untyped-call]
    metrics.metrics_store.held += change


def _client() -> Any:
    return _get_global_client()


# A replica takes no calls until it has started, so it reports through the cluster's key-value
# store. The public alternative, an actor, would cost a process.
def store_put(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=STORE_NAMESPACE)


def store_get(key: str) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=STORE_NAMESPACE)
    return value


def store_delete(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=STORE_NAMESPACE)


class PerRequestRouter(FIFOMixin, RequestRouter):
    """Gives a chosen replica to the request that it was chosen for, not to the oldest one."""

    def on_replica_chosen(self, replica: RunningReplica | None) -> None:
        """Called in the caller's context, with None while the call waits for a replica.

        Serve's `on_request_routed` needs the replica's answer, which a frozen one never gives."""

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
