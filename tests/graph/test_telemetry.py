"""The request log and the traces of a running graph."""

import json
import re

from tests.graph.test_serving import logs
from tests.servers import eventually
from tests.suites.tracing import TracingContract, traced_chat


class TestTracing(TracingContract):
    pass


def test_a_requests_line_names_its_replica_and_its_trace(endpoint):
    answer, trace_id, _ = traced_chat(endpoint)
    pattern = rf'request (\{{"id": "{answer.headers["x-request-id"]}".*)'
    line = json.loads(eventually(lambda: re.search(pattern, logs(endpoint)))[1])
    (replica,) = line["replicas"]
    assert f"llava {replica}" in logs(endpoint)
    assert line["trace_id"] == trace_id
    assert 0 < line["queue_s"] < line["total_s"]
