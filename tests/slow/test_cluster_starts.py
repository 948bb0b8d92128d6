"""Starts that fail and replicas that must leave, on a cluster of several nodes.

The failing models go through their tries while the tests of leaving run.
"""

import itertools
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.cluster.clients import Stream, counts_upwards, request, scripted, serving_pids
from tests.cluster.fragile import OUT_OF_MEMORY, fragile, read_starts
from tests.cluster.nodes import local_cluster
from tests.servers import eventually

OFF_THE_GPUS = {"resources": {"gpus": 0, "cpus": 0, "node_labels": {"beamsplit/node": "!gpu"}}}
NOTICE_S = 10
DRAIN_S = 45
TOKENS = 300


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    return tmp_path_factory.mktemp("running")


@pytest.fixture(scope="module")
def cluster(running):
    quick = {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2"}
    with local_cluster(gpus=[1, 1], **quick) as cluster:
        cluster.add_model(scripted("model", delay_s=0.1, load_s=8, running=str(running)), 1)
        cluster.add_model(fragile("short", cluster.folder, OUT_OF_MEMORY) | OFF_THE_GPUS, 1)
        cluster.add_model(fragile("killed", cluster.folder, "killed") | OFF_THE_GPUS, 1)
        cluster.set_scaling("media", 0)
        args = cluster.application["args"]
        args |= {"longest_stream_s": DRAIN_S, "spare_gpu_wait_s": 1}
        # A handover must need neither a failover nor a replica that is ready within the usual wait.
        args["ingress"] |= {"max_failovers": 0, "replica_wait_s": 5}
        cluster.wait_until_serving()
        cluster.wait_for("model", 1)
        eventually(lambda: cluster.endpoint.chat(**request("model")).status == 200)
        yield cluster


def read_application(cluster):
    return cluster.details()["applications"]["beamsplit"]


@contextmanager
def no_reply_is_lost(cluster, running, tokens):
    """Opens streams and whole replies, and checks afterwards that each is as if undisturbed."""
    body = request("model", max_tokens=tokens)
    with ThreadPoolExecutor() as pool:
        wholes = [pool.submit(cluster.endpoint.chat, **body) for _ in range(3)]
        streams = [Stream(cluster.endpoint, body).wait_until_flowing() for _ in range(5)]
        eventually(lambda: len(serving_pids(running)) == 8)
        (pid,) = set(serving_pids(running))
        yield pid
        eventually(lambda: set(serving_pids(running)) - {pid}, 120, "the replies to move")
    ((text, count),) = {stream.finished() for stream in streams}
    assert (counts_upwards(text), count) == (True, tokens)
    for whole in (job.result() for job in wholes):
        assert whole.status == 200, whole.text
        assert whole.json["choices"][0]["message"]["content"] == text
        assert whole.json["usage"]["completion_tokens"] == tokens


def test_a_node_that_is_drained_with_ten_seconds_of_notice_loses_no_reply(cluster, running):
    (replica,) = read_application(cluster)["deployments"]["model"]["replicas"]
    flags = f"--address={cluster.address} --node-id={replica['node_id']} --reason-message=spot"
    flags += f" --reason=DRAIN_NODE_REASON_PREEMPTION --deadline-remaining-seconds={NOTICE_S}"
    with no_reply_is_lost(cluster, running, TOKENS) as pid:
        node = cluster.node_of(pid)
        command = [cluster.programs / "ray", "drain-node", *flags.split()]
        subprocess.run(command, env=cluster.environment, check=True)
        time.sleep(NOTICE_S - 1)
        node.kill()
    assert "hands over 8 replies" in cluster.logs("model")


@pytest.mark.parametrize(("name", "cause"), [("short", OUT_OF_MEMORY), ("killed", "process died")])
def test_a_model_that_keeps_failing_shows_the_cause_and_the_next_try(cluster, name, cause):
    def read_if_failed():
        state = cluster.endpoint.states()[name]
        return state if state["state"] == "failed" and state["next_try_s"] > 5 else None

    state = eventually(read_if_failed, 180, pause_s=0.5)
    assert cause in state["last_failure"]
    assert f"tried again in {state['next_try_s']} s" in state["detail"]
    answer = cluster.endpoint.chat(**request(name))
    assert (answer.status, answer.error["code"]) == (503, "model_failed")
    assert cause in answer.error["message"]


def test_broken_models_do_not_keep_the_application_from_running(cluster):
    """That status is what a RayService waits for."""
    eventually(lambda: read_application(cluster)["status"] == "RUNNING", pause_s=0.5)


def test_a_model_that_failed_five_starts_serves_within_two_minutes_of_the_cause_going(cluster):
    names = ("short", "killed")
    eventually(lambda: all(len(read_starts(cluster.folder, name)) >= 5 for name in names), 240)
    time.sleep(1)
    for name in names:
        (cluster.folder / f"{name}.fault").unlink()
        pairs = itertools.pairwise(read_starts(cluster.folder, name)[:5])
        assert all(b - a > pause_s for (a, b), pause_s in zip(pairs, (2, 4, 8, 16), strict=True))

    def both_serve():
        return all(cluster.endpoint.chat(**request(name)).status == 200 for name in names)

    began = time.monotonic()
    eventually(both_serve, 120, pause_s=1)
    print(f"They served {time.monotonic() - began:.0f} s after the cause went.")
    eventually(
        lambda: not any(state["last_failure"] for state in cluster.endpoint.states().values())
    )


def test_an_update_loses_no_reply_that_outlasts_the_drain_time(cluster, running):
    """It replaces the ingress and the model's one replica, and no GPU is spare."""
    old = cluster.replicas("ingress")
    cluster.model("model")["engine_args"]["delay_s"] = 0.005
    with no_reply_is_lost(cluster, running, 1500):
        cluster.deploy()
    assert cluster.wait_for("ingress", 1, without=old)


def test_an_update_that_cannot_start_is_called_failed_and_the_old_replica_serves_on(cluster):
    old = cluster.wait_for("model", 1)
    cluster.add_node(gpus=1)
    cluster.model("model")["source"] = "/no/such/folder"
    with pytest.raises(AssertionError, match="DEPLOY_FAILED"):
        cluster.update()
    assert cluster.replicas("model") == old
    assert cluster.endpoint.chat(**request("model")).status == 200
    assert "/no/such/folder" in cluster.endpoint.states()["model"]["last_failure"]
