"""Writes one line of JSON for each request. docs/monitoring.md lists its fields."""

import json
import logging
import time

from opentelemetry import trace

from beamsplit.admission.usage import UsageRecord

logger = logging.getLogger("beamsplit.requests")

LONGEST_TEXT = 200


def log_request(usage: UsageRecord) -> None:
    """Logs an error by its code alone, since its message may quote the request."""
    # Probes and the console read all day, so a GET is logged only when it fails.
    is_poll = usage.endpoint.startswith("GET ") and (usage.status or 0) < 400
    if is_poll or not logger.isEnabledFor(logging.INFO):
        return
    span = trace.get_current_span().get_span_context()
    line = {
        "id": usage.caller.request_id[:LONGEST_TEXT],
        "route": usage.endpoint[:LONGEST_TEXT],
        "team": usage.caller.team or None,
        "model": usage.model or None,
        "replicas": usage.replicas,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "queue_s": _round(usage.queue_s),
        "first_token_s": _round(usage.first_token_s),
        "total_s": _round(time.monotonic() - usage.arrived),
        "status": usage.status,
        "error": usage.error and usage.error.any_code,
        "trace_id": trace.format_trace_id(span.trace_id) if span.trace_flags.sampled else None,
    }
    logger.info("request %s", json.dumps(line))


def _round(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 4)
