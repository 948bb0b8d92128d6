"""Reads how full each model's queue is at this ingress."""

import sys
from collections.abc import Mapping
from functools import partial

from beamsplit.pipeline.backend import Queue
from deployments.ray_internals import count_held_calls, router_load, routes_to_any
from deployments.transport.handles import Handle


def queue_of(handles: Mapping[str, Handle], model: str) -> Queue | None:
    """By the deployment's live settings, which a config's `deployments` may have changed."""
    config, waiting, replicas = router_load(handle := handles[model])
    if config is None:
        return None
    limit = sys.maxsize if config.max_queued_requests < 0 else config.max_queued_requests
    # A model that is asleep will have a replica.
    slots = max(replicas, 1) * config.max_ongoing_requests
    return Queue(
        waiting, limit, slots, partial(count_held_calls, handle), partial(routes_to_any, handle)
    )
