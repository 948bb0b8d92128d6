"""Sends Serve's spans, and Beamsplit's, to an OpenTelemetry collector."""

import os

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import BatchSpanProcessor


def otlp() -> list[SpanProcessor]:
    """For RAY_SERVE_TRACING_EXPORTER_IMPORT_PATH. The standard OTEL_* variables configure it."""
    # Serve makes the tracer next, and has no setting for the service's name.
    os.environ.setdefault("OTEL_SERVICE_NAME", "beamsplit")
    return [BatchSpanProcessor(OTLPSpanExporter())]
