"""A request stops waiting for a deployment once Serve has given that deployment up."""

import asyncio
from types import SimpleNamespace

import pytest

from beamsplit.pipeline.backend import ModelState
from beamsplit.settings import parse_settings
from deployments import status
from tests.scripted import scripted_model


async def test_only_the_wait_for_a_failed_deployment_ends_early(monkeypatch):
    states = {"broken": ModelState("failed"), "slow": ModelState("starting")}
    monkeypatch.setattr(status, "FRESH_S", 0.01)
    monkeypatch.setattr(status.serve, "get_replica_context", lambda: SimpleNamespace(app_name=""))
    monkeypatch.setattr(status.ClusterStatus, "_read", lambda _: states)
    cluster = status.ClusterStatus(parse_settings({"models": [scripted_model()]}))
    replica = asyncio.Event()

    async def wait_for(name):
        async with cluster.waiting_for(name, 3600):
            return await replica.wait()

    watch = asyncio.create_task(cluster.watch())
    broken, slow = (asyncio.create_task(wait_for(name)) for name in states)
    await asyncio.wait([broken], timeout=30)
    replica.set()
    with pytest.raises(TimeoutError):
        await broken
    assert await slow
    watch.cancel()
