"""One replica spans two Ray nodes, on vLLM's CPU build, and is lost and replaced as a whole."""

import psutil
import pytest

from beamsplit.hub import fetch_all_files
from tests.cluster.chart import Release
from tests.cluster.clients import Stream, request
from tests.cluster.nodes import local_cluster
from tests.servers import ROOT, VLLM_ON_CPU, eventually
from tests.support.downloads import SMOLLM

QUESTION = request("wide", "Tell a long story about a lighthouse.", 48, temperature=0)
ENGINE = {"dtype": "float32", "max_model_len": 256, "max_num_batched_tokens": 256}
# A second stage makes its buffers in the warm-up, which the CPU build skips with enforce_eager.
# In this mode it warms up, and compiles nothing.
ENGINE |= {"compilation_config": {"mode": 1}, "max_num_seqs": 8}


@pytest.fixture(scope="module")
def cluster():
    """It runs the Serve config that the Helm chart renders for these models."""
    model = {"source": str(fetch_all_files(SMOLLM))}
    one_rank = {"engine": "transformers", "engine_args": {"dtype": "float32"}}
    two_ranks = {"resources": {"nodes": 2}, "engine_args": ENGINE | {"pipeline_parallel_size": 2}}
    release = Release(
        {
            "args": {
                "ingress": {"replica_wait_s": 600},
                "models": [
                    model | two_ranks | {"name": "wide"},
                    model | one_rank | {"name": "one"},
                ],
            },
            "scaling": {"ingress": {"min_replicas": 1}, "media": {"min_replicas": 0}},
            "http_options": {"host": "127.0.0.1"},
            "store": {"enabled": False},
        }
    )
    programs = ROOT / ".venv-vllm" / "bin"
    with local_cluster([1, 1], programs, **VLLM_ON_CPU) as cluster:
        cluster.config = release.serve_config
        cluster.config["http_options"]["port"] = cluster.http_port
        cluster.wait_until_serving()
        yield cluster


def list_ranks(node):
    return [p for p in node.processes() if "Worker" in " ".join(p.cmdline()) and "VLLM" in p.name()]


def test_two_ranks_write_what_one_does_and_a_stream_survives_its_followers_death(cluster):
    undisturbed = Stream(cluster.endpoint, QUESTION | {"model": "one"}).finished()
    assert Stream(cluster.endpoint, QUESTION).finished() == undisturbed

    (leader,) = cluster.wait_for("wide", 1)
    (other,) = (node for node in cluster.nodes[2:] if not node.holds(leader))
    ranks = [*list_ranks(cluster.node_of(leader)), *list_ranks(other)]
    assert len(ranks) == 2
    stream = Stream(cluster.endpoint, QUESTION).wait_until_flowing()
    ranks[1].kill()

    # The cluster has two GPUs, so the new replica can start only if both were freed.
    assert stream.finished() == undisturbed
    cluster.wait_for("wide", 1, without=[leader])
    eventually(
        lambda: not ranks[0].is_running() or ranks[0].status() == psutil.STATUS_ZOMBIE,
        30,
        "the end of the old rank",
    )
    assert cluster.endpoint.states()["wide"]["state"] == "ready"
    # A retry that finds the old replica before the router knows of its death counts too.
    eventually(lambda: cluster.failovers("wide") >= 1, 30, "a failover")
