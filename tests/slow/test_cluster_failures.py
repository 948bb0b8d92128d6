"""Replicas, nodes, engines and the hub fail under a running cluster, which has real vLLM."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from beamsplit.hub import fetch_all_files, fetch_small_files
from tests.cluster.clients import Stream, counts_upwards, failures, request, scripted, serving_pids
from tests.cluster.files import dashboard_series
from tests.cluster.hosts import Hub, host
from tests.cluster.nodes import local_cluster
from tests.servers import ROOT, VLLM_ON_CPU, eventually
from tests.support.downloads import SMOLLM

STREAMS = 20
TOKENS = 12
WAIT_S = 60
NOTICE_S = 15


@pytest.fixture(scope="module")
def hub():
    return Hub(fetch_small_files(SMOLLM))


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    return tmp_path_factory.mktemp("running")


@pytest.fixture(scope="module")
def cluster(hub, running, tmp_path_factory):
    real = {"source": str(fetch_all_files(SMOLLM))}
    on_transformers = {"dtype": "float32", "threads": 1, "max_num_seqs": STREAMS}
    on_vllm = {"dtype": "float32", "enforce_eager": True, "max_model_len": 512}
    safe = {"gpus": 0, "node_labels": {"beamsplit/node": "!gpu"}}
    variables = {"HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path_factory.mktemp("cache"))}
    programs = ROOT / ".venv-vllm" / "bin"
    with (
        host(hub) as url,
        local_cluster([3, 3], programs, HF_ENDPOINT=url, **variables, **VLLM_ON_CPU) as cluster,
    ):
        cluster.application["args"]["ingress"]["replica_wait_s"] = WAIT_S
        cluster.add_model(
            real | {"name": "real", "engine": "transformers", "engine_args": on_transformers}, 2
        )
        cluster.add_model(real | {"name": "vllm", "engine_args": on_vllm, "resources": safe}, 1)
        cluster.add_model(scripted("remote", "any/model", delay_s=0.05, running=str(running)), 1)
        cluster.add_model(scripted("huge") | {"resources": {"gpus": 64}}, 1)
        cluster.set_scaling("media", 0)
        cluster.wait_until_serving()
        yield cluster


def twenty_streams(cluster):
    bodies = [request("real", f"Describe the number {n}.", TOKENS) for n in range(STREAMS)]
    return [Stream(cluster.endpoint, body | {"temperature": 0}) for body in bodies]


@pytest.fixture(scope="module")
def undisturbed(cluster):
    cluster.wait_for("real", 2)
    return [stream.finished() for stream in twenty_streams(cluster)]


def ask_vllm(cluster):
    answer = cluster.endpoint.chat(**request("vllm", "One, two. " * 80, temperature=0))
    assert failures([answer]) == []
    return answer.json["choices"]


@pytest.fixture(scope="module")
def vllm_reply(cluster):
    cluster.wait_for("vllm", 1)
    return ask_vllm(cluster)


@pytest.fixture(scope="module")
def bereaved_replica(cluster, vllm_reply):
    """The process id of a replica whose engine process has been killed."""
    (pid,) = cluster.replicas("vllm")
    (engine,) = (child for child in psutil.Process(pid).children() if "Engine" in child.name())
    engine.kill()
    return pid


@pytest.fixture(scope="module", autouse=True)
def asked_of_the_huge_model(cluster):
    """Its wait passes while the other tests run."""
    with ThreadPoolExecutor() as pool:
        yield pool.submit(cluster.endpoint.chat, **request("huge"))


def test_a_hub_outage_heals_by_itself(cluster, hub):
    eventually(lambda: "waiting for the hub" in cluster.logs("remote"), 120, pause_s=1)
    answer = cluster.endpoint.chat(**request("remote"))
    assert answer.status == 503
    assert "could not download any/model" in answer.error["message"]
    state = cluster.endpoint.states()["remote"]
    assert state["phase"] == "downloading"
    assert "could not download any/model" in state["last_failure"]
    hub.up = True
    eventually(lambda: cluster.endpoint.chat(**request("remote")).status == 200, 180, pause_s=1)
    eventually(lambda: cluster.endpoint.states()["remote"]["last_failure"] is None)


def test_a_gpu_shortage_is_in_the_status_the_log_and_the_503(cluster, asked_of_the_huge_model):
    shortage = "needs 67, has 6"
    assert shortage in cluster.endpoint.states()["huge"]["detail"]
    eventually(lambda: shortage in cluster.logs("ingress"), 30, pause_s=1)
    answer = asked_of_the_huge_model.result()
    assert answer.status == 503
    assert answer.headers["Retry-After"]
    assert shortage in answer.error["message"]


def test_a_long_prefill_is_not_taken_for_silence(cluster, undisturbed):
    """On one thread, this prompt takes longer than a silent replica is given."""
    stream = Stream(cluster.endpoint, request("real", "The tide rose and fell. " * 500, 1))
    while stream.is_alive():
        assert cluster.endpoint.states()["real"]["replicas"] == 2
        stream.join(1)
    assert stream.finished()[1] == 1
    assert "is silent" not in cluster.logs("ingress")


@pytest.mark.parametrize("victim", ["replica", "node"])
def test_twenty_streams_equal_their_twins_after_a_kill(cluster, undisturbed, victim):
    pid = min(cluster.wait_for("real", 2))
    target = psutil.Process(pid) if victim == "replica" else cluster.node_of(pid)
    before = cluster.failovers("real")
    streams = twenty_streams(cluster)
    for stream in streams:
        stream.wait_until_flowing()
    target.kill()
    assert [stream.finished() for stream in streams] == undisturbed
    eventually(lambda: cluster.failovers("real") > before, 30, pause_s=1)


def test_ray_exports_what_the_dashboard_queries_of_vllm(cluster, vllm_reply):
    assert ask_vllm(cluster) == vllm_reply  # a second time, for a hit in the prefix cache
    cluster.wait_until_exported({k: v for k, v in dashboard_series().items() if "vllm" in k})


def test_a_replica_exits_when_its_engine_process_dies(cluster, bereaved_replica):
    eventually(lambda: bereaved_replica not in cluster.replicas("vllm"), pause_s=1)
    assert "engine process died" in cluster.logs("vllm")


def test_a_frozen_replica_leaves_the_status_and_its_stream_moves_to_the_next(cluster, hub, running):
    hub.up = True
    (pid,) = cluster.wait_for("remote", 1)
    eventually(lambda: cluster.endpoint.states()["remote"]["state"] == "ready")
    stream = Stream(cluster.endpoint, request("remote", max_tokens=100)).wait_until_flowing()
    (frozen := psutil.Process(pid)).suspend()
    eventually(lambda: cluster.endpoint.states()["remote"]["state"] == "starting", NOTICE_S)
    state = cluster.endpoint.states()["remote"]
    assert (state["replicas"], "stopped answering" in state["detail"]) == (0, True)
    text, tokens = stream.finished()
    assert (counts_upwards(text), tokens) == (True, 100)
    eventually(lambda: not frozen.is_running(), 60, "Serve to end the frozen process")
    for marker in running.iterdir():
        marker.unlink()


def test_a_stream_outlives_a_node_that_goes_silent(cluster, hub, running):
    hub.up = True
    cluster.set_scaling("real", 0)
    cluster.deploy()
    cluster.wait_for("remote", 1)
    stream = Stream(cluster.endpoint, request("remote", max_tokens=100)).wait_until_flowing()
    cluster.node_of(*serving_pids(running)).freeze()
    cluster.add_node(gpus=3)
    text, tokens = stream.finished()
    assert counts_upwards(text)
    assert tokens == 100


def test_a_dead_engine_is_replaced_by_one_that_answers_alike(cluster, vllm_reply, bereaved_replica):
    """Last, so that the new engine starts while the other tests run."""
    cluster.wait_for("vllm", 1, without={bereaved_replica})
    assert ask_vllm(cluster) == vllm_reply
