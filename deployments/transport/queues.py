"""Reads how full each model's queue is at this ingress."""

import sys
from collections.abc import Mapping
from functools import partial

from beamsplit.admission.states import Queue
from deployments.internals.routers import count_held_calls, read_router_load, routes_to_any
from deployments.transport.handles import Handle
from deployments.transport.prefix_router import has_vacancy
from deployments.transport.slots import ASSUMED_SLOTS, ENGINE_CHOOSES, choose_queue_length


def read_queue(handles: Mapping[str, Handle], model: str) -> Queue | None:
    """Reads the queue by the live settings, which a config's `deployments` may have changed."""
    config, waiting, replicas = read_router_load(handle := handles[model])
    if config is None:
        return None
    # A model that is asleep will have a replica.
    most = config.max_ongoing_requests
    slots = [replica.max_ongoing_requests for replica in replicas] or [
        ASSUMED_SLOTS if most == ENGINE_CHOOSES else most
    ]
    limit = config.max_queued_requests
    if limit < 0:
        limit = sys.maxsize
    elif limit == choose_queue_length(ENGINE_CHOOSES):
        limit = choose_queue_length(max(slots))
    count_held, routes = partial(count_held_calls, handle), partial(routes_to_any, handle)
    return Queue(waiting, limit, sum(slots), count_held, routes, partial(has_vacancy, model))
