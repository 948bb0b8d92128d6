"""Models that fail to start, beside one that works."""

import itertools
import time

import pytest

from tests.cluster.clients import request, scripted
from tests.cluster.fragile import OUT_OF_MEMORY, fragile, read_starts
from tests.cluster.nodes import local_cluster
from tests.servers import eventually

NO_GPU = {"resources": {"gpus": 0, "cpus": 0}}


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(gpus=[2]) as cluster:
        cluster.add_model(scripted("model"), 1)
        cluster.add_model(fragile("short", cluster.folder, OUT_OF_MEMORY) | NO_GPU, 1)
        cluster.add_model(fragile("killed", cluster.folder, "killed") | NO_GPU, 1)
        cluster.set_scaling("media", 0)
        cluster.wait_until_serving()
        cluster.wait_for("model", 1)
        yield cluster


def read_application(cluster):
    return cluster.details()["applications"]["beamsplit"]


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


def test_an_update_that_cannot_start_is_called_failed_and_the_old_replica_serves_on(cluster):
    old = cluster.wait_for("model", 1)
    cluster.model("model")["source"] = "/no/such/folder"
    with pytest.raises(AssertionError, match="DEPLOY_FAILED"):
        cluster.update()
    assert cluster.replicas("model") == old
    assert cluster.endpoint.chat(**request("model")).status == 200
    assert "/no/such/folder" in cluster.endpoint.states()["model"]["last_failure"]
