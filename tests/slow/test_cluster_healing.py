"""Engines hang, requests crash them and Ray fails to end a replica, with nobody there to help.

Two of the models run the official vLLM on the simulated GPU. The third has an engine of its own.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.cluster import faulty
from tests.cluster.clients import Stream, counts_upwards, failures, request, scripted
from tests.cluster.nodes import local_cluster
from tests.servers import ROOT, eventually
from tests.simulator.models import save_text_model

NOTICE_S = 60
PREFILL_TOKENS_PER_S, LONG_PREFILL_S = 150, 180
REQUESTS = 100
GCS_LOG = "ray/session_latest/logs/gcs_server.out"


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    return tmp_path_factory.mktemp("orders")


@pytest.fixture(scope="module")
def cluster(orders, tmp_path_factory):
    vllm = {"source": save_text_model(tmp_path_factory.mktemp("text"))}
    own = scripted("own", folder=str(orders), delay_s=0.1) | {"engine": faulty.ENGINE}
    variables = {
        "SIMGPU": f"50,0,{PREFILL_TOKENS_PER_S}",
        # The dashboard then never has a raylet connect to its workers, which one test must do late.
        "NODE_STATS_UPDATE_INTERVAL_SECONDS": "3600",
    }
    with local_cluster([6], ROOT / ".venv-simgpu" / "bin", **variables) as cluster:
        cluster.add_model(vllm | {"name": "slow"}, 1)
        cluster.add_model(vllm | {"name": "vllm"}, 2)
        cluster.add_model(own | {"hang_timeout_s": 5}, 3)
        cluster.set_scaling("ingress", 2)
        cluster.set_scaling("media", 0)
        cluster.wait_until_serving()
        cluster.wait_for("ingress", 2)
        yield cluster


@pytest.fixture(scope="module", autouse=True)
def long_prefill(cluster):
    """It passes while the other tests run. The engine has worked before, so it is no compile."""

    def ask():
        replicas = cluster.wait_for("slow", 1)
        assert cluster.endpoint.chat(**request("slow")).status == 200
        began, words = time.monotonic(), PREFILL_TOKENS_PER_S * LONG_PREFILL_S
        answer = cluster.endpoint.chat(**request("slow", " a" * words))
        return replicas, answer, time.monotonic() - began

    with ThreadPoolExecutor() as pool:
        yield pool.submit(ask)


def start_streams(cluster, model, count, tokens):
    fields = {"temperature": 0, "ignore_eos": True}
    bodies = [request(model, f"Count {n}.", tokens, **fields) for n in range(count)]
    return [each.wait_until_flowing() for each in [Stream(cluster.endpoint, b) for b in bodies]]


def finish_counting(streams, tokens):
    for stream in streams:
        text, written = stream.finished()
        assert (counts_upwards(text), written) == (True, tokens)


@pytest.mark.parametrize(("word", "stream"), [("POISON", False), ("SEGFAULT", True)])
def test_a_poison_request_costs_two_replicas_and_no_bystander(cluster, orders, word, stream):
    crashed = {int(file.name.split("-")[1]) for file in orders.glob("crash-*")}
    cluster.wait_for("own", 3, without=crashed)
    bystanders = start_streams(cluster, "own", 9, 100)
    client = cluster.endpoint.client.with_options(max_retries=openai.DEFAULT_MAX_RETRIES)
    request_ids = []
    # Each connection is new, so both ingress replicas are asked.
    for _ in range(8):
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(
                **request("own", word), stream=stream, extra_headers={"Connection": "close"}
            )
        assert refusal.value.code == "poison_request"
        request_ids.append(refusal.value.request_id)
    finish_counting(bystanders, 100)
    assert len(list(orders.glob("crash-*"))) - len(crashed) == 2
    assert f"{request_ids[0]!r} crashed two replicas" in cluster.logs("ingress")
    logs = cluster.folder.glob("ray/session_latest/logs/serve/replica_beamsplit_ingress_*")
    assert [any(each in log.read_text() for each in request_ids) for log in logs] == [True, True]


def test_an_engine_of_ones_own_that_hangs_is_replaced(cluster, orders):
    crashed = {int(file.name.split("-")[1]) for file in orders.glob("crash-*")}
    hung = min(cluster.wait_for("own", 3, without=crashed))
    streams = start_streams(cluster, "own", 24, 80)
    (orders / f"hang-{hung}").touch()
    finish_counting(streams, 80)
    eventually(lambda: "hung" in (cluster.endpoint.states()["own"]["last_loss"] or ""))
    cluster.wait_for("own", 3, without={hung})


def test_a_frozen_replica_that_ray_fails_to_kill_still_gives_up_its_gpu(cluster):
    process = psutil.Process(pid := min(cluster.wait_for("own", 3)))
    process.suspend()
    # As `ray list objects` does, this has the raylet connect to its workers, and now too late.
    cluster.dashboard.send("/api/v0/objects?timeout=2")
    cluster.wait_for("own", 3, without={pid})
    assert not process.is_running()
    # When this fails, Ray has mended the fault, and internals/leftovers.py can go.
    assert "KillActor RPC failed" in (cluster.folder / GCS_LOG).read_text()


def test_no_request_fails_when_vllms_engine_freezes(cluster):
    def send_all():
        fields = {"temperature": 0, "ignore_eos": True}
        bodies = [request("vllm", f"Ask {n}.", 8, **fields) for n in range(REQUESTS)]
        streams = [Stream(cluster.endpoint, body) for body in bodies[::2]]
        whole = list(pool.map(lambda body: cluster.endpoint.chat(**body), bodies[1::2]))
        assert failures(whole) == []
        return [each.finished() for each in streams], [each.json["choices"] for each in whole]

    hung = min(cluster.wait_for("vllm", 2))
    (core,) = (child for child in psutil.Process(hung).children() if "Engine" in child.name())
    with ThreadPoolExecutor(REQUESTS) as pool:
        begun = start_streams(cluster, "vllm", 16, 150)
        core.suspend()
        frozen_at, during = time.monotonic(), pool.submit(send_all)
        eventually(lambda: cluster.endpoint.states()["vllm"]["last_loss"], NOTICE_S, pause_s=0.5)
        print(f"/status said why after {time.monotonic() - frozen_at:.0f} s")
        assert "made no progress" in cluster.endpoint.states()["vllm"]["last_loss"]
        moved = [stream.finished() for stream in begun]
        during.result()
        twins = start_streams(cluster, "vllm", 16, 150)
        assert during.result() == send_all()
        assert moved == [stream.finished() for stream in twins]
    print(cluster.failovers("vllm"), "of", REQUESTS + len(begun), "requests moved")
    assert cluster.failovers("vllm") > len(begun)
    cluster.wait_for("vllm", 2, without={hung})
    assert not core.is_running() or core.status() == psutil.STATUS_ZOMBIE


def test_a_prefill_of_three_minutes_is_left_alone(cluster, long_prefill):
    replicas, answer, seconds = long_prefill.result()
    assert failures([answer]) == []
    assert seconds >= LONG_PREFILL_S
    assert (cluster.replicas("slow"), cluster.failovers("slow")) == (replicas, 0)
