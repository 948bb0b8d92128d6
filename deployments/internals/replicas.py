"""Changes how Serve runs this process's replica: its port, its limit and its drain."""

import asyncio
import ipaddress
import math
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray._common.network_utils import build_address  # type: ignore[attr-defined]
from ray.serve._private import replica as replica_module
from ray.serve._private.replica import Replica

IDLE_CHECK_S = 0.01


def keep_replica_port_local() -> None:
    """On a node whose address is loopback, has this replica take its calls there alone.

    Serve opens a gRPC port on every interface just after a replica's constructor returns."""
    replica: Any = replica_module
    if ipaddress.ip_address(node := ray.util.get_node_ip_address()).is_loopback:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, build_address(node, 0))


def delay_draining(wait: Callable[[], Awaitable[None]]) -> None:
    """Has this process's replica go on taking calls, once Serve stops it, until `wait` returns.

    Serve's only public hook, `__del__`, runs after the replica has stopped taking them."""
    drain = Replica._drain_ongoing_requests

    async def wait_and_drain(*arguments: Any, **keywords: Any) -> None:
        await wait()
        await drain(*arguments, **keywords)

    Replica._drain_ongoing_requests = wait_and_drain  # type: ignore[method-assign]


def drain_until_idle_for(idle_s: float) -> None:
    """Has this process's replica end its drain only after `idle_s` with no call.

    Serve ends it the moment it sees no call, even if a router is about to send a queued one."""
    drain = Replica._drain_ongoing_requests

    async def drain_and_wait(replica: Any, *arguments: Any, **keywords: Any) -> None:
        await drain(replica, *arguments, **keywords)
        idle_checks = 0
        while idle_checks * IDLE_CHECK_S < idle_s:
            await asyncio.sleep(IDLE_CHECK_S)
            idle_checks = 0 if replica.get_num_ongoing_requests() else idle_checks + 1

    Replica._drain_ongoing_requests = drain_and_wait  # type: ignore[method-assign, assignment]


def call_when_told_to_stop(notify: Callable[[float], object]) -> None:
    """Calls `notify` with the replica's drain time as soon as Serve tells the replica to stop."""
    stop: Any = Replica._perform_graceful_shutdown

    async def notify_and_stop(replica: Any) -> None:
        notify(replica._deployment_config.graceful_shutdown_timeout_s)
        await stop(replica)

    Replica._perform_graceful_shutdown = notify_and_stop  # type: ignore[method-assign]


def read_node_deadline() -> float:
    """Returns when this node will be taken away, or infinity. This blocks."""
    from ray._private.state import state

    deadline_ms = state.get_draining_nodes().get(ray.get_runtime_context().get_node_id())
    return deadline_ms / 1000 if deadline_ms else math.inf


def limit_this_replica(slots: int) -> None:
    """Has this process's replica refuse calls beyond `slots`, as beyond `max_ongoing_requests`.

    Serve's setting is one for all replicas, and is fixed before any engine has started."""
    limit = property(lambda self: min(slots, self._deployment_config.max_ongoing_requests))
    Replica.max_ongoing_requests = limit  # type: ignore[method-assign, assignment]


def discount_calls(count: Callable[[], int]) -> None:
    """Leaves `count()` of this replica's open calls out of its limit, and out of the load that it
    tells the routers. It still waits for them when it drains. Call `limit_this_replica` first."""
    replica: Any = Replica
    limit, count_all = replica.max_ongoing_requests.fget, replica.get_num_ongoing_requests

    async def count_all_again() -> None:
        replica.get_num_ongoing_requests = count_all

    replica.max_ongoing_requests = property(lambda self: limit(self) + count())
    replica.get_num_ongoing_requests = lambda self: max(count_all(self) - count(), 0)
    delay_draining(count_all_again)


async def drain_this_replica() -> None:
    """Drains it as Serve's controller would. There is no public way to stop a chosen replica."""
    await ray.get_runtime_context().current_actor.perform_graceful_shutdown.remote()
