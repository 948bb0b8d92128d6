"""Reads how full each model's queue is at this ingress."""

from collections.abc import Mapping

from beamsplit.pipeline.places import Queue
from deployments.ray_internals import router_load
from deployments.transport.handles import Handle


def queue_of(handles: Mapping[str, Handle], model: str) -> Queue | None:
    """By the deployment's live settings, which a config's `deployments` may have changed."""
    config, waiting, replicas = router_load(handles[model])
    if config is None or config.max_queued_requests < 0:
        return None
    # A model that is asleep will have a replica.
    slots = max(replicas, 1) * config.max_ongoing_requests
    return Queue(waiting, config.max_queued_requests, slots)
