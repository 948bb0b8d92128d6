"""Writes one line of JSON for each request. docs/monitoring.md lists its fields."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opentelemetry import trace

from beamsplit.pipeline.request import Exchange

logger = logging.getLogger("beamsplit.requests")

LONGEST_TEXT = 200

_current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


@contextmanager
def logged(exchange: Exchange) -> Iterator[None]:
    token = _current.set(exchange)
    try:
        yield
    finally:
        _current.reset(token)
        # Probes and the console read all day, so a GET is logged only when it fails.
        is_poll = exchange.route.startswith("GET ") and (exchange.status or 0) < 400
        if not is_poll and logger.isEnabledFor(logging.INFO):
            logger.info("request %s", json.dumps(summary(exchange)))


def record_replica(replica: str, queue_s: float | None = None) -> None:
    """The transport calls this when a model's replica takes work for the current request."""
    if exchange := _current.get():
        if replica not in exchange.replicas:
            exchange.replicas.append(replica)
        if exchange.queue_s is None:
            exchange.queue_s = queue_s and queue_s + exchange.fair_wait_s


def summary(exchange: Exchange) -> dict[str, object]:
    """An error is given by its code alone, since its message may quote the request."""
    error, span = exchange.error, trace.get_current_span().get_span_context()
    return {
        "id": exchange.request_id[:LONGEST_TEXT],
        "route": exchange.route[:LONGEST_TEXT],
        "team": exchange.team or None,
        "model": exchange.model or None,
        "replicas": exchange.replicas,
        "prompt_tokens": exchange.prompt_tokens,
        "completion_tokens": exchange.completion_tokens,
        "queue_s": _rounded(exchange.queue_s),
        "first_token_s": _rounded(exchange.first_token_s),
        "total_s": _rounded(time.monotonic() - exchange.arrived),
        "status": exchange.status,
        "error": error and error.any_code,
        "trace_id": trace.format_trace_id(span.trace_id) if span.trace_flags.sampled else None,
    }


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 4)
