"""What follows from a failed start: the model's state, its GPU, and the application's status."""

import traceback

import pytest

from beamsplit.errors import ConfigError
from beamsplit.hub import LikelyMistake
from deployments.cluster.failed_starts import find_statuses_to_change
from deployments.cluster.records import FailedStart, Use
from deployments.sharing.planner import Planner, Timing
from tests.cluster.snapshots import describe_state, model, pending, replica, snapshot

OUT_OF_MEMORY = RuntimeError("CUDA out of memory")
WORKING = model("working", replica(0))
LOADING = model("loading", replica(0, state="STARTING", ready_at=None))
ASLEEP = model("asleep")


def failing(*replicas, error=OUT_OF_MEMORY, count=3, status="UPDATING", **fields):
    message = error if isinstance(error, str) else "".join(traceback.format_exception(error))
    fields = {"target": 1, "next_try_s": 7.5, "is_deploying": True} | fields
    failure = FailedStart(count=count, message=message)
    return model("m", *replicas, status=status, failure=failure, **fields)


def state_of(deployment):
    return describe_state(snapshot(deployment), "m", "interface")


def test_callers_wait_out_two_failures_and_are_refused_after_the_third():
    assert [state_of(failing(count=n)).state for n in (1, 2, 3)] == [
        "starting",
        "starting",
        "failed",
    ]
    state = state_of(failing())
    assert (state.last_failure, state.next_try_s) == ("RuntimeError: CUDA out of memory", 8)
    assert state.detail == "RuntimeError: CUDA out of memory. It will be tried again in 8 s."


@pytest.mark.parametrize("kind", [ConfigError, LikelyMistake])
def test_a_mistake_is_a_failure_at_once(kind):
    state = state_of(failing(error=kind("no such engine"), count=1))
    assert (state.state, state.last_failure) == ("failed", "no such engine")


def test_a_process_that_died_is_explained_by_its_last_words_if_it_had_any():
    died = failing(error="ActorDiedError()")
    assert "process died" in state_of(died).last_failure
    cluster = snapshot(died, failures={"m": "A follower was lost."})
    assert describe_state(cluster, "m", "interface").last_failure == "A follower was lost."


def test_during_a_try_callers_wait_for_it():
    trying = replica(0, state="STARTING", ready_at=None)
    state = state_of(failing(trying, status="DEPLOY_FAILED", next_try_s=0))
    assert (state.state, state.next_try_s) == ("starting", None)
    assert "out of memory" in state.last_failure


def test_a_model_with_one_working_replica_is_ready_and_says_why_it_has_no_more():
    state = state_of(failing(replica(0), target=2))
    assert (state.state, state.replicas, state.next_try_s) == ("ready", 1, 8)


def test_a_model_that_went_to_sleep_after_failing_can_be_woken():
    assert state_of(failing(status="HEALTHY", count=1)).state == "starting"
    assert state_of(failing(status="HEALTHY", target=0, next_try_s=0)).state == "asleep"


@pytest.mark.parametrize(("next_try_s", "limits"), [(5, {}), (0, {"working": 0})])
def test_nobody_gives_up_a_gpu_for_a_model_until_its_next_try(next_try_s, limits):
    cluster = snapshot(failing(next_try_s=next_try_s), WORKING)
    assert Planner(Timing()).plan(cluster, {"m": Use(is_awaited=True)}, 100).limits == limits


@pytest.mark.parametrize(
    ("models", "is_blocking"),
    [
        pytest.param([failing(), WORKING], [False], id="beside one that works"),
        pytest.param([failing(status="DEPLOY_FAILED"), WORKING], [False], id="which came later"),
        pytest.param([failing(replica(0), target=2)], [False], id="on one GPU of two"),
        pytest.param([failing(error=ConfigError("x")), ASLEEP], [False], id="by its own mistake"),
        pytest.param([failing(), ASLEEP], [True], id="perhaps by the image's fault"),
        pytest.param([failing(), LOADING], [True], id="while no other has loaded"),
        pytest.param([failing()], [True], id="alone"),
        pytest.param([failing(replica(0, old=True)), WORKING], [True], id="in an update"),
        pytest.param([failing(status="DEPLOY_FAILED")], [], id="already marked"),
        pytest.param([failing(count=2), WORKING], [], id="only twice"),
        pytest.param([failing(is_deploying=False), WORKING], [], id="holding nothing up"),
    ],
)
def test_whether_a_failing_model_holds_up_the_application(models, is_blocking):
    assert [blocks for _, blocks in find_statuses_to_change(snapshot(*models))] == is_blocking


def test_replies_that_were_handed_over_wait_for_the_replica_that_is_coming():
    assert state_of(model("m", pending(), awaits_successor=True)).is_on_its_way
    assert not state_of(model("m", pending())).is_on_its_way
    assert not state_of(failing(awaits_successor=True)).is_on_its_way
