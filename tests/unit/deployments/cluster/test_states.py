"""What /status says of a model that waits for a GPU."""

from tests.cluster.snapshots import describe_state, model, pending, replica, snapshot

WAKING = model("waking", pending(), status="UPSCALING")


def test_a_shortage_is_reported_only_for_a_replica_that_does_not_fit():
    full = describe_state(snapshot(WAKING, model("other", replica(0))), "waking", "interface")
    assert full.phase == "waiting_for_resources" and "needs 2, has 1" in full.detail
    freed = describe_state(snapshot(WAKING, model("other", pending())), "waking", "interface")
    assert (freed.phase, freed.detail) == ("loading", "")


def test_a_model_that_is_in_line_is_not_called_asleep():
    state = describe_state(snapshot(model("m"), notes={"m": "It is in line."}), "m", "interface")
    assert (state.state, state.phase) == ("starting", "waiting_for_resources")
    assert state.detail == "It is in line."
    assert state.is_on_its_way


def test_a_silent_replica_is_not_counted():
    cluster = snapshot(model("m", replica(0)))
    state = describe_state(cluster, "m", "interface", is_silent=lambda replica: True)
    assert (state.state, state.replicas, "stopped answering" in state.detail) == (
        "starting",
        0,
        True,
    )
