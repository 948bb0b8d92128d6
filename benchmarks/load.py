"""The load generator. It shares the server's cores, so it parses nothing until the run is over."""

import asyncio
import gc
import os
import re
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httptools
import numpy as np
import orjson
import uvloop

Json = dict[str, Any]
T = TypeVar("T")
CHAT = "/v1/chat/completions"
PATIENCE_S = 300
# A piece of a reply's text or of a call's arguments, in Chat, Responses or Messages.
OUTPUT = re.compile(rb'"(?:content|arguments|delta|text|partial_json)": ?"[^"]')


@dataclass
class Reply:
    """One reply, as the reads that brought its body."""

    asked: float
    status: int = 0
    reads: list[tuple[float, bytes]] = field(default_factory=list)

    @cached_property
    def body(self) -> bytes:
        return b"".join(data for _, data in self.reads)

    @cached_property
    def events(self) -> list[Json]:
        """A reply that is not streamed is one event."""
        is_whole = self.body.lstrip().startswith(b"{")
        texts = [self.body] if is_whole else re.findall(rb"^data: ?(\{.*)", self.body, re.MULTILINE)
        events = [orjson.loads(text) for text in texts]
        if not events or any(event.get("error") for event in events):
            raise RuntimeError(f"a reply failed: {self.body[-600:]!r}")
        return events

    @cached_property
    def chunks(self) -> list[float]:
        """When each read with text or a call in it arrived. Those that came together count once."""
        return sorted({at for at, data in self.reads if OUTPUT.search(data)})

    @property
    def text(self) -> str:
        choices = (choice for event in self.events for choice in event["choices"])
        return "".join(choice["delta"].get("content") or "" for choice in choices)

    @property
    def usage(self) -> Json:
        usages = (event.get("response", event).get("usage") for event in reversed(self.events))
        return next(filter(None, usages))

    @property
    def tokens(self) -> int:
        return self.usage.get("completion_tokens") or self.usage["output_tokens"]

    @property
    def ended(self) -> float:
        return self.reads[-1][0]


@dataclass
class Run:
    replies: list[Reply]

    @property
    def seconds(self) -> float:
        """From the first request's start to the last reply's end."""
        return max(r.ended for r in self.replies) - min(r.asked for r in self.replies)

    @property
    def tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies)

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds

    @property
    def requests_per_s(self) -> float:
        """Reading each reply's usage proves that it ended well."""
        return sum(bool(reply.usage) for reply in self.replies) / self.seconds

    @property
    def first_token_ms(self) -> float:
        return 1000 * float(np.median([r.chunks[0] - r.asked for r in self.replies]))

    def gap_ms(self, percentile: float) -> float:
        gaps = np.concatenate([np.diff(reply.chunks) for reply in self.replies])
        return 1000 * float(np.percentile(gaps, percentile))


def share_cached(usages: Sequence[Json]) -> float:
    """The percentage of the prompts' tokens that came from the prefix cache."""
    cached = sum((u.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for u in usages)
    return 100 * cached / sum(usage["prompt_tokens"] for usage in usages)


class Connection(asyncio.Protocol):
    """One request at a time on a raw socket. An HTTP client would cost as much as a server."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._parser = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport | None = None
        self._done: asyncio.Future[None] | None = None

    async def open(self) -> None:
        url, is_secure = self._url, self._url.scheme == "https"
        port = url.port or (443 if is_secure else 80)
        connect = asyncio.get_running_loop().create_connection
        self._transport, _ = await connect(lambda: self, url.hostname, port, ssl=is_secure or None)

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    async def ask(self, body: bytes, path: str = CHAT) -> Reply:
        """A 429 is sent again after a second, which counts as waiting."""
        asked = time.perf_counter()
        reply = await self._send(body, path, asked)
        while reply.status == 429 and time.perf_counter() < asked + PATIENCE_S:
            await asyncio.sleep(1)
            reply = await self._send(body, path, asked)
        if reply.status != 200:
            raise RuntimeError(f"{path} answered {reply.status}: {reply.body[:600]!r}")
        return reply

    async def _send(self, body: bytes, path: str, asked: float) -> Reply:
        if self._transport is None:
            await self.open()
        self._reply, self._done = Reply(asked), asyncio.get_running_loop().create_future()
        head = f"POST {self._url.path}{path} HTTP/1.1\r\nHost: {self._url.netloc}\r\n"
        if key := os.environ.get("BEAMSPLIT_BENCH_KEY"):
            head += f"Authorization: Bearer {key}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        self._transport.writelines([head.encode(), body])
        async with asyncio.timeout(PATIENCE_S):
            await self._done
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._now = time.perf_counter()
        self._parser.feed_data(data)

    def on_body(self, data: bytes) -> None:
        self._reply.reads.append((self._now, data))

    def on_message_complete(self) -> None:
        self._reply.status = self._parser.get_status_code()
        if not self._done.done():
            self._done.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        if self._done and not self._done.done():
            self._done.set_exception(error or ConnectionError("the server hung up"))


@asynccontextmanager
async def connected(url: str) -> AsyncIterator[Connection]:
    connection = Connection(url)
    try:
        await connection.open()
        yield connection
    finally:
        connection.close()


async def in_turn(url: str, bodies: Sequence[bytes], clients: int, path: str = CHAT) -> Run:
    """The clients start together, and each sends the next request as its last one ends."""
    waiting, replies = iter(bodies), []

    async def send() -> None:
        async with connected(url) as connection:
            for body in waiting:
                replies.append(await connection.ask(body, path))

    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(send())
    return Run(replies)


def closed_loop(url: str, bodies: Sequence[bytes], clients: int) -> Run:
    return timed(in_turn(url, bodies, clients))


def timed(load: Coroutine[Any, Any, T]) -> T:
    gc.disable()
    try:
        return uvloop.run(load)
    finally:
        gc.enable()
