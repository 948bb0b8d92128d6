"""Calls on a link, between its two real ends. `tests/graph` sends them through Serve itself."""

import asyncio
import inspect
import pickle
from contextlib import suppress

import pytest
from ray.exceptions import ActorUnavailableError
from ray.serve._private.replica import Replica, ReplicaActor
from ray.serve._private.router import AsyncioRouter
from ray.serve.request_router import RequestRouter

from deployments.internals import links
from deployments.internals.links import HEADER, LinkCall, find_link, listen_for_links


class Callee:
    def __init__(self):
        self.running, self.changed = set(), asyncio.Event()

    async def take_call(self, metadata, *arguments):
        yield f"accepted {metadata}"
        self.running.add(metadata)
        self.changed.set()
        try:
            if metadata == "raise":
                raise KeyError("a user's text")
            if metadata.startswith("wait"):
                await asyncio.Event().wait()
            yield arguments
        finally:
            self.running.discard(metadata)
            self.changed.set()

    async def wait_for(self, *running):
        async with asyncio.timeout(30):
            while self.running != set(running):
                self.changed.clear()
                await self.changed.wait()


async def connect(address):
    async with asyncio.timeout(30):
        while not (link := find_link(address)):  # noqa: ASYNC110
            await asyncio.sleep(0.001)
    return link


@pytest.fixture
async def callee(monkeypatch):
    monkeypatch.setattr(links, "RECONNECT_S", 0)
    callee = Callee()
    callee.address = await listen_for_links(callee.take_call, "127.0.0.1")
    callee.link = await connect(callee.address)
    yield callee
    links._servers.pop().close()
    links._links.pop(callee.address, callee.link)._transport.abort()
    await asyncio.sleep(0)


async def test_a_call_that_does_not_stream_gives_its_one_result(callee):
    call = callee.link.start_call("prepare", ["a photo"])
    assert await call.get_async() == ("a photo",)
    assert not callee.link.calls


async def test_calls_of_any_size_share_a_link_and_each_gets_its_own_answer(callee):
    sent = [[b"x" * size, size] for size in (0, 5_000_000, 1, 70_000)]
    calls = [callee.link.start_call(str(n), arguments) for n, arguments in enumerate(sent)]
    for n, call in reversed(list(enumerate(calls))):
        assert await call.get_rejection_response() == f"accepted {n}"
        assert await anext(call) == tuple(sent[n])
        assert await anext(call, "the end") == "the end"
    assert not callee.link.calls


async def test_cancelling_a_call_stops_it_alone_and_tells_the_router_once(callee):
    first, _ = (callee.link.start_call(name, []) for name in ("wait 1", "wait 2"))
    await callee.wait_for("wait 1", "wait 2")
    told = []
    first.add_done_callback(told.append)
    first.cancel()
    first.cancel()
    await callee.wait_for("wait 2")
    first.add_done_callback(told.append)
    assert [type(outcome) for outcome in told] == [asyncio.CancelledError] * 2


async def test_a_call_that_raises_fails_alone_and_does_not_quote_its_error(callee):
    with pytest.raises(RuntimeError, match=r"^The replica's call raised KeyError\.$"):
        await anext(callee.link.start_call("raise", []))
    assert await anext(callee.link.start_call("next", [1])) == (1,)


async def test_a_broken_link_ends_its_calls_at_both_ends_and_is_made_again(callee):
    running = callee.link.start_call("wait", [])
    await callee.wait_for("wait")
    unaccepted, told = callee.link.start_call("wait too", []), []
    unaccepted.add_done_callback(told.append)
    callee.link._transport.abort()
    for waiting in (unaccepted.get_rejection_response(), anext(running)):
        with pytest.raises(ActorUnavailableError):
            await waiting
    assert [type(outcome) for outcome in told] == [ActorUnavailableError]
    await callee.wait_for()
    assert await anext((await connect(callee.address)).start_call("again", [2])) == (2,)


async def test_a_call_is_known_to_be_accepted_even_if_it_ends_its_replica_at_once(callee):
    async def take_call(_):
        yield "accepted"
        end._transport.abort()

    end = links.ReplicaEnd(take_call, "secret")
    async with await asyncio.get_running_loop().create_server(
        lambda: end, "127.0.0.1", 0
    ) as server:
        link = await connect((*server.sockets[0].getsockname(), "secret"))
        call = link.start_call("poison", [])
        assert await call.get_rejection_response() == "accepted"
        with pytest.raises(ActorUnavailableError):
            await anext(call)


@pytest.mark.parametrize("is_right", [False, True])
async def test_only_a_holder_of_the_secret_may_call(callee, is_right):
    host, port, secret = callee.address
    reader, writer = await asyncio.open_connection(host, port)
    message = pickle.dumps(("hello", []))
    sent = (secret if is_right else secret[::-1]).encode() + HEADER.pack(0, len(message)) + message
    for piece in (sent[:9], sent[9:70], sent[70:]):
        writer.write(piece)
        await asyncio.sleep(0.01)
    answer = b""
    with suppress(ConnectionError):
        answer = await reader.read(1)
    writer.close()
    assert bool(answer) == is_right


async def test_there_is_no_link_where_ray_encrypts_its_calls(monkeypatch):
    monkeypatch.setattr(links, "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD", False)
    monkeypatch.setenv("RAY_USE_TLS", "1")
    assert await links.offer_links() is None


def test_serve_still_has_the_private_names_that_a_link_uses():
    assert "self._replica_impl" in inspect.getsource(ReplicaActor.__init__)
    assert inspect.isasyncgenfunction(Replica.handle_request_with_rejection)
    sending = inspect.getsource(AsyncioRouter._route_and_send_request_once)
    assert "replica.try_send_request(pr, with_rejection=" in sending
    used = {name.partition("(")[0] for name in sending.split(" result.")[1:]}
    assert {"get_rejection_response", "cancel"} <= used <= set(vars(LinkCall))
    assigning = inspect.getsource(AsyncioRouter)
    for name in ("_deployment_available", "_request_router_initialized", "route_and_send_request"):
        assert f"self.{name}" in assigning
    assert "self._choose_replicas_with_backoff(" in inspect.getsource(RequestRouter)
    assert "self._metrics_manager.wrap_request_assignment(" in assigning
