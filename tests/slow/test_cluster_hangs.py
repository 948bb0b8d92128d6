"""The official vLLM freezes on the simulated GPU, or only takes its time, and a replica freezes."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.cluster.clients import Stream, failures, request, start_streams
from tests.cluster.nodes import local_cluster
from tests.servers import ROOT, eventually
from tests.simulator.models import save_text_model

START_S = 480
NOTICE_S = 60
PREFILL_TOKENS_PER_S, LONG_PREFILL_S = 150, 180
REQUESTS = 100
GCS_LOG = "ray/session_latest/logs/gcs_server.out"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    vllm = {"source": save_text_model(tmp_path_factory.mktemp("text"))}
    variables = {
        "SIMGPU": f"50,0,{PREFILL_TOKENS_PER_S}",
        # The dashboard then never has a raylet connect to its workers, which one test must do late.
        "NODE_STATS_UPDATE_INTERVAL_SECONDS": "3600",
    }
    with local_cluster([3], ROOT / ".venv-simgpu" / "bin", **variables) as cluster:
        cluster.add_model(vllm | {"name": "slow"}, 1)
        cluster.add_model(vllm | {"name": "vllm"}, 2)
        # The node has CPUs for only one, so a new one can start only when the old one is gone.
        cluster.application["args"]["media"]["resources"]["cpus"] = 6
        cluster.wait_until_serving()
        yield cluster


@pytest.fixture(scope="module", autouse=True)
def long_prefill(cluster):
    """It passes while the other tests run. The engine has worked before, so it is no compile."""

    def ask():
        replicas = cluster.wait_for("slow", 1, timeout_s=START_S)
        assert cluster.endpoint.chat(**request("slow")).status == 200
        began, words = time.monotonic(), PREFILL_TOKENS_PER_S * LONG_PREFILL_S
        answer = cluster.endpoint.chat(**request("slow", " a" * words))
        return replicas, answer, time.monotonic() - began

    with ThreadPoolExecutor() as pool:
        yield pool.submit(ask)


def test_a_frozen_replica_that_ray_fails_to_kill_still_gives_up_its_resources(cluster):
    process = psutil.Process(pid := min(cluster.wait_for("media", 1)))
    process.suspend()
    # As `ray list objects` does, this has the raylet connect to its workers, and now too late.
    cluster.dashboard.send("/api/v0/objects?timeout=2")
    cluster.wait_for("media", 1, without={pid})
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

    hung = min(cluster.wait_for("vllm", 2, timeout_s=START_S))
    (core,) = (child for child in psutil.Process(hung).children() if "Engine" in child.name())
    with ThreadPoolExecutor(REQUESTS) as pool:
        begun = start_streams(cluster.endpoint, "vllm", 16, 150)
        core.suspend()
        frozen_at, during = time.monotonic(), pool.submit(send_all)
        eventually(lambda: cluster.endpoint.states()["vllm"]["last_loss"], NOTICE_S, pause_s=0.5)
        print(f"/status said why after {time.monotonic() - frozen_at:.0f} s")
        assert "made no progress" in cluster.endpoint.states()["vllm"]["last_loss"]
        moved = [stream.finished() for stream in begun]
        during.result()
        twins = start_streams(cluster.endpoint, "vllm", 16, 150)
        assert during.result() == send_all()
        assert moved == [stream.finished() for stream in twins]
    print(cluster.failovers("vllm"), "of", REQUESTS + len(begun), "requests moved")
    assert cluster.failovers("vllm") > len(begun)
    assert not core.is_running() or core.status() == psutil.STATUS_ZOMBIE
    cluster.wait_for("vllm", 2, without={hung})


def test_a_prefill_of_three_minutes_is_left_alone(cluster, long_prefill):
    replicas, answer, seconds = long_prefill.result()
    assert failures([answer]) == []
    assert seconds >= LONG_PREFILL_S
    assert (cluster.replicas("slow"), cluster.failovers("slow")) == (replicas, 0)
