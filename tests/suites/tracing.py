"""A caller's trace goes on through the graph. Needs `collector`, and `endpoint` with `llava`."""

import secrets

from tests.pictures import asking, image_part, scene
from tests.servers import KEY, eventually
from tests.support.collector import attributes


def traced_chat(endpoint, **fields):
    trace_id, parent = secrets.token_hex(16), secrets.token_hex(8)
    body = {"model": "llava", "messages": asking("xyzzy", image_part(scene(7))), "max_tokens": 3}
    headers = {"traceparent": f"00-{trace_id}-{parent}-01"}
    return endpoint.send("/v1/chat/completions", body | fields, headers), trace_id, parent


class TracingContract:
    def test_a_trace_goes_on_through_ingress_media_and_model(self, endpoint, collector):
        answer, trace_id, parent = traced_chat(
            endpoint, stream=True, stream_options={"include_usage": True}
        )
        usage = answer.events[-2]["usage"]

        def lineage(name):
            """The names from that span up to the caller's, once all of them have arrived."""
            spans = {span.span_id.hex(): span for span in collector.trace(trace_id)}
            at, names = next((i for i, span in spans.items() if name in span.name), None), []
            while span := spans.get(at):
                at, names = span.parent_span_id.hex(), [*names, span.name]
            return names if at == parent else []

        for replica in ("media prepare", "llava reply"):
            assert "request llava" in eventually(lambda name=replica: lineage(name), 30, replica)
        (request,) = (span for span in collector.trace(trace_id) if span.name == "request llava")
        described = attributes(request)
        assert described["gen_ai.usage.input_tokens"] == usage["prompt_tokens"]
        assert described["gen_ai.usage.output_tokens"] == usage["completion_tokens"]
        assert described["beamsplit.request_id"] == answer.headers["x-request-id"]
        (first_token,) = request.events
        assert request.start_time_unix_nano < first_token.time_unix_nano
        assert first_token.time_unix_nano < request.end_time_unix_nano
        assert collector.services == {"beamsplit"}

    def test_a_span_names_an_error_but_quotes_no_request(self, endpoint, collector):
        answer, trace_id, _ = traced_chat(endpoint, temperature="xyzzy")
        assert "xyzzy" in answer.error["message"]
        (request,) = eventually(
            lambda: [span for span in collector.trace(trace_id) if span.name == "request"], 30
        )
        assert attributes(request)["error.type"] == "invalid_request"
        sent = b"".join(span.SerializeToString() for span in collector.spans)
        assert b"xyzzy" not in sent
        assert KEY.encode() not in sent
