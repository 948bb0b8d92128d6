"""Three models share one declared GPU, and three more share another by halves.

Serve runs in its default mode here, and on its fast path in test_cluster_updates.py. The caller is
a team here, so its requests wait in the fair queue.
"""

import itertools
import time
from contextlib import ExitStack

import pytest

from tests.cluster.clients import (
    Stream,
    counts_upwards,
    failures,
    request,
    scripted,
    steady_load,
)
from tests.cluster.nodes import local_cluster
from tests.servers import KEY, eventually

WHOLE = ("a", "b", "c")
HALVES = ("x", "y", "z")
TOKEN_S = 0.05
TURN_S = 8
# Serve's own, under which a model looks busy for half a minute and sleeps after ten.
SLOW_SCALING = {"metrics_interval_s": 10, "look_back_period_s": 30, "downscale_delay_s": 600}


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(gpus=[], image=False) as cluster:
        (teams := cluster.folder / "teams.yaml").write_text(f"teams: [{{name: t, keys: [{KEY}]}}]")
        cluster.application["args"]["ingress"]["teams_file"] = str(teams)
        del cluster.config["controller_options"]
        cluster.config["proxy_location"] = "HeadOnly"
        cluster.add_node(gpus=1, accelerator="H100")
        cluster.add_node(gpus=1, accelerator="L4")
        cluster.application["autoscaling_policy"]["policy_kwargs"] = {"turn_s": TURN_S}
        cluster.application["args"]["ingress"] |= {"replica_wait_s": 40, "keep_alive_s": 1}
        for name in (*WHOLE, *HALVES):
            gpus, kind = (1, "H100") if name in WHOLE else (0.5, "L4")
            resources = {"resources": {"gpus": gpus, "accelerator_type": kind}}
            cluster.add_model(scripted(name, delay_s=TOKEN_S) | resources, 0, **SLOW_SCALING)
        cluster.wait_until_serving()
        yield cluster


def awake(cluster, names):
    return {name for name in names if cluster.replicas(name)}


def test_the_longest_idle_model_that_is_on_the_right_gpu_makes_way(cluster):
    for name in ("a", "x", "y", "x"):
        assert cluster.endpoint.chat(**request(name)).status == 200
    time.sleep(4)
    assert cluster.endpoint.chat(**request("z")).status == 200
    assert awake(cluster, (*WHOLE, *HALVES)) == {"a", "x", "z"}


def test_three_models_are_asked_in_turn(cluster):
    on_the_other_gpu = awake(cluster, HALVES)
    for name in ("b", "c", "a", "b"):
        began = time.monotonic()
        answer = cluster.endpoint.chat(**request(name))
        assert answer.status == 200, answer.text
        assert awake(cluster, WHOLE) == {name}
        print(f"{name} answered after {time.monotonic() - began:.1f} s")
    assert awake(cluster, HALVES) == on_the_other_gpu


def test_a_live_stream_finishes_while_the_next_caller_is_told_why_it_waits(cluster):
    tokens = int(45 / TOKEN_S)
    live = Stream(cluster.endpoint, request("b", max_tokens=tokens)).wait_until_flowing()
    waiting = Stream(cluster.endpoint, request("c"))
    for why in ("in use by 'b', whose turn ends", "held by 'b', which is finishing"):
        eventually(lambda why=why: why in cluster.endpoint.states()["c"]["detail"], 30, why)
    state = cluster.endpoint.states()["c"]
    assert (state["state"], state["phase"]) == ("starting", "waiting_for_resources")
    text, count = live.finished()
    assert counts_upwards(text) and count == tokens
    assert waiting.finished()[1] == 4
    assert waiting.keep_alives > 10
    assert cluster.failovers("b") == 0


def test_busy_models_take_whole_turns_and_starve_no_one(cluster):
    served = []

    def ask(name):
        answer = cluster.endpoint.chat(**request(name))
        served.append((name, time.monotonic()))
        return answer

    def turns():
        runs = itertools.groupby(list(served), key=lambda entry: entry[0])
        return [(name, [at for _, at in run]) for name, run in runs]

    with ExitStack() as loads:
        answers = [loads.enter_context(steady_load(lambda n=n: ask(n), 2)) for n in WHOLE]
        eventually(lambda: len(turns()) > 4, 240, "four turns")
        whole_turns = turns()[:4]
    assert failures([answer for each in answers for answer in each]) == []
    names = [name for name, _ in whole_turns]
    assert set(names[:3]) == set(WHOLE) and names[3] == names[0]
    assert min(times[-1] - times[0] for _, times in whole_turns) > TURN_S / 2
    print([(name, len(times), round(times[-1] - times[0], 1)) for name, times in whole_turns])


def test_a_model_that_stops_before_it_is_replaced_fails_no_request(cluster):
    assert cluster.endpoint.chat(**request("z")).status == 200
    old, other = cluster.replicas("z"), cluster.replicas("x")
    cluster.model("z")["version"] = "2"
    cluster.application["deployments"][-1]["max_surge_percent"] = 0
    with steady_load(lambda: cluster.endpoint.chat(**request("z")), 2, 0.1) as answers:
        cluster.deploy()
        cluster.wait_for("z", 1, without=old)
    assert failures(answers) == []
    assert cluster.replicas("x") == other, cluster.logs("ingress")
    # The last test's requests are still in Serve's averages, and must not have woken a model.
    assert not any(cluster.replicas(name, "STARTING") for name in WHOLE)
