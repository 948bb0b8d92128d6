"""Both ends of the token channel, over real loopback connections."""

import asyncio
import errno
import itertools
import math
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import aiohttp
import pytest

from beamsplit.errors import Unavailable
from beamsplit.generation import Delta, Logprob
from beamsplit.runtime.streams import iterate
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
    mailbox.deltas = iterate(mailbox.forward)
    return mailbox, lambda delta: outbox.put(mailbox.address.reply, delta)


async def test_a_delta_arrives_with_every_field(inbox):
    mailbox, send = await opened(inbox, Outboxes())
    delta = Delta("é\0", (1, 2), (Logprob(1, -0.5, ((7, -math.inf),)),), "length", 3)
    send(delta)
    assert await anext(mailbox.deltas) == delta


async def test_a_notice_is_not_merged_with_tokens_and_keeps_the_reply_alive(inbox):
    mailbox, send = await opened(inbox, Outboxes())
    deadline = mailbox.deadline
    send(Delta(is_held=True))
    assert (await anext(mailbox.deltas)).is_held
    assert mailbox.deadline > deadline
    send(Delta(is_held=False)), send(first := Delta("a", (1,), cached_tokens=7))
    assert [await anext(mailbox.deltas) for _ in "ab"] == [Delta(is_held=False), first]


async def test_every_streams_tokens_share_one_connection_and_one_frame(inbox, monkeypatch):
    outboxes, frames, deliver = Outboxes(), [], inbox._deliver
    streams = [await opened(inbox, outboxes) for _ in range(20)]
    monkeypatch.setattr(inbox, "_deliver", lambda *given: (frames.append(given), deliver(*given)))
    for number, (_, send) in enumerate(streams):
        send(Delta(str(number)))
    assert [(await anext(mailbox.deltas)).text for mailbox, _ in streams] == list(
        map(str, range(20))
    )
    assert len(frames) == len({id(mailbox.socket) for mailbox, _ in streams}) == 1


@pytest.mark.parametrize("headers", [{}, {SECRET_HEADER: "0" * 64}, {SECRET_HEADER: "é"}])
async def test_only_a_holder_of_the_secret_may_connect(inbox, headers):
    address = (await inbox.open(1, 1)).address
    async with aiohttp.ClientSession() as session:
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await session.ws_connect(address.url, headers=headers)
    assert address.secret not in repr(address)


async def test_an_inbox_that_failed_to_listen_tries_again_for_the_next_reply(inbox):
    shortage = OSError(errno.EMFILE, "Too many open files")
    with (
        mock.patch.object(asyncio.get_running_loop(), "create_server", side_effect=shortage),
        pytest.raises(OSError, match="Too many open files"),
    ):
        await inbox.open(1, 1)
    mailbox, send = await opened(inbox, Outboxes())
    send(WORD)
    assert await anext(mailbox.deltas) == WORD


async def test_a_broken_connection_fails_its_replies_alone_and_is_made_again(inbox):
    outboxes = Outboxes()
    (broken, send), (other, send_other) = (
        await opened(inbox, outboxes),
        await opened(inbox, Outboxes()),
    )
    outbox = outboxes.open(broken.address)
    await broken.socket.close()
    with pytest.raises(ConnectionError):
        await anext(broken.deltas)
    await outbox.connection
    with pytest.raises(ChannelClosed):
        send(WORD)
    send_other(WORD)
    assert await anext(other.deltas) == WORD
    again, send = await opened(inbox, outboxes)
    send(END)
    assert await anext(again.deltas) == END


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
        await anext(mailbox.deltas)


async def test_a_sink_that_raises_ends_its_own_reply_alone(inbox):
    outboxes = Outboxes()
    (cut, send), (other, send_other) = await opened(inbox, outboxes), await opened(inbox, outboxes)

    def refuse(_):
        raise Unavailable("The client stopped reading.")

    forwarding = asyncio.create_task(cut.forward(refuse))
    send(WORD)
    send_other(WORD)
    with pytest.raises(Unavailable, match="stopped reading"):
        await forwarding
    assert await anext(other.deltas) == WORD


