"""Requests in the fair queue reach the autoscaler through the router's own reports."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

from ray.serve._private.common import DeploymentHandleSource, DeploymentID
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.router import RouterMetricsManager
from ray.serve.config import AutoscalingConfig

from deployments.transport.queues import read_queue


async def test_held_requests_are_reported_but_do_not_fill_serves_queue():
    source, loop = DeploymentHandleSource.REPLICA, asyncio.get_running_loop()
    unused = [Mock() for _ in range(4)]
    metrics = RouterMetricsManager(DeploymentID("m"), "handle", "actor", source, *unused, loop)
    metrics._deployment_config = DeploymentConfig(
        max_ongoing_requests=8, max_queued_requests=2, autoscaling_config=AutoscalingConfig()
    )
    router = SimpleNamespace(_metrics_manager=metrics, _request_router=None)
    handles = {"m": Mock(_init_router=lambda: SimpleNamespace(_asyncio_router=router))}
    for change in (1, 1, 1, 1, -1):
        read_queue(handles, "m").count_held(change)
    metrics.inc_num_queued_requests()
    metrics._add_autoscaling_metrics_point()
    assert [point.value for point in metrics._get_metrics_report().queued_requests] == [4]
    assert read_queue(handles, "m")[:3] == (1, 2, 8)
    await metrics.shutdown()
