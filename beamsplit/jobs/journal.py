"""A background reply's journal: its deltas, and the events that its clients are sent.

An event is stored with the deltas that it came from, before any client sees it. An ingress that
takes over plays those deltas again, which gives the same events, and then asks for the rest."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import msgspec
from msgspec import msgpack
from msgspec.structs import replace

from beamsplit.errors import NotFound, Unavailable, quote
from beamsplit.generation import Ask, Delta, Generation, ProgressRecorder, Sink
from beamsplit.jobs.worker import JobKind, Jobs, LeasedJob
from beamsplit.runtime.offload import INLINE_S, offload
from beamsplit.runtime.packed import PackedList

Written = bytes | Iterator[bytes]
"""Whole server-sent events. A huge one comes in pieces."""

LOG = "journal"
NUMBER = re.compile(rb'"sequence_number":(\d+)')
# Each write is synced to the store's disk, so a reply's events are gathered for this long.
SAVE_S = 0.05
# How often a client's ingress looks for new events, if another ingress runs the reply.
FOLLOW_S = 0.1
PAGE_ENTRIES = 200
# After this many bytes of events, no more are read until the client's connection has taken them.
AHEAD_BYTES = 2**18
REPLAYED_AT_ONCE = 64


class BackgroundReply(msgspec.Struct, frozen=True):
    team: str
    owner: str
    session: str
    request_id: str
    created_at: float
    expires_at: float
    is_cancelled: bool = False
    model: tuple[str, str] | None = None
    """The name and the source of the model that has begun the reply. No other can go on."""
    last_entry: int | None = None
    """Set when the reply has ended. That entry's last event holds the outcome."""

    @property
    def must_stop(self) -> bool:
        return self.is_cancelled or time.time() > self.expires_at


class JournalEntry(msgspec.Struct, array_like=True):
    events: list[bytes]
    deltas: list[Delta]
    is_last: bool


class Journal:
    """The journal of a reply that this ingress runs. `save_all` must run beside its writers."""

    def __init__(self, job: LeasedJob[BackgroundReply]) -> None:
        self.deltas = PackedList(Delta)
        self.model = job.record.data.model
        self.saved_events = 0
        self.has_ended = self.is_replayed = False
        self._job, self._entries = job, 0
        self._new_deltas: list[Delta] = []
        self._new_events: list[Written] = []
        self._has_news, self._is_saved = asyncio.Event(), asyncio.Event()
        self._is_saved.set()

    async def load(self) -> None:
        while found := await self._job.records.read(self._job.id, LOG, self._entries):
            for entry in map(decode_entry, found.values()):
                self.deltas.extend(entry.deltas)
                self.saved_events += len(entry.events)
                self._entries += 1

    def write(self, events: Written) -> None:
        """Adds events. Those whose numbers the journal already has are left out."""
        self._new_events.append(events)
        self._is_saved.clear()
        self._has_news.set()

    def end(self) -> None:
        """Makes the event that has just been written the last."""
        self.has_ended = True

    async def flush(self) -> None:
        await self._is_saved.wait()

    async def ask(self, ask: Ask, generation: Generation, sink: Sink) -> None:
        """Gives the sink the deltas that the journal has, then asks the model for the rest."""
        recorder = ProgressRecorder(generation, sink)
        # After a failover, the sink has had them all.
        for count, delta in enumerate(() if generation.progress.token_ids else self.deltas, 1):
            recorder(delta)
            if count % REPLAYED_AT_ONCE == 0:
                await asyncio.sleep(0)
        self.is_replayed = True

        def take(delta: Delta) -> None:
            self.deltas.extend([delta])
            self._new_deltas.append(delta)
            sink(delta)

        if not recorder.is_finished:
            await ask(recorder.remainder, take)

    async def save_all(self) -> None:
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            await self._save()
            if not self._has_news.is_set():
                self._is_saved.set()
            await asyncio.sleep(SAVE_S)

    async def _save(self) -> None:
        written, deltas, is_last = self._new_events, self._new_deltas, self.has_ended
        self._new_events, self._new_deltas = [], []
        is_huge = not all(isinstance(events, bytes) for events in written)
        events = await offload(INLINE_S * is_huge, _split_events, written)
        events = [event for event in events if _read_number(event) >= self.saved_events]
        if not (events or deltas):
            return
        # The record changes with the first deltas and with the last event, and not in between.
        is_first = 0 < len(deltas) == len(self.deltas) - len(self._new_deltas)
        change = partial(replace, model=self.model, last_entry=self._entries if is_last else None)
        entry = msgpack.encode(JournalEntry(events, deltas, is_last))
        await self._job.append(LOG, {self._entries: entry}, change if is_first or is_last else None)
        self._entries += 1
        self.saved_events += len(events)


async def send_journal(
    jobs: Jobs,
    kind: JobKind[BackgroundReply],
    reply_id: str,
    after: int,
    write: Callable[[Written], None],
) -> None:
    """Writes a reply's events whose numbers follow `after`, no faster than the client reads."""
    ahead = 0
    async for events in _follow_journal(jobs, kind, reply_id):
        data = b"".join([event for event in events if _read_number(event) > after])
        if (ahead := ahead + len(data)) < AHEAD_BYTES:
            write(data)
        else:
            await _write_and_wait(write, data, jobs.gateway.settings.longest_stream_s)
            ahead = 0


async def _write_and_wait(write: Callable[[Written], None], data: bytes, wait_s: float) -> None:
    """A stream asks an iterator for more only once it has sent all that came before."""
    is_sent = asyncio.Event()

    def list_pieces() -> Iterator[bytes]:
        yield data
        is_sent.set()

    write(list_pieces())
    try:
        async with asyncio.timeout(wait_s):
            await is_sent.wait()
    except TimeoutError:
        raise Unavailable("The client stopped reading the reply.", code="slow_client") from None


async def _follow_journal(
    jobs: Jobs, kind: JobKind[BackgroundReply], reply_id: str
) -> AsyncIterator[list[bytes]]:
    """Yields a reply's events from the first, as they are stored, whichever ingress runs it."""
    records, start = kind.records(jobs.gateway), 0
    while True:
        # This is taken before the reading, so that a write between the two is not missed.
        news = job.has_news if (job := jobs.running.get(reply_id)) else asyncio.Event()
        found = await records.read(reply_id, LOG, start, PAGE_ENTRIES)
        entries = list(map(decode_entry, found.values()))
        yield [event for entry in entries for event in entry.events]
        if entries and entries[-1].is_last:
            return
        start += len(entries)
        if not (entries or job or await records.get(reply_id, None)):
            raise NotFound(f"Response {quote(reply_id)} was deleted.", code="response_not_found")
        with suppress(TimeoutError):
            async with asyncio.timeout(10 * FOLLOW_S if job and not entries else FOLLOW_S):
                await news.wait()


def decode_entry(data: bytes) -> JournalEntry:
    return msgpack.decode(data, type=JournalEntry)


def _read_number(event: bytes) -> int:
    """Reads an event's sequence number, which comes before any text of a user's."""
    match = NUMBER.search(event)
    assert match
    return int(match[1])


def _split_events(written: Sequence[Written]) -> list[bytes]:
    joined = b"".join(each if isinstance(each, bytes) else b"".join(each) for each in written)
    return [event + b"\n\n" for event in joined.split(b"\n\n")[:-1]]
