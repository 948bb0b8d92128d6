"""A cluster is scaled, updated, flooded and soaked, all during one five-minute stream."""

import asyncio
import random
from collections import Counter

import aiohttp
import psutil
import pytest

from tests.cluster.clients import (
    CHAT,
    Stream,
    counts_upwards,
    failures,
    request,
    scripted,
    serving_pids,
    steady_load,
)
from tests.cluster.nodes import local_cluster
from tests.pictures import image_part, scene
from tests.servers import KEY, eventually
from tests.tiny import tiny_checkpoint

CAPACITY = 8
TOKEN_S = 0.1
FIVE_MINUTES = int(300 / TOKEN_S)
SOAK = 10_000
GROWTH_BYTES = 30 * 1024**2
PICTURES = [image_part(scene(seed, (56, 56))) for seed in range(8)]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    return tmp_path_factory.mktemp("running")


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(gpus=[3], BEAMSPLIT_API_KEYS=KEY) as cluster:
        cluster.add_model(scripted("slow", delay_s=TOKEN_S, max_num_seqs=CAPACITY), 1)
        cluster.wait_until_serving()
        yield cluster


@pytest.fixture(scope="module")
def long_stream(cluster):
    cluster.wait_for("slow", 1)
    return Stream(cluster.endpoint, request("slow", max_tokens=FIVE_MINUTES)).wait_until_flowing()


@pytest.fixture(scope="module")
def answers_during_changes(cluster, long_stream, running):
    """The ingress grows, which reloads HAProxy; then one model is changed and one added."""
    quick = {"delay_s": 0.01, "max_model_len": 4096, "running": str(running)}
    with steady_load(lambda: cluster.endpoint.chat(**request("slow")), clients=2) as answers:
        cluster.scale("ingress", 2)
        old = {name: cluster.replicas(name) for name in ("ingress", "slow")}
        cluster.model("slow")["engine_args"]["max_model_len"] = 4096
        cluster.set_scaling("ingress", 1)
        cluster.add_model(scripted("quick", tiny_checkpoint("qwen2-vl"), **quick), 1)
        cluster.deploy()
        for name in (*old, "quick"):
            cluster.wait_for(name, 1, without=old.get(name, ()))
        eventually(lambda: "quick" in cluster.endpoint.states())
    assert long_stream.is_alive()
    return answers


def session(cluster):
    headers = {"Authorization": f"Bearer {KEY}"}
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(cluster.endpoint.url, connector=connector, headers=headers)


def test_scaling_the_ingress_and_adding_a_model_fail_no_request(cluster, answers_during_changes):
    assert failures(answers_during_changes) == []
    assert failures([cluster.endpoint.chat(**request("quick"))]) == []


@pytest.mark.parametrize("flood", [10 * CAPACITY, 1000])
async def test_a_flood_is_answered_or_shed_while_health_passes(cluster, flood):
    replicas, outcomes = cluster.wait_for("slow", 1), []

    async def send(client):
        async with client.post(CHAT, json=request("slow", max_tokens=20)) as response:
            await response.read()
            outcomes.append((response.status, response.headers.get("Retry-After")))

    with steady_load(lambda: cluster.endpoint.send("/health"), 1, pause_s=0.2) as checks:
        async with session(cluster) as client:
            await asyncio.gather(*(send(client) for _ in range(flood)))
    assert set(outcomes) == {(200, None), (429, "1")}
    assert outcomes[-CAPACITY:] == [(200, None)] * CAPACITY, "refusals waited behind the queue"
    assert failures(checks) == []
    assert cluster.replicas("slow") == replicas


async def mixed_request(client, number):
    """Returns its kind and its status."""
    content = f"Request {number}"
    if number % 10 == 0:
        body = request("quick", content, 3000, stream=number % 20 == 0)
        try:
            async with asyncio.timeout(random.Random(number).uniform(0.01, 0.4)):
                async with client.post(CHAT, json=body) as response:
                    await response.read()
        except TimeoutError:
            return "abandoned", None
        return "abandoned", response.status
    kind, body = {
        1: ("image", request("quick", [PICTURES[number % 8]])),
        2: ("invalid", request("quick", content, max_tokens=-1)),
        3: ("stream", request("quick", content, stream=True)),
        4: ("stream", request("quick", content, stream=True, stop=["2"])),
        5: ("two choices", request("quick", content, n=2)),
    }.get(number % 10, ("whole", request("quick", content)))
    async with client.post(CHAT, json=body) as response:
        assert (b'"error"' in await response.read()) == (response.status != 200)
        return kind, response.status


async def soak(cluster, numbers):
    outcomes, numbers = Counter(), iter(numbers)

    async def user(client):
        for number in numbers:
            outcomes[await mixed_request(client, number)] += 1

    async with session(cluster) as client:
        await asyncio.gather(*(user(client) for _ in range(24)))
    return outcomes


async def test_a_soak_leaves_nothing_running_and_memory_flat(
    cluster, answers_during_changes, running
):
    def memory():
        pids = {name: min(cluster.replicas(name)) for name in ("ingress", "media", "quick")}
        return {(name, pid): psutil.Process(pid).memory_info().rss for name, pid in pids.items()}

    outcomes = await soak(cluster, range(SOAK // 5))
    warm = memory()
    outcomes += await soak(cluster, range(SOAK // 5, SOAK))
    tenths = {kind: count * 10 / SOAK for kind, count in outcomes.items()}
    assert tenths == {
        ("abandoned", None): 1,
        ("image", 200): 1,
        ("invalid", 400): 1,
        ("stream", 200): 2,
        ("two choices", 200): 1,
        ("whole", 200): 4,
    }
    eventually(lambda: not serving_pids(running), 10)
    growth = {replica: size - warm[replica] for replica, size in memory().items()}
    print("Growth in bytes:", growth)
    assert max(growth.values()) < GROWTH_BYTES


def test_a_five_minute_stream_outlasts_ingress_scaling_and_an_update(
    cluster, long_stream, answers_during_changes
):
    text, tokens = long_stream.finished()
    assert counts_upwards(text)
    assert tokens == FIVE_MINUTES
    names = {sample.name for sample in cluster.samples()}
    assert "ray_beamsplit_failovers_total" not in names, "its replica was not left to drain"
