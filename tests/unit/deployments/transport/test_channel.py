"""Both ends of the token channel, over real loopback connections."""

import asyncio
import math
import time
from dataclasses import replace
from types import SimpleNamespace

import aiohttp
import pytest

from beamsplit.errors import Unavailable
from beamsplit.generation import Delta, Logprob
from deployments.transport import inbox as inbox_module
from deployments.transport.channel import SECRET_HEADER
from deployments.transport.inbox import Inbox
from deployments.transport.outbox import ChannelClosed, Outboxes

WORD, END = Delta(" a", (1,)), Delta(finish_reason="stop")


@pytest.fixture
async def inbox():
    yield Inbox("127.0.0.1")
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    await asyncio.sleep(0.01)


async def opened(inbox, outboxes, patience_s=600):
    """A mailbox that a replica has taken, and the function that sends it a delta."""
    mailbox = await inbox.open(patience_s, patience_s)
    outbox = outboxes.open(mailbox.address)
    outbox.put(mailbox.address.reply, None)
    await mailbox.wait_until_taken()
    return mailbox, lambda delta: outbox.put(mailbox.address.reply, delta)


async def test_a_delta_arrives_with_every_field(inbox):
    mailbox, send = await opened(inbox, Outboxes())
    delta = Delta("é\0", (1, 2), (Logprob(1, -0.5, ((7, -math.inf),)),), "length", 3)
    send(delta)
    assert await mailbox.take() == delta


async def test_every_streams_tokens_share_one_connection_and_one_frame(inbox, monkeypatch):
    outboxes, frames, deliver = Outboxes(), [], inbox._deliver
    streams = [await opened(inbox, outboxes) for _ in range(20)]
    monkeypatch.setattr(inbox, "_deliver", lambda *given: (frames.append(given), deliver(*given)))
    for number, (_, send) in enumerate(streams):
        send(Delta(str(number)))
    assert [(await mailbox.take()).text for mailbox, _ in streams] == list(map(str, range(20)))
    assert len(frames) == len({id(mailbox.socket) for mailbox, _ in streams}) == 1


@pytest.mark.parametrize("headers", [{}, {SECRET_HEADER: "0" * 64}, {SECRET_HEADER: "é"}])
async def test_only_a_holder_of_the_secret_may_connect(inbox, headers):
    address = (await inbox.open(1, 1)).address
    async with aiohttp.ClientSession() as session:
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await session.ws_connect(address.url, headers=headers)
    assert address.secret not in repr(address)


async def test_a_broken_connection_fails_its_replies_alone_and_is_made_again(inbox):
    outboxes = Outboxes()
    (broken, send), (other, send_other) = (
        await opened(inbox, outboxes),
        await opened(inbox, Outboxes()),
    )
    outbox = outboxes.open(broken.address)
    await broken.socket.close()
    with pytest.raises(ConnectionError):
        await broken.take()
    await outbox.connection
    with pytest.raises(ChannelClosed):
        send(WORD)
    send_other(WORD)
    assert await other.take() == WORD
    again, send = await opened(inbox, outboxes)
    send(END)
    assert await again.take() == END


async def test_an_ingress_that_cannot_be_reached_closes_the_outbox(inbox, caplog):
    address = replace((await inbox.open(1, 1)).address, secret="stale")
    await (outbox := Outboxes().open(address)).connection
    with pytest.raises(ChannelClosed):
        outbox.put(0, WORD)
    assert address.url in caplog.text
    assert "stale" not in caplog.text


async def test_silence_counts_as_a_broken_connection(inbox, monkeypatch):
    monkeypatch.setattr(inbox_module, "SWEEP_S", 0.01)
    mailbox, _ = await opened(inbox, Outboxes(), patience_s=0.05)
    with pytest.raises(ConnectionError):
        await mailbox.take()


async def test_a_client_that_stops_reading_holds_bounded_memory_and_frees_its_slot(inbox):
    mailbox, send = await opened(inbox, Outboxes())
    cancelled = asyncio.Event()
    mailbox.cancel_call = cancelled.set
    for _ in range(2 * inbox_module.LONGEST_BACKLOG // 16):
        send(Delta(" a" * 16, (1,) * 16))
    await cancelled.wait()
    assert len(mailbox._deltas) <= inbox_module.LOOSE_DELTAS
    assert len((await mailbox.take()).token_ids) == inbox_module.LONGEST_BACKLOG + 16
    with pytest.raises(Unavailable, match="stopped reading"):
        await mailbox.take()


async def write(mailbox, cpu, seconds):
    delta = await mailbox.take()
    cpu.seconds += seconds
    return delta


async def test_a_busy_ingress_merges_tokens_but_never_holds_a_first_or_last_one(inbox, monkeypatch):
    cpu = SimpleNamespace(seconds=0.0, monotonic=time.monotonic, thread_time=lambda: cpu.seconds)
    monkeypatch.setattr(inbox_module, "time", cpu)
    monkeypatch.setattr(inbox_module, "LONGEST_REST_S", 10**6)
    outboxes = Outboxes()
    (busy, send), (fresh, send_fresh) = await opened(inbox, outboxes), await opened(inbox, outboxes)
    # One slow write earns no rest. Two in a row earn one of hours.
    for write_s in (0, 0, 10, 0, 10, 10):
        send(WORD)
        assert await asyncio.wait_for(write(busy, cpu, write_s), 30) == WORD
    held = asyncio.create_task(busy.take())
    for _ in range(3):
        send(WORD)
        await asyncio.sleep(0.02)
    assert not held.done()
    send_fresh(WORD)
    assert await fresh.take() == WORD
    send(END)
    assert await held == Delta(" a a a", (1, 1, 1), finish_reason="stop")
