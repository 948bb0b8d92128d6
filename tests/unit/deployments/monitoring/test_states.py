"""What /status says of a model that waits for a GPU."""

from deployments.monitoring.states import state_of
from tests.cluster.surveys import model, pending, replica, survey

WAKING = model("waking", pending(), status="UPSCALING")


def test_a_shortage_is_reported_only_for_a_replica_that_has_no_room():
    full = state_of(survey(WAKING, model("other", replica(0))), "waking", "interface")
    assert full.phase == "waiting_for_resources" and "needs 2, has 1" in full.detail
    freed = state_of(survey(WAKING, model("other", pending())), "waking", "interface")
    assert (freed.phase, freed.detail) == ("loading", "")


def test_a_model_that_is_in_line_is_not_called_asleep():
    state = state_of(survey(model("m")), "m", "interface", turn="It is in line.")
    assert (state.state, state.phase) == ("starting", "waiting_for_resources")
    assert state.detail == "It is in line."
