"""The benchmark's load generator reads each protocol's replies, and fails on a refusal."""

import asyncio

import pytest

from benchmarks.gpu import requests
from benchmarks.load import CHAT, in_turn
from benchmarks.workloads import chat
from tests.inprocess import serving
from tests.scripted import scripted_model

MESSAGES = [requests.user("Count.")]


@pytest.fixture(scope="module")
def url():
    with serving({"models": [scripted_model("text")]}) as server:
        yield server.url


@pytest.mark.parametrize(
    ("path", "write"),
    [(CHAT, chat), ("/v1/responses", requests.respond), ("/v1/messages", requests.message)],
)
def test_tokens_and_their_arrivals_are_read_from_each_protocol(url, path, write):
    run = asyncio.run(in_turn(url, [write("text", MESSAGES, 5)] * 3, 2, path))
    assert run.tokens == 15
    assert all(reply.asked < reply.chunks[0] <= reply.ended for reply in run.replies)


def test_a_whole_reply_is_counted(url):
    body = chat("text", MESSAGES, 5, stream=False, stream_options=None)
    assert asyncio.run(in_turn(url, [body], 1)).tokens == 5


def test_a_refusal_is_never_timed_as_a_reply(url):
    with pytest.raises(ExceptionGroup) as raised:
        asyncio.run(in_turn(url, [chat("text", MESSAGES, -5)], 1))
    assert raised.group_contains(RuntimeError, match="answered 400")
