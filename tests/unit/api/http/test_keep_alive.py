"""A silent stream is kept alive, and a failure that is known early still has its status."""

import asyncio
import itertools
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from beamsplit.api.http.sse import EventStream
from beamsplit.errors import InvalidRequest, Overloaded, Unavailable
from beamsplit.runtime.streams import pour
from tests.inprocess import LocalBackend, serving
from tests.scripted import say, scripted_model

ROUTES = {
    "/v1/chat/completions": ({"messages": say("Hello there")}, ": keep-alive"),
    "/v1/completions": ({"prompt": "SAY(Hello there)END"}, ": keep-alive"),
    "/v1/messages": ({"messages": say("Hello there"), "max_tokens": 9}, "event: ping"),
}


class HeldBackend(LocalBackend):
    """Every token waits for the test to let it through."""

    def __init__(self, settings):
        super().__init__(settings)
        self.tokens, self.fault = threading.Semaphore(0), None

    async def generate(self, *args, **options):
        async for delta in super().generate(*args, **options):
            await asyncio.to_thread(self.tokens.acquire, timeout=30)
            if self.fault:
                raise self.fault
            yield delta


@pytest.fixture(scope="module")
def server():
    args = {"models": [scripted_model()], "ingress": {"keep_alive_s": 0.01}}
    with serving(args, HeldBackend) as endpoint:
        yield endpoint


def read_until(response, text):
    assert any(text in line.decode() for line in response), f"the stream ended without {text!r}"


@pytest.mark.parametrize("path", ROUTES)
def test_a_stream_is_kept_alive_before_its_first_token_and_between_tokens(server, path):
    body, keep_alive = ROUTES[path]
    with server.open(path, body | {"stream": True}) as response:
        assert response.status == 200
        for word in ('"Hello"', '" there"'):
            read_until(response, keep_alive)
            read_until(response, keep_alive)
            server.backend.tokens.release()
            read_until(response, word)
        server.backend.tokens.release()
        assert response.read().endswith((b"[DONE]\n\n", b'{"type":"message_stop"}\n\n'))


@pytest.mark.parametrize("path", ROUTES)
def test_a_failure_after_a_keep_alive_is_an_event(server, path, monkeypatch):
    body, keep_alive = ROUTES[path]
    monkeypatch.setattr(server.backend, "fault", Unavailable("No replica came."))
    with server.open(path, body | {"stream": True}) as response:
        read_until(response, keep_alive)
        server.backend.tokens.release()
        read_until(response, "No replica came.")


def test_such_an_event_names_the_field_as_its_protocol_does(server, monkeypatch):
    body, keep_alive = ROUTES["/v1/completions"]
    monkeypatch.setattr(server.backend, "fault", InvalidRequest("It is too long.", "messages"))
    with server.open("/v1/completions", body | {"stream": True}) as response:
        read_until(response, keep_alive)
        server.backend.tokens.release()
        read_until(response, '"param":"prompt"')


async def run(events, send, keep_alive=lambda: b"ping", period_s=0.001):
    settings = SimpleNamespace(ingress=SimpleNamespace(keep_alive_s=period_s), longest_stream_s=30)
    context = SimpleNamespace(gateway=SimpleNamespace(settings=settings))
    stream = EventStream(partial(pour, events), keep_alive=keep_alive)
    await stream({"context": context}, None, send)


async def test_a_failure_before_anything_is_written_is_left_to_get_its_status():
    async def refused():
        yield b""
        raise Overloaded("Full.")

    with pytest.raises(Overloaded):
        await run(refused(), send=None, period_s=60)


async def test_a_slow_client_gets_events_and_keep_alives_in_the_order_they_were_made():
    numbers, pings, sent = itertools.count(), [], []

    def keep_alive():
        pings.append(number := next(numbers))
        return b"%d" % number

    async def events():
        for count in range(1, 6):
            while len(pings) < count:  # noqa: ASYNC110
                await asyncio.sleep(0)
            yield b"%d" % next(numbers)

    async def send(message):
        is_ping = message.get("body") in [b"%d" % number for number in pings]
        await asyncio.sleep(0.005 if is_ping else 0.002)
        sent.append(message.get("body", "headers"))

    await run(events(), send, keep_alive)
    assert (sent[0], sent[-1]) == ("headers", b"")
    assert b"".join(sent[1:]) == b"".join(b"%d" % number for number in range(next(numbers)))


async def test_a_hang_up_ends_the_keep_alives_and_closes_the_reply():
    pings, closed, blocked = [], asyncio.Event(), asyncio.Event()

    async def events():
        try:
            yield await asyncio.Future()
        finally:
            closed.set()

    async def send(_):
        blocked.set()
        await asyncio.Future()

    stream = asyncio.create_task(run(events(), send, lambda: pings.append(1) or b"ping"))
    await blocked.wait()
    stream.cancel()
    await closed.wait()
    await asyncio.sleep(0.02)
    assert (pings, asyncio.all_tasks()) == ([1], {asyncio.current_task()})
