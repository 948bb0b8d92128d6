"""A client whose base URL is a little wrong is told the right path."""

import re

import pytest

from tests.inprocess import serving
from tests.scripted import scripted_model


@pytest.fixture(scope="module")
def server():
    with serving({"models": [scripted_model()]}) as endpoint:
        yield endpoint


@pytest.mark.parametrize(
    ("path", "body", "meant"),
    [
        ("/chat/completions", {}, "/v1/chat/completions"),
        ("/completions", {}, "/v1/completions"),
        ("/responses", {}, "/v1/responses"),
        ("/v1/v1/chat/completions", {}, "/v1/chat/completions"),
        ("/api/v1/models", None, "/v1/models"),
        ("/models/org/name", None, "/v1/models/org/name"),
        ("/v1/tokenize", {}, "/tokenize"),
        ("/v1/health", None, "/health"),
        ("/v1/nothing", {}, None),
    ],
)
def test_a_404_names_the_path_that_was_meant(server, path, body, meant):
    answer = server.send(path, body)
    assert answer.status == 404
    assert re.findall(r"Did you mean '(.*)'\?", answer.error["message"]) == [meant] * bool(meant)
