"""The order in which old replicas give way to new ones."""

from dataclasses import replace

from deployments.cluster import handover
from deployments.cluster.states import NO_SPARE, REPLACING
from tests.cluster.snapshots import describe_state, model, node, pending, replica, snapshot

OLD_INGRESS = model("ingress", replica(old=True), gpus=0)


def old(*gpus, **fields):
    return replica(*gpus, old=True, interface="old", **fields)


def new(*gpus, **fields):
    return replica(*gpus, interface="new", **fields)


def changing(*replicas, target=1, **fields):
    return model("m", *replicas, interface="new", target=target, status="UPDATING", **fields)


def test_a_new_ingress_waits_until_half_the_replicas_speak_its_interface():
    def waits(*replicas, ingress=OLD_INGRESS):
        return handover.find_models_not_taken_over(
            snapshot(ingress, changing(*replicas)), {"m": "new"}
        )

    assert waits(old(), new(state="STARTING")) == waits(old(), old(), new()) == ["m"]
    assert not waits(old(), new())
    assert not waits(old(state="STOPPING"), pending())
    assert not waits(old(is_dismissed=True), pending())
    assert not waits(old(), ingress=model("ingress", replica(old=True, state="STOPPING")))


def test_only_the_last_replica_of_a_changed_or_removed_model_waits_for_the_old_ingress():
    def is_needed(*models, interface="old"):
        return bool(
            handover.find_dependent_ingresses(snapshot(OLD_INGRESS, *models), "m", interface)
        )

    assert is_needed(changing(old(state="STOPPING"), new()))
    assert is_needed()
    assert not is_needed(changing(old(state="STOPPING"), old()))
    assert not is_needed(changing(new(state="STOPPING")), interface="new")


def test_each_ingress_counts_only_the_replicas_that_it_may_call():
    cluster = snapshot(changing(old(0, state="STOPPING", max_model_len=5), pending()))
    as_old, as_new = (describe_state(cluster, "m", interface) for interface in ("old", "new"))
    assert (as_old.state, as_old.replicas, as_old.max_model_len) == ("ready", 1, 5)
    assert (as_new.state, as_new.detail, as_new.max_model_len) == ("starting", REPLACING, None)


def test_a_replicas_failed_adapters_reach_the_status():
    cluster = snapshot(changing(new(0, failed_adapters={"sql": "Its rank is too high."})))
    assert describe_state(cluster, "m", "new").of_adapter("sql").state == "failed"


def in_the_way(deployment, gpus=1, now=20):
    cluster = snapshot(deployment, nodes=[node(gpus=gpus)])
    return list(handover.find_replicas_to_dismiss(cluster, now, wait_s=20))


def test_an_old_replica_makes_way_when_no_gpu_has_come():
    deployment = changing(old(0), pending())
    assert in_the_way(deployment) == [deployment.replicas[0]]
    assert describe_state(snapshot(deployment), "m", "old").detail.startswith(NO_SPARE)
    assert not in_the_way(deployment, now=19)
    assert not in_the_way(deployment, gpus=2)
    assert in_the_way(changing(old(0), pending(), message="slow to be scheduled"), gpus=2)


def test_old_replicas_go_one_at_a_time_and_not_after_a_new_one_has_failed():
    assert len(in_the_way(changing(old(0), old(1), pending(), target=2), 2)) == 1
    assert not in_the_way(changing(old(0, is_dismissed=True), old(1), pending(), target=2), 2)
    assert not in_the_way(changing(old(0), new(1, state="STARTING"), pending(), target=2), 2)
    assert not in_the_way(changing(old(0), pending(), has_lost_new_replica=True))


def test_a_replica_stays_if_its_leaving_would_not_help():
    assert not in_the_way(changing(old(0), pending(), gpus=2))
    assert not in_the_way(changing(old(0), pending(), accelerator="H100"))


def test_a_model_that_is_only_growing_loses_no_replica():
    assert not in_the_way(changing(old(0), pending(), target=2))


def test_a_model_is_on_its_way_to_a_new_ingress_until_a_start_fails():
    cluster = snapshot(changing(old(0, state="STOPPING"), pending()))
    assert describe_state(cluster, "m", "new").is_on_its_way
    failed = describe_state(replace(cluster, failures={"m": "No such file."}), "m", "new")
    assert (failed.is_on_its_way, failed.last_failure) == (False, "No such file.")


def test_a_removed_model_is_unservable_once_its_last_replica_has_ended():
    draining = describe_state(snapshot(), "m", "old", count_callable=lambda model: 1)
    assert (draining.state, draining.is_unservable) == ("ready", False)
    assert describe_state(snapshot(), "m", "old").is_unservable
