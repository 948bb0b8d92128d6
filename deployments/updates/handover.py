"""The order in which old replicas give way to new ones. Serve updates all deployments at once.

An ingress calls only the replicas that speak its interface, and so share its tokenizer. When a
model's interface changes, the new ingress waits for the model's new replicas, and the model's last
old replica waits for the old ingress. A removed model's replicas wait in the same way.
"""

from collections.abc import Iterator, Mapping

from deployments.monitoring.gpus import GpuMap
from deployments.monitoring.survey import Deployment, Replica, Survey


def usable_replicas(deployment: Deployment, interface: str) -> list[Replica]:
    """Those that an ingress with this interface may call."""
    speaking = [replica for replica in deployment.replicas if replica.speaks(interface)]
    serving = [replica for replica in speaking if replica.is_serving]
    if serving or not deployment.has_left(interface):
        return serving
    return [replica for replica in speaking if replica.is_leaving and replica.report.ready_at]


def models_not_taken_over(survey: Survey, interfaces: Mapping[str, str]) -> list[str]:
    """The models that an old ingress can still serve better than a new one with `interfaces`."""
    if not any(replica.is_serving for replica in _old_ingresses(survey)):
        return []
    waited_for = []
    for name, interface in interfaces.items():
        speaking = [r.speaks(interface) for r in survey[name].replicas if r.is_serving]
        if speaking.count(False) > speaking.count(True):
            waited_for.append(name)
    return waited_for


def ingresses_that_need(survey: Survey, model: str, interface: str) -> list[Replica]:
    """Those that have nowhere else to send a request, when a replica with `interface` leaves."""
    deployment = survey[model]
    has_stand_in = any(r.is_serving and r.speaks(interface) for r in deployment.replicas)
    return _old_ingresses(survey) if deployment.has_left(interface) and not has_stand_in else []


def is_being_replaced(deployment: Deployment) -> bool:
    """As against starting for the first time, or failing to."""
    had_replicas = deployment.has_had_replicas or any(r.is_outdated for r in deployment.replicas)
    return deployment.status == "UPDATING" and had_replicas and not deployment.has_lost_new_replica


def is_surging(deployment: Deployment) -> bool:
    """Whether Serve is keeping an old replica until a new one runs."""
    kept = [replica for replica in deployment.replicas if replica.state != "STOPPING"]
    return len(kept) > deployment.target and any(replica.is_outdated for replica in kept)


def replicas_in_the_way(survey: Survey, now: float, wait_s: float) -> Iterator[Replica]:
    """Old replicas whose replacements have waited `wait_s` for room that only they can make."""
    gpus = GpuMap(survey)
    for name, deployment in survey.deployments.items():
        new = [replica for replica in deployment.replicas if replica.state == "STARTING"]
        old = sorted(
            (replica for replica in deployment.replicas if replica.is_outdated),
            key=lambda replica: replica.id,
        )
        if name in ("ingress", "media") or not (is_surging(deployment) and new):
            continue
        # They go one at a time, and no more go once a new one has failed.
        is_stalled = all(r.is_pending and now - r.created_at >= wait_s for r in new)
        if not is_stalled or deployment.has_lost_new_replica or any(r.is_leaving for r in old):
            continue
        # Where the GPUs suffice, only Serve can tell that something else is short.
        if gpus.room_for(deployment) and not deployment.is_slow_to_place:
            continue
        leaving = {replica.id for replica in survey.replicas if replica.is_leaving}
        for going in (*([replica] for replica in old), old):
            place = gpus.room_for(deployment, leaving | {replica.id for replica in going})
            if place and (near := [r for r in going if gpus.suits(r.node, deployment)]):
                yield next((r for r in near if r.node == place.node), near[0])
                break


def _old_ingresses(survey: Survey) -> list[Replica]:
    return [replica for replica in survey["ingress"].replicas if replica.is_outdated]