async def test_nothing_reaches_a_sink_after_its_task_is_cancelled(inbox):
    (mailbox, _), taken = await opened(inbox, Outboxes()), []
    forwarding = asyncio.create_task(mailbox.forward(taken.append))
    await asyncio.sleep(0)
    inbox._deliver([(mailbox.address.reply, WORD)], mailbox.socket)
    forwarding.cancel()
    inbox._deliver([(mailbox.address.reply, END)], mailbox.socket)
    assert taken == [WORD]


@pytest.fixture
def clock(monkeypatch):
    """The inbox's time, which passes only when a test adds to `seconds`."""
    clock = SimpleNamespace(seconds=0.0)
    clock.monotonic = clock.thread_time = lambda: clock.seconds
    monkeypatch.setattr(inbox_module, "time", clock)
    return clock


async def test_a_backlog_is_flushed_in_short_steps_and_comes_before_an_error(inbox, clock):
    outboxes, taken = Outboxes(), []
    mailboxes = [(await opened(inbox, outboxes))[0] for _ in range(8)]

    def write(delta):
        clock.seconds += 0.0002 * len(delta.token_ids)
        taken.extend(delta.token_ids)

    ends = asyncio.gather(*(m.forward(write) for m in mailboxes), return_exceptions=True)
    await asyncio.sleep(0)
    inbox._deliver([(m.address.reply, WORD) for m in mailboxes] * 1000, mailboxes[0].socket)
    mailboxes[0].fail(lost := ConnectionError())
    inbox._deliver([(m.address.reply, END) for m in mailboxes[1:]], mailboxes[0].socket)
    times = [0, clock.seconds]
    while not ends.done():
        await asyncio.sleep(0)
        times.append(clock.seconds)
    assert (await ends, len(taken)) == ([lost] + [None] * 7, 8000)
    assert max(after - before for before, after in itertools.pairwise(times)) < 0.25


async def test_a_busy_ingress_merges_tokens_but_never_holds_a_first_or_last_one(
    inbox, clock, monkeypatch
):
    monkeypatch.setattr(inbox_module, "LONGEST_REST_S", 10**6)
    outboxes, written, costs = Outboxes(), asyncio.Queue(), [0, 0, 10, 0, 10, 10]
    (busy, send), (fresh, send_fresh) = await opened(inbox, outboxes), await opened(inbox, outboxes)

    def write(delta):
        clock.seconds += costs.pop(0) if costs else 0
        written.put_nowait(delta)

    forwarding = asyncio.create_task(busy.forward(write))
    # One slow write earns no rest. Two in a row earn one of hours.
    while costs:
        send(WORD)
        assert await asyncio.wait_for(written.get(), 30) == WORD
    for _ in range(3):
        send(WORD)
        await asyncio.sleep(0.02)
    assert written.empty()
    send_fresh(WORD)
    assert await anext(fresh.deltas) == WORD
    send(END)
    await forwarding
    assert written.get_nowait() == Delta(" a a a", (1, 1, 1), finish_reason="stop")


@pytest.mark.parametrize(("arrivals", "is_held_back"), [(1, False), (16, True)])
async def test_only_a_burst_of_requests_holds_back_the_next_step_of_many_streams(
    inbox, clock, monkeypatch, arrivals, is_held_back
):
    (mailbox, _), pauses = await opened(inbox, Outboxes()), []
    flush_s, step_s = 0.007, 0.016

    def write(_):
        clock.seconds += flush_s

    forwarding = asyncio.create_task(mailbox.forward(write))
    await asyncio.sleep(0)
    inbox._deliver([(mailbox.address.reply, WORD)], mailbox.socket)
    with monkeypatch.context() as patch:
        loop = asyncio.get_running_loop()
        patch.setattr(loop, "call_later", lambda pause_s, call: pauses.append(pause_s) or call())
        patch.setattr(inbox._sweeping, "start", lambda: None)
        for _ in range(3):
            for _ in range(arrivals):
                await inbox.open(600, 600)
            inbox._deliver([(mailbox.address.reply, WORD)], mailbox.socket)
            await asyncio.sleep(0)
    forwarding.cancel()
    assert (flush_s + pauses[-1] > step_s) == is_held_back
