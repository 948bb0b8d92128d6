"""Which model gives up its GPU, to which, and when."""

from deployments.cluster.records import Use
from deployments.sharing.planner import UNEXPLAINED_WAIT_S, Planner, Timing
from tests.cluster.snapshots import model, node, pending, replica, snapshot

NOW = 1000
ASKED, BUSY = Use(is_awaited=True, is_busy=True), Use(is_busy=True)


def plan(cluster, after_s=0, **uses):
    planner = Planner(Timing(idle_s=3, turn_s=60))
    planner.plan(cluster, uses, NOW)
    return planner.plan(cluster, uses, NOW + after_s)


def test_a_free_gpu_evicts_no_one():
    made = plan(snapshot(model("a", replica(0)), model("b"), nodes=[node(gpus=2)]), b=ASKED)
    assert (made.limits, made.notes, made.asleep) == ({"a": 1}, {}, set())


def test_the_longest_idle_model_goes_at_once():
    cluster = snapshot(
        model("a", replica(0)), model("b", replica(1)), model("c"), nodes=[node(gpus=2)]
    )
    made = plan(cluster, a=Use(last_used=900), b=Use(last_used=800), c=ASKED)
    assert made.limits["b"] == 0 and made.limits.get("a", 1) == 1
    assert "'b', which is finishing" in made.notes["c"]


def evicted(cluster, after_s=0, **uses):
    limits = plan(cluster, after_s, **uses).limits
    running = {n: sum(r.is_serving for r in d.replicas) for n, d in cluster.deployments.items()}
    return {name: limit for name, limit in limits.items() if limit < running[name]}


def test_a_pause_between_requests_is_not_idleness():
    cluster = snapshot(model("a", replica(0)), model("b"))
    assert evicted(cluster, a=Use(last_used=NOW - 1), b=ASKED) == {}
    assert evicted(cluster, 2, a=Use(last_used=NOW - 1), b=ASKED) == {"a": 0}


def test_a_model_that_may_not_sleep_stays_and_the_waiter_asks_for_a_node():
    made = plan(snapshot(model("a", replica(0), min_replicas=1), model("b")), 600, b=ASKED)
    assert (made.limits, made.notes, made.asleep) == ({}, {}, set())


def test_a_busy_model_keeps_its_gpu_for_a_time_slice_that_begins_when_it_has_loaded():
    cluster = snapshot(model("a", replica(0)), model("b"))
    assert "ends within 1 s" in plan(cluster, 59, a=BUSY, b=ASKED).notes["b"]
    assert evicted(cluster, 59, a=BUSY, b=ASKED) == {}
    assert evicted(cluster, 60, a=BUSY, b=ASKED) == {"a": 0}
    late = snapshot(model("a", replica(0, ready_at=NOW + 50)), model("b"))
    assert evicted(late, 109, a=BUSY, b=ASKED) == {}
    loading = snapshot(model("a", replica(0, state="STARTING", ready_at=None)), model("b"))
    assert "still loading" in plan(loading, 600, b=ASKED).notes["b"]


def test_an_idle_model_goes_before_a_spare_replica_and_that_before_a_busy_model():
    def cluster(*models):
        return snapshot(*models, model("waiter"), nodes=[node(gpus=sum(m.target for m in models))])

    busy, wide = model("busy", replica(0)), model("wide", replica(1), replica(2), min_replicas=1)
    uses = {"busy": BUSY, "wide": BUSY, "waiter": ASKED}
    assert evicted(cluster(busy, wide, model("idle", replica(3))), 60, **uses) == {"idle": 0}
    assert evicted(cluster(busy, wide), 60, **uses) == {"wide": 1}


def test_a_gpu_that_is_being_freed_is_waited_for():
    draining = model("a", replica(0, state="STOPPING"))
    cluster = snapshot(
        draining, model("b", replica(1)), model("c", pending()), nodes=[node(gpus=2)]
    )
    assert evicted(cluster, c=ASKED) == {}
    assert "a" in plan(cluster, c=ASKED).asleep


