"""A background reply's stored events are read only as fast as its client takes them."""

import asyncio
import threading
from unittest import mock

import pytest

from beamsplit.api.http import sse
from beamsplit.generation import Delta
from beamsplit.jobs import journal
from tests.inprocess import LocalBackend, serving
from tests.scripted import scripted_model
from tests.servers import eventually

WORD, TOKENS = " " + "x" * 49_999, 30


class WordyBackend(LocalBackend):
    async def generate(self, model, generation, **_):
        for count in range(1, TOKENS + 1):
            await asyncio.sleep(0.01)
            yield Delta(WORD, (1000,), finish_reason="stop" if count == TOKENS else None)


@pytest.fixture(scope="module")
def ended():
    """A server, and the path of a long reply that has ended, in a journal of many pages."""
    with (
        mock.patch.multiple(journal, SAVE_S=0, FOLLOW_S=0, PAGE_ENTRIES=1),
        mock.patch.object(sse, "MOST_UNSENT_BYTES", 2**19),
        serving({"models": [scripted_model("m")]}, WordyBackend) as server,
    ):
        made = server.client.responses.create(model="m", input="Hi", background=True)
        eventually(lambda: not server.app.state.jobs.running)
        yield server, f"/v1/responses/{made.id}"


def follow(server, path, is_reading):
    """Streams the events to a client whose connection is full until `is_reading` is set."""
    bodies = []

    async def send(message):
        while "body" in message and not is_reading.is_set():  # noqa: ASYNC110 (another thread)
            await asyncio.sleep(0.005)
        bodies.append(message.get("body", b""))

    async def ask():
        scope = {"type": "http", "method": "GET", "path": path, "query_string": b"stream=true"}
        await server.app(scope | {"headers": [(b"host", b"localhost")]}, asyncio.Future, send)
        return b"".join(bodies).decode()

    return asyncio.run_coroutine_threadsafe(ask(), server.loop)


def test_a_client_that_pauses_gets_every_event(ended):
    server, path = ended
    late = follow(server, path, is_reading := threading.Event())
    # In the time that this takes, the server could have read all the events for both clients.
    whole = server.send(f"{path}?stream=true").events
    is_reading.set()
    events = [line for line in late.result(60).splitlines() if line.startswith("event: ")]
    assert events == [f"event: {event['type']}" for event in whole]
    assert whole[-1]["type"] == "response.completed"


def test_a_client_that_never_reads_is_given_up_on(ended, monkeypatch, caplog):
    server, path = ended
    monkeypatch.setitem(vars(server.settings), "longest_stream_s", 0.1)
    with caplog.at_level("INFO", "beamsplit.requests"):
        follow(server, path, threading.Event()).result(60)
    assert "slow_client" in caplog.text
