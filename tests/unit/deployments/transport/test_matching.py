"""A router uses only the replicas that share its ingress's tokenizer."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.serve._private.common import DeploymentID, ReplicaID

from deployments.transport import matching
from tests.cluster.snapshots import model, snapshot


def replica(name, interface, **stats):
    replica_id = ReplicaID(name, DeploymentID("m", "app"))
    metadata = {"interface": interface}
    return SimpleNamespace(replica_id=replica_id, replica_metadata=metadata, routing_stats=stats)


OURS, THEIRS = replica("1", "ours"), replica("2", "theirs")


@pytest.fixture
def router(monkeypatch):
    router = SimpleNamespace(replicas=[], alive={"1", "2"}, target=model("m", interface="ours"))

    async def wait_for_snapshot():
        await asyncio.sleep(0)
        return snapshot(router.target)

    cluster = SimpleNamespace(interfaces={"m": "ours"}, wait_for_snapshot=wait_for_snapshot)
    monkeypatch.setattr(matching, "cluster", cluster)
    monkeypatch.setattr(matching, "get_watch", router.alive.__contains__)
    router.matcher = matching.Matcher(lambda replicas: setattr(router, "replicas", replicas))
    router.matcher.update([OURS, THEIRS])
    return router


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


async def test_a_replica_with_another_interface_or_one_that_is_leaving_gets_nothing(router):
    assert router.replicas == [OURS]
    router.matcher.update([replica("1", "ours", is_leaving=True), THEIRS])
    assert router.replicas == [] and not router.matcher._keeping.is_running


@pytest.mark.parametrize("target", [model("m", interface="theirs"), model("other")])
async def test_the_last_replica_of_a_changed_or_removed_model_is_used_until_it_ends(router, target):
    router.target = target
    router.matcher.update([THEIRS])
    await until(lambda: router.replicas == [OURS])
    router.matcher.update([THEIRS])
    assert router.replicas == [OURS]
    router.alive.remove("1")
    await until(lambda: router.replicas == [])
    assert matching.count_callable_replicas("m") == 0


async def test_a_replica_that_is_only_scaled_away_is_left_to_drain(router):
    router.matcher.update([])
    await until(lambda: not router.matcher._keeping.is_running)
    assert router.replicas == []
