"""Requests generated from the OpenAPI document, against models that can answer them."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from beamsplit.api.openapi import EXAMPLES
from tests.inprocess import serving
from tests.support.tiny_retrieval import on_transformers, tiny_embedder, tiny_reranker


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = [
        on_transformers("embed", tiny_embedder(tmp_path_factory.mktemp("embed"))),
        on_transformers("rerank", tiny_reranker(tmp_path_factory.mktemp("rerank"))),
    ]
    with serving({"models": models, "media": {"fetch": {"enabled": False}}}) as endpoint:
        yield endpoint


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank"])
def test_no_generated_request_or_field_gets_a_5xx(server, path):
    operation = schemathesis.openapi.from_dict(server.send("/openapi.json").json)[path]["POST"]
    (example,), statuses = EXAMPLES[path].values(), Counter()

    @settings(max_examples=40, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(operation.as_strategy())
    def holds(case):
        for fields in ({**case.body, "model": "auto"}, *({k: v} for k, v in case.body.items())):
            answer = server.send(path, {**example, **fields})
            assert answer.status < 500, answer.text
            statuses[answer.status] += 1

    holds()
    assert statuses[200] >= 20
