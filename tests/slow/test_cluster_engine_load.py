"""On a real cluster, a model scales on its engine's load, and prompts follow its caches."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.clients import failures, request, scripted, steady_load
from tests.cluster.nodes import local_cluster
from tests.servers import KEY

CLIENTS = 3
SESSIONS = 8


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(gpus=[2], BEAMSPLIT_API_KEYS=KEY) as cluster:
        model = scripted("model", max_model_len=16384) | {
            "engine": "tests.support.prefilling:Prefilling"
        }
        cluster.add_model(model, 0, 2)
        cluster.set_scaling("ingress", 2)
        cluster.wait_until_serving()
        yield cluster


def asking(cluster, words):
    body = request("model", " word" * words)
    return steady_load(lambda: cluster.endpoint.chat(**body), CLIENTS)


def test_long_prompts_add_a_replica_where_as_many_short_ones_do_not(cluster):
    with asking(cluster, 10) as answers:
        only = cluster.wait_for("model", 1)
        # This is several times the look-back period and the delay together.
        time.sleep(10)
        assert cluster.replicas("model") | cluster.replicas("model", "STARTING") == only
    assert failures(answers) == []
    with asking(cluster, 10_000) as answers:
        cluster.wait_for("model", 2)
    assert failures(answers) == []


def test_sessions_that_open_alike_spread_out_and_stay_put_behind_two_ingresses(cluster):
    def replicas_of(session):
        opening = [{"role": "user", "content": "Rules." + " rule" * 1000}]
        messages, pids = [*opening, {"role": "user", "content": f" {session}" * 1000}], set()
        for turn in range(5):
            answer = cluster.endpoint.chat(model="model", messages=messages, max_tokens=16)
            reply = answer.json["choices"][0]["message"]["content"]
            pids.add(reply)
            messages += [{"role": "user", "content": f" {turn}" * 150}]
            # The replica's report reaches the other ingress meanwhile.
            time.sleep(3)
        return pids

    cluster.wait_for("ingress", 2)
    replicas = cluster.scale("model", 2)
    with ThreadPoolExecutor(SESSIONS) as pool:
        visited = list(pool.map(replicas_of, range(SESSIONS)))
    assert [len(pids) for pids in visited] == [1] * SESSIONS
    assert {int(pid) for (pid,) in visited} == replicas


def test_an_idle_model_sleeps(cluster):
    cluster.set_scaling("model", 0, 2)
    cluster.deploy()
    assert cluster.wait_for("model", 0) == set()
