"""Serve options that every deployment sets, because Serve's defaults suit short requests."""

from typing import Any

from beamsplit.settings import Resources, Settings
from deployments.transport.prefix_router import PrefixRouter
from deployments.transport.router import AffinityRouter

# A tier grows when its replicas are this full, so that a new one is up before they are full.
TARGET_LOAD = 0.6
MAX_BACKOFF_S = 0.1
# Serve replaces a replica after three failed checks. The ingress stops using a silent one sooner,
# since that is easily undone and a restart is not.
HEALTH_CHECKS = {"health_check_period_s": 5, "health_check_timeout_s": 10}
# How often a model's replica tells every router its latest prompts.
REPORT_PERIOD_S = 1
# Serve pickles by value whatever is defined in the module that a router's path names. Named through
# this module, a router travels by name, and an ingress that is being upgraded keeps its own class.
MEDIA_ROUTER = {"request_router_class": f"{__name__}.{AffinityRouter.__name__}"}
MODEL_ROUTER = {
    "request_router_class": f"{__name__}.{PrefixRouter.__name__}",
    "request_routing_stats_period_s": REPORT_PERIOD_S,
}


def choose_target(capacity: int) -> int:
    return max(1, int(capacity * TARGET_LOAD))


def build_common_options(settings: Settings, resources: Resources, capacity: int) -> dict[str, Any]:
    """Returns the options of any deployment. `capacity` is how many requests a replica takes."""
    actor: dict[str, Any] = {"num_cpus": resources.cpus}
    if resources.memory_bytes:
        actor["memory"] = resources.memory_bytes
    if resources.node_labels:
        actor["label_selector"] = resources.node_labels
    return {
        "ray_actor_options": actor,
        "max_ongoing_requests": capacity,
        "autoscaling_config": {"target_ongoing_requests": choose_target(capacity)},
        "graceful_shutdown_timeout_s": settings.longest_stream_s,
        "graceful_shutdown_wait_loop_s": 0.5,
    }


def build_worker_options(
    settings: Settings, resources: Resources, capacity: int, queue: int, router: dict[str, Any]
) -> dict[str, Any]:
    """Returns the options of a tier behind the ingress. `queue` is for each ingress replica."""
    return build_common_options(settings, resources, capacity) | {
        **HEALTH_CHECKS,
        "max_queued_requests": queue,
        "request_router_config": router | {"max_backoff_s": MAX_BACKOFF_S},
        "logging_config": {"enable_access_log": False},
    }
