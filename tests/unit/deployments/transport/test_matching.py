"""A router uses only the replicas that share its ingress's tokenizer."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.serve._private.common import DeploymentID, ReplicaID

from deployments.transport import matching
from tests.cluster.surveys import model, survey


def replica(name, interface, **stats):
    replica_id = ReplicaID(name, DeploymentID("m", "app"))
    metadata = {"interface": interface}
    return SimpleNamespace(replica_id=replica_id, replica_metadata=metadata, routing_stats=stats)


OURS, THEIRS = replica("1", "ours"), replica("2", "theirs")


@pytest.fixture
def router(monkeypatch):
    router = SimpleNamespace(replicas=[], alive={"1", "2"}, target=model("m", interface="ours"))
    monkeypatch.setattr(matching, "interfaces", {"m": "ours"})
    monkeypatch.setattr(matching, "POLL_S", 0)
    monkeypatch.setattr(matching, "watch_of", router.alive.__contains__)
    monkeypatch.setattr(matching.Surveyor, "read", lambda _: survey(router.target))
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
    assert router.replicas == [] and router.matcher._keeping is None


@pytest.mark.parametrize("target", [model("m", interface="theirs"), model("other")])
async def test_the_last_replica_of_a_changed_or_removed_model_is_used_until_it_ends(router, target):
    router.target = target
    router.matcher.update([THEIRS])
    await until(lambda: router.replicas == [OURS])
    router.matcher.update([THEIRS])
    assert router.replicas == [OURS]
    router.alive.remove("1")
    await until(lambda: router.replicas == [])
    assert matching.callable_replicas("m") == 0


async def test_a_replica_that_is_only_scaled_away_is_left_to_drain(router):
    router.matcher.update([])
    await router.matcher._keeping
    assert router.replicas == []
