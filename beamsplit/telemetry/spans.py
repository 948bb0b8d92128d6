"""Describes a request in its trace. Serve continues the caller's trace, and spans each replica."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace

from beamsplit.pipeline.request import Exchange

_tracer = trace.get_tracer("beamsplit")


@contextmanager
def traced(exchange: Exchange) -> Iterator[None]:
    if not trace.get_current_span().is_recording():
        yield
        return
    started_ns = time.time_ns()
    with _tracer.start_as_current_span("request", start_time=started_ns) as span:
        try:
            yield
        finally:
            _describe(span, exchange, started_ns)


def _describe(span: trace.Span, exchange: Exchange, started_ns: int) -> None:
    """The names are OpenTelemetry's conventions, where it has one."""
    span.update_name(f"request {exchange.model}".strip())
    span.set_attributes(
        {
            "beamsplit.request_id": exchange.request_id,
            "beamsplit.route": exchange.route,
            "beamsplit.team": exchange.team,
            "gen_ai.response.model": exchange.model,
            "gen_ai.usage.input_tokens": exchange.prompt_tokens,
            "gen_ai.usage.output_tokens": exchange.completion_tokens,
            "http.response.status_code": exchange.status or 0,
        }
    )
    if exchange.first_token_s is not None:
        span.add_event("first token", timestamp=started_ns + int(exchange.first_token_s * 1e9))
    if error := exchange.error:
        span.set_attribute("error.type", error.any_code)
        # By the conventions, a client's mistake is not the server's error.
        if error.status >= 500:
            span.set_status(trace.StatusCode.ERROR)
