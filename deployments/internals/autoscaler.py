"""Overrides what Serve does with a policy's decision, by editing the context that it passed in."""

from ray.serve.config import AutoscalingContext

AT_ONCE = {"downscale_delay_s": 0, "downscale_to_zero_delay_s": 0, "downscaling_factor": 1}


def skip_downscale_delays(context: AutoscalingContext) -> None:
    """Has this decision apply at once. Serve otherwise delays and damps a policy's answer."""
    assert context.config
    context.config = context.config.model_copy(update=AT_ONCE)


def hide_requests(context: AutoscalingContext) -> None:
    """Keeps Serve from starting a first replica for queued requests, whatever the policy says."""
    context.total_num_requests = 0