def test_an_evicted_model_that_is_still_asked_for_goes_to_the_back_of_the_line():
    planner, uses = Planner(Timing()), dict.fromkeys("abc", ASKED)
    planner.plan(snapshot(model("a", replica(0)), model("b"), model("c")), {"c": ASKED}, NOW)
    planner.plan(snapshot(model("a", replica(0)), model("b"), model("c")), uses, NOW + 1)
    draining = snapshot(model("a", replica(0, state="STOPPING")), model("b"), model("c", pending()))
    made = planner.plan(draining, uses, NOW + 2)
    assert made.limits == {"a": 0, "b": 0}
    assert made.notes["a"] == made.notes["b"] == "It is in line for a GPU, after 'c'."
    made = planner.plan(snapshot(model("a"), model("b"), model("c", replica(0))), uses, NOW + 3)
    assert "after 'b'" in made.notes["a"]


def test_a_growing_model_cannot_take_the_gpu_that_was_freed_for_another():
    growing = model("wide", replica(1), pending(), min_replicas=1)
    cluster = snapshot(model("a", replica(0)), growing, model("c"), nodes=[node(gpus=2)])
    assert plan(cluster, wide=BUSY, c=ASKED).limits == {"a": 0, "wide": 1}
    assert plan(cluster, wide=BUSY).limits == {}


def test_fractions_are_freed_on_one_gpu():
    shares = {"a": (0, 100), "b": (1, 200), "c": (1, 300), "d": (0, 400)}
    halves = [model(name, replica(gpu), gpus=0.5) for name, (gpu, _) in shares.items()]
    uses = {name: Use(last_used=at) for name, (_, at) in shares.items()} | {"new": ASKED}
    for gpus, going in ((0.4, {"a"}), (0.6, {"b", "c"}), (2, set("abcd"))):
        cluster = snapshot(*halves, model("new", gpus=gpus), nodes=[node(gpus=2)])
        assert evicted(cluster, **uses).keys() == going


def test_several_gpus_are_freed_on_one_node():
    models = [model(name, replica(gpu, node=on)) for name, on, gpu in ("am0", "bn0", "cn1")]
    cluster = snapshot(*models, model("big", gpus=2), nodes=[node("m"), node("n", 2)])
    assert evicted(cluster, big=ASKED) == {"b": 0, "c": 0}


def test_no_one_goes_until_all_that_must_go_can():
    models = model("idle", replica(0)), model("busy", replica(1)), model("big", gpus=2)
    assert evicted(snapshot(*models, nodes=[node(gpus=2)]), 59, busy=BUSY, big=ASKED) == {}


def test_only_the_right_accelerator_is_freed():
    nodes = [node("l4", 2, "L4"), node("h100", 1, "H100")]
    models = model("a", replica(0, node="l4")), model("b", replica(0, node="h100"))
    uses = {"a": Use(last_used=1), "b": Use(last_used=900), "c": ASKED}
    assert evicted(snapshot(*models, model("c", accelerator="H100"), nodes=nodes), **uses) == {
        "b": 0
    }
    assert evicted(snapshot(*models, model("c", accelerator="B200"), nodes=nodes), **uses) == {}


def test_a_gpu_that_looks_free_but_is_never_given_is_someone_elses():
    cluster = snapshot(model("a", replica(0)), model("b", pending()), nodes=[node(gpus=2)])
    assert evicted(cluster, UNEXPLAINED_WAIT_S - 1, b=ASKED) == {}
    assert evicted(cluster, UNEXPLAINED_WAIT_S, b=ASKED) == {"a": 0}
    assert "a GPU that looks free" in plan(cluster, UNEXPLAINED_WAIT_S, b=ASKED).notes["b"]


def test_no_one_makes_way_for_a_model_that_has_failed_or_that_no_one_waits_for():
    assert (
        evicted(snapshot(model("a", replica(0)), model("b", status="DEPLOY_FAILED")), b=ASKED) == {}
    )
    assert evicted(snapshot(model("a", replica(0)), model("b", pending()))) == {}
