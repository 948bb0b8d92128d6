"""Describes a request in its trace. Serve continues the caller's trace, and spans each replica."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace

from beamsplit.admission.usage import UsageRecord

_tracer = trace.get_tracer("beamsplit")


@contextmanager
def trace_request(usage: UsageRecord) -> Iterator[None]:
    if not trace.get_current_span().is_recording():
        yield
        return
    started_ns = time.time_ns()
    # An exception's message may quote the request, so it stays out of the span.
    with _tracer.start_as_current_span(
        "request", start_time=started_ns, record_exception=False, set_status_on_exception=False
    ) as span:
        try:
            yield
        finally:
            _describe(span, usage, started_ns)


def _describe(span: trace.Span, usage: UsageRecord, started_ns: int) -> None:
    """Makes a span's attributes, under OpenTelemetry's names where it has one."""
    span.update_name(f"request {usage.model}".strip())
    span.set_attributes(
        {
            "beamsplit.request_id": usage.caller.request_id,
            "beamsplit.route": usage.endpoint,
            "beamsplit.team": usage.caller.team,
            "gen_ai.response.model": usage.model,
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
            "http.response.status_code": usage.status or 0,
        }
    )
    if usage.first_token_s is not None:
        span.add_event("first token", timestamp=started_ns + int(usage.first_token_s * 1e9))
    if error := usage.error:
        span.set_attribute("error.type", error.any_code)
        # By the conventions, a client's mistake is not the server's error.
        if error.status >= 500:
            span.set_status(trace.StatusCode.ERROR)
