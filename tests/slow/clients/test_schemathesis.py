"""Requests generated from the server's own OpenAPI document never get a 5xx."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from beamsplit.api.openapi import EXAMPLES

schemathesis = pytest.importorskip("schemathesis")

CASES = settings(max_examples=60, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
MODES = list(schemathesis.GenerationMode)


@pytest.fixture(scope="module")
def schema(endpoint):
    schema = schemathesis.openapi.from_url(f"{endpoint.url}/openapi.json")
    # Otherwise half of the bad requests have only a bad key, and get no further.
    schema.config.generation.update(with_security_parameters=False)
    return schema


def status_of(case, endpoint):
    if isinstance(case.body, dict):
        # Only the scripted engine is quick enough, and it counts for as long as it is let.
        stop = "stop_sequences" if case.path.startswith("/v1/messages") else "stop"
        case.body = {**case.body, "model": "scripted", stop: [" ", "0"]}
    checks = schemathesis.checks
    key = {"Authorization": f"Bearer {endpoint.key}"}
    response = case.call(base_url=endpoint.url, headers=key, timeout=120)
    assert response.status_code != 401
    assert b'"server_error"' not in response.content, case.as_curl_command()
    case.validate_response(
        response,
        checks=[
            checks.not_a_server_error,
            checks.status_code_conformance,
            checks.content_type_conformance,
            checks.response_schema_conformance,
        ],
    )
    return response.status_code


def test_no_generated_request_gets_a_5xx(schema, endpoint):
    operations = [result.ok() for result in schema.get_all_operations()]
    assert {operation.path for operation in operations} > EXAMPLES.keys()
    for operation in operations:

        @CASES
        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in MODES]))
        def holds(case):
            status_of(case, endpoint)

        holds()


# tests/slow/retrieval does the same for the routes that need other models.
@pytest.mark.parametrize("path", [p for p in EXAMPLES if not p.endswith(("embeddings", "rerank"))])
def test_nor_does_a_working_request_with_one_generated_field(schema, endpoint, path):
    """A wholly generated body is mostly refused early, so these go further in."""
    operation, statuses = schema[path]["POST"], Counter()

    @settings(CASES, max_examples=20)
    @given(operation.as_strategy(), st.sampled_from(list(EXAMPLES[path].values())))
    def holds(case, example):
        for field, value in case.body.items():
            body = {**example, "max_tokens": 4, field: value}
            statuses[status_of(operation.Case(body=body), endpoint)] += 1

    holds()
    assert statuses[200] >= 20
