"""One line for each request, with no prompt, reply or key in it."""

import json
import logging

import pytest

from tests.inprocess import serving
from tests.scripted import say, scripted_model
from tests.servers import KEY, eventually


@pytest.fixture(scope="module")
def server():
    with serving({"models": [scripted_model(engine_args={"delay_s": 0.002})]}) as endpoint:
        yield endpoint


@pytest.fixture
def line(caplog):
    caplog.set_level(logging.INFO, "beamsplit.requests")

    def only_line():
        (text,) = eventually(lambda: caplog.messages)
        assert text.isascii() and text.isprintable()
        assert "xyzzy" not in text and KEY not in text
        return json.loads(text.removeprefix("request "))

    return only_line


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_has_the_usage_that_the_client_got(server, line, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    body = {"messages": say("xyzzy plugh"), "n": 2, **options}
    answer = server.send("/v1/chat/completions", body, {"x-request-id": 'a"b\xe9'})
    usage, logged = (answer.events[-2] if stream else answer.json)["usage"], line()
    assert (logged["id"], logged["route"]) == ('a"b\xe9', "POST /v1/chat/completions")
    assert (logged["model"], logged["status"], logged["error"]) == ("scripted", 200, None)
    for count in ("prompt_tokens", "completion_tokens"):
        assert logged[count] == usage[count] > 0
    assert (logged["first_token_s"] is not None) == stream


def test_a_refusal_is_logged_by_its_code(server, line):
    assert "xyzzy" in server.chat(messages=say("a"), temperature="xyzzy").error["message"]
    assert (line()["status"], line()["error"]) == (400, "invalid_request")


def test_a_get_is_logged_only_when_it_fails(server, line):
    assert server.send("/health").status == 200
    assert server.send("/a%0Ab%E2%80%A8").status == 404
    assert (line()["route"], line()["status"]) == ("GET /a\nb\u2028", 404)
