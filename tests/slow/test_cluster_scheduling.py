"""Held and paused replies on a real cluster: slots, hang-ups, scaling, draining and failover."""

from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from tests.cluster.clients import (
    Stream,
    counts_upwards,
    held_open,
    request,
    scripted,
    serving_pids,
)
from tests.cluster.nodes import local_cluster
from tests.servers import Endpoint, eventually
from tests.support import small_cache

SLOTS = 3
FLEX = {"service_tier": "flex"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    running = tmp_path_factory.mktemp("running")
    (teams := running.parent / "scheduling-teams.yaml").write_text("teams: [{name: t, keys: [k]}]")
    with local_cluster(gpus=[2]) as cluster:
        model = scripted("m", delay_s=0.04, running=str(running), max_num_seqs=SLOTS)
        cluster.add_model(model | {"engine": small_cache.ENGINE, "max_hold_s": 600}, 1)
        cluster.application["args"]["ingress"] = {"teams_file": str(teams), "keep_alive_s": 0.5}
        cluster.endpoint = Endpoint(cluster.endpoint.url, "k")
        cluster.wait_until_serving()
        yield SimpleNamespace(cluster=cluster, team=cluster.endpoint, running=running)


def long_turn(word, tokens):
    """Two of these do not fit in the cache."""
    return request("m", f" {word}" * 5000, tokens)


def read_metric(cluster, name):
    return sum(each.value for each in cluster.samples() if each.name == f"ray_beamsplit_{name}")


def wait_for_metric(cluster, name, value):
    eventually(lambda: read_metric(cluster, name) == value, what=f"{name} = {value}", pause_s=0.5)


def hold_turns(served, stack, count):
    stack.enter_context(held_open(served.team, long_turn("the", 3100)))
    eventually(lambda: len(serving_pids(served.running)) == 1)
    words = ("one", "two", "six", "ten")[:count]
    streams = [Stream(served.team, long_turn(word, 20)) for word in words]
    wait_for_metric(served.cluster, "held_conversations", count)
    return streams


def pause_flex(served, stack):
    streams = [Stream(served.team, request("m", max_tokens=100, **FLEX)) for _ in range(SLOTS)]
    for stream in streams:
        stream.wait_until_flowing()
    for _ in range(SLOTS):
        stack.enter_context(held_open(served.team, request("m", max_tokens=5000)))
    eventually(lambda: all(stream.keep_alives for stream in streams))
    return streams


def assert_whole(streams, tokens):
    for text, count in map(Stream.finished, streams):
        assert (count, counts_upwards(text)) == (tokens, True)


def test_held_turns_leave_the_slots_free_and_are_kept_alive(served):
    with ExitStack() as stack:
        held = hold_turns(served, stack, SLOTS + 1)
        with held_open(served.team, long_turn("cat", 20)):
            wait_for_metric(served.cluster, "held_conversations", SLOTS + 2)
            assert served.team.chat(**request("m")).status == 200
        wait_for_metric(served.cluster, "held_conversations", SLOTS + 1)
        assert all(stream.keep_alives and not stream.text for stream in held)
    assert_whole(held, 20)
    assert read_metric(served.cluster, "prefix_cache_tokens_total") > 0


def test_flex_gives_every_slot_to_other_work_and_goes_on(served):
    with ExitStack() as stack:
        paused = pause_flex(served, stack)
        assert len(serving_pids(served.running)) == SLOTS
    assert_whole(paused, 100)
    eventually(lambda: read_metric(served.cluster, "flex_pauses_total") >= SLOTS, pause_s=0.5)
    wait_for_metric(served.cluster, "paused_replies", 0)


def test_paused_replies_outlive_their_replica(served):
    (pid,) = served.cluster.replicas("m")
    with ExitStack() as stack:
        paused = pause_flex(served, stack)
        psutil.Process(pid).kill()
        for marker in served.running.glob(f"{pid}-*"):
            marker.unlink()
    assert_whole(paused, 100)
    served.cluster.wait_for("m", 1, without={pid})


def test_held_turns_add_a_replica_and_move_to_it(served):
    cluster = served.cluster
    with ExitStack() as stack:
        held = hold_turns(served, stack, 2)
        cluster.set_scaling("m", 1, 2, target_ongoing_requests=100)
        cluster.deploy()
        cluster.wait_for("m", 2)
        assert_whole(held, 20)
        # The conversation that held them is still running.
        assert len(serving_pids(served.running)) == 1
    cluster.scale("m", 1)


def test_a_replica_that_is_replaced_finishes_its_flex_replies(served):
    cluster = served.cluster
    (pid,) = cluster.replicas("m")
    streams = [Stream(served.team, request("m", max_tokens=600, **FLEX)) for _ in range(SLOTS + 1)]
    eventually(lambda: len(serving_pids(served.running)) == SLOTS)
    failovers = cluster.failovers("m")
    cluster.model("m")["version"] = "2"
    cluster.deploy()
    assert_whole(streams, 600)
    cluster.wait_for("m", 1, without={pid})
    assert cluster.failovers("m") == failovers
