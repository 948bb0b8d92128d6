"""Scales a model on its engine's queued tokens and KV-cache use, as well as on its requests.

Serve sends this module to its controller, which may not have Beamsplit, so it imports none of it.
"""

from statistics import fmean
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from ray.serve.autoscaling_policy import replica_queue_length_autoscaling_policy
from ray.serve.config import AutoscalingContext

POLICY = "deployments.autoscaling:EngineLoadPolicy"


class Targets(BaseModel):
    """A policy's `policy_kwargs`: the mean load that one replica should carry."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    target_queued_tokens: Annotated[float, Field(gt=0)] = 16_384
    target_kv_cache_usage: Annotated[float, Field(gt=0, lt=1)] = 0.8
    target_slot_usage: Annotated[float, Field(gt=0)] | None = None
    """Requests as a share of the engine's own slots, in place of `target_ongoing_requests`."""


class EngineLoadPolicy:
    """Asks for enough replicas to meet every target. Serve then applies the delays and bounds."""

    def __init__(self, **targets: float) -> None:
        self._targets = Targets(**targets)

    def __call__(self, context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
        for_requests, state = replica_queue_length_autoscaling_policy(context)
        loads = context.aggregated_metrics or {}
        if (share := self._targets.target_slot_usage) and context.current_num_replicas:
            if not (slots := list(loads.get("slots", {}).values())):
                # No replica has reported yet.
                return context.target_num_replicas, state
            for_requests = context.total_num_requests / (share * fmean(slots))
        for_engines = max(
            sum(loads.get("queued_tokens", {}).values()) / self._targets.target_queued_tokens,
            sum(loads.get("kv_cache_usage", {}).values()) / self._targets.target_kv_cache_usage,
        )
        # A request runs on one replica however long it is, so more replicas than that would idle.
        return max(for_requests, min(for_engines, context.total_num_requests)), state
