"""The order in which old replicas give way to new ones. Serve updates all deployments at once.

An ingress calls only the replicas that match its interface, and so share its tokenizer. When a
model's interface changes, the new ingress waits for the model's new replicas, and the model's last
old replica waits for the old ingress. A removed model's replicas wait in the same way.
"""

from collections.abc import Iterator, Mapping

from deployments.cluster.gpus import GpuMap
from deployments.cluster.snapshot import Deployment, Replica, Snapshot


def find_usable_replicas(deployment: Deployment, interface: str) -> list[Replica]:
    """Returns the replicas that an ingress with this interface may call."""
    matching = [replica for replica in deployment.replicas if replica.matches(interface)]
    serving = [replica for replica in matching if replica.is_serving]
    if serving or not deployment.has_dropped(interface):
        return serving
    return [replica for replica in matching if replica.is_leaving and replica.report.ready_at]


def find_models_not_taken_over(snapshot: Snapshot, interfaces: Mapping[str, str]) -> list[str]:
    """Returns the models that an old ingress still serves better than one with `interfaces`."""
    if not any(replica.is_serving for replica in _list_old_ingresses(snapshot)):
        return []
    waited_for = []
    for name, interface in interfaces.items():
        matching = [r.matches(interface) for r in snapshot[name].replicas if r.is_serving]
        if matching.count(False) > matching.count(True):
            waited_for.append(name)
    return waited_for


def find_dependent_ingresses(snapshot: Snapshot, model: str, interface: str) -> list[Replica]:
    """Returns the ingresses that lose the model if its replica with `interface` leaves."""
    deployment = snapshot[model]
    has_stand_in = any(r.is_serving and r.matches(interface) for r in deployment.replicas)
    return (
        _list_old_ingresses(snapshot)
        if deployment.has_dropped(interface) and not has_stand_in
        else []
    )


def is_being_replaced(deployment: Deployment) -> bool:
    """Whether an update is replacing its replicas, and no new one has failed."""
    had_replicas = deployment.has_had_replicas or any(r.is_outdated for r in deployment.replicas)
    return deployment.status == "UPDATING" and had_replicas and not deployment.has_lost_new_replica


def is_surging(deployment: Deployment) -> bool:
    """Whether Serve is keeping an old replica until a new one runs."""
    kept = [replica for replica in deployment.replicas if replica.state != "STOPPING"]
    return len(kept) > deployment.target and any(replica.is_outdated for replica in kept)


def find_replicas_to_dismiss(snapshot: Snapshot, now: float, wait_s: float) -> Iterator[Replica]:
    """Yields the old replicas whose replacements have waited `wait_s` for what they hold."""
    gpus = GpuMap(snapshot)
    for name, deployment in snapshot.deployments.items():
        new = deployment.starting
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
        # If a GPU is free, wait until Serve says that the replica lacks something else.
        if gpus.find_place(deployment) and not deployment.is_slow_to_place:
            continue
        for going in (*([replica] for replica in old), old):
            place = gpus.find_place(
                deployment, snapshot.leaving | {replica.id for replica in going}
            )
            if place and (near := [r for r in going if gpus.suits(r.node, deployment)]):
                yield next((r for r in near if r.node in place), near[0])
                break


def _list_old_ingresses(snapshot: Snapshot) -> list[Replica]:
    return [replica for replica in snapshot["ingress"].replicas if replica.is_outdated]
