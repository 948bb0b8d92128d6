"""Decides whether a model that keeps failing to start holds up the application.

A RayService takes traffic, and moves it to an upgraded cluster, only when Serve calls the whole
application RUNNING. One broken model must not prevent that. An image on which no model starts must.
"""

from collections.abc import Iterator

from deployments.cluster.snapshot import Deployment, Snapshot


def find_statuses_to_change(snapshot: Snapshot) -> Iterator[tuple[Deployment, bool]]:
    """Yields each failing model whose status is wrong, and whether it should hold up the rest."""
    for model in snapshot.models:
        if model.is_deploying and model.failure and model.failure.is_lasting:
            is_blocking = _is_blocking(snapshot, model)
            if not (is_blocking and model.status == "DEPLOY_FAILED"):
                yield model, is_blocking


def _is_blocking(snapshot: Snapshot, model: Deployment) -> bool:
    # Its old replicas serve on, and so does the ingress that suits them: the update has failed.
    if any(replica.is_serving and replica.is_outdated for replica in model.replicas):
        return True
    if any(replica.is_serving for each in snapshot.models for replica in each.replicas):
        return False
    # No model serves, so blame the image, unless another is asleep and this one is misconfigured.
    has_sleeper = any(not (each.target or each.failure) for each in snapshot.models)
    return not (has_sleeper and model.failure and model.failure.is_mistake)
