"""Replicas that must leave before their replies end, on a cluster of several nodes."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.cluster.clients import Stream, counts_upwards, request, scripted, serving_pids
from tests.cluster.nodes import local_cluster
from tests.servers import eventually

NOTICE_S = 10
DRAIN_S = 80
TOKENS = 300


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    return tmp_path_factory.mktemp("running")


@pytest.fixture(scope="module")
def cluster(running):
    quick = {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2"}
    with local_cluster(gpus=[1, 1], **quick) as cluster:
        cluster.add_model(scripted("model", delay_s=0.1, load_s=8, running=str(running)), 1)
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

        def have_moved():
            assert all(stream.is_alive() for stream in streams), streams[0].events[-3:]
            return set(serving_pids(running)) - {pid}

        eventually(have_moved, 300, "the replies to move")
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
    assert cluster.endpoint.states()["model"]["last_loss"] is None


def test_an_update_loses_no_reply_that_outlasts_the_drain_time(cluster, running):
    """It replaces the ingress and the model's one replica, and no GPU is spare."""
    old = cluster.replicas("ingress")
    cluster.model("model")["engine_args"]["delay_s"] = 0.005
    with no_reply_is_lost(cluster, running, 2000):
        cluster.deploy()
    assert cluster.wait_for("ingress", 1, without=old)
