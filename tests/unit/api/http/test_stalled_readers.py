"""Clients that stop reading a stream, on real sockets, beside a model that goes on writing."""

import asyncio
import http.client
import json
import socket
from contextlib import ExitStack, closing
from unittest import mock

import pytest
from uvicorn.config import HTTP_PROTOCOLS

from beamsplit.admission.states import Queue
from beamsplit.api.http import sse
from beamsplit.generation import Delta
from deployments.internals.uvicorn import offer_chunk_writers
from tests.inprocess import LocalBackend, serving
from tests.scripted import say, scripted_model
from tests.servers import Endpoint, eventually

SLOTS = 4
# Each token has this much text, so that a few hundred fill the kernel's buffers.
WORD = " " + "x" * 9999
PROMPTS = {
    "/v1/chat/completions": {"messages": say(""), "max_tokens": 4000},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 4000},
    "/v1/messages": {"messages": say(""), "max_tokens": 4000},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 4000},
}


class WordyBackend(LocalBackend):
    def __init__(self, settings):
        super().__init__(settings)
        self.made = []
        """How many tokens each reply had when it ended."""

    async def generate(self, model, generation, **_):
        count, most = 0, generation.sampling.max_tokens
        try:
            for count in range(1, most + 1):
                await asyncio.sleep(0)
                yield Delta(WORD, (1000,), finish_reason="length" if count == most else None)
        finally:
            self.made.append(count)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    teams = tmp_path_factory.mktemp("teams") / "teams.yaml"
    teams.write_text("teams: [{name: a, keys: [a]}, {name: b, keys: [b]}]")
    args = {"models": [scripted_model("m")], "ingress": {"teams_file": str(teams)}}
    with ExitStack() as stack:
        with mock.patch.dict(HTTP_PROTOCOLS):
            offer_chunk_writers()
            up = serving(args, WordyBackend, hang_ups=True, queue_of=lambda _: Queue(0, 64, SLOTS))
            server = stack.enter_context(up)
        yield server


@pytest.fixture
def server(running):
    running.backend.made.clear()
    return running


def stall(server, path="/v1/chat/completions", **fields):
    """Asks for a stream, and reads none of it."""
    client = http.client.HTTPConnection("127.0.0.1", int(server.url.rpartition(":")[2]))
    client.sock = socket.socket()
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    client.sock.settimeout(60)
    client.sock.connect((client.host, client.port))
    body = json.dumps({"model": "m", "stream": True, **PROMPTS[path], **fields})
    client.request("POST", path, body, {"x-api-key": "a", "content-type": "application/json"})
    return closing(client)


def test_stalled_readers_keep_no_slot_and_can_still_read_their_whole_replies(server):
    tokens = sse.MOST_UNSENT_BYTES // len(WORD) - 50
    with ExitStack() as stack:
        clients = [stack.enter_context(stall(server, max_tokens=tokens)) for _ in range(SLOTS)]
        eventually(lambda: server.backend.made == [tokens] * SLOTS)
        assert Endpoint(server.url, "b").chat(messages=say(""), max_tokens=2).status == 200
        body = clients[0].getresponse().read()
    assert body.count(WORD.encode()) == tokens
    assert body.endswith(sse.DONE)
    assert b"error" not in body


@pytest.mark.parametrize("path", PROMPTS)
def test_a_reader_that_is_too_far_behind_is_cut_off_and_told_why(server, path):
    with stall(server, path) as client:
        eventually(lambda: server.backend.made)
        assert server.backend.made[0] < 4000
        events = client.getresponse().read().split(b"\n\n")
    assert any(b"stopped reading" in event for event in events[-3:])


def test_one_limit_covers_all_of_a_requests_choices(server):
    tokens = sse.MOST_UNSENT_BYTES // len(WORD) - 50
    with stall(server, n=SLOTS, max_tokens=tokens) as client:
        eventually(lambda: len(server.backend.made) == SLOTS)
        assert max(server.backend.made) < tokens
        assert b"slow_client" in client.getresponse().read()[-1000:]


def test_a_reader_that_never_comes_back_is_forgotten(server, monkeypatch):
    monkeypatch.setitem(vars(server.settings), "longest_stream_s", 0.1)
    ended = server.metrics["beamsplit_requests"]
    before = len(ended)
    with stall(server):
        eventually(lambda: server.backend.made and len(ended) > before)
