"""The load generator. It shares the server's cores, so it parses nothing until the run is over."""

import asyncio
import gc
import itertools
import os
import time
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import aiohttp
import numpy as np
import orjson
import uvloop

Json = dict[str, Any]
PATIENCE_S = 600


@dataclass
class Reply:
    """One streamed reply, as the reads that brought it."""

    asked: float
    reads: list[tuple[float, bytes]] = field(default_factory=list)

    @cached_property
    def events(self) -> list[tuple[float, Json]]:
        events, rest = [], b""
        for moment, data in self.reads:
            *whole, rest = (rest + data).split(b"\n\n")
            events += [(moment, orjson.loads(e[6:])) for e in whole if e.startswith(b"data: {")]
        for _, event in events:
            if event.get("error"):
                raise RuntimeError(f"a stream failed: {event['error']}")
        return events

    @cached_property
    def chunks(self) -> list[float]:
        """When each chunk with text or a call in it arrived."""
        deltas = ((at, c["delta"]) for at, event in self.events for c in event["choices"])
        return [at for at, delta in deltas if delta.get("content") or delta.get("tool_calls")]

    @property
    def usage(self) -> Json:
        return self.events[-1][1]["usage"]

    @property
    def tokens(self) -> int:
        return self.usage["completion_tokens"]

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
    def tokens_per_s(self) -> float:
        return sum(reply.tokens for reply in self.replies) / self.seconds

    @property
    def first_token_ms(self) -> float:
        return 1000 * float(np.median([r.chunks[0] - r.asked for r in self.replies]))

    def gap_ms(self, percentile: float) -> float:
        gaps = np.concatenate([np.diff(reply.chunks) for reply in self.replies])
        return 1000 * float(np.percentile(gaps, percentile))


def closed_loop(url: str, bodies: Sequence[bytes], clients: int) -> Run:
    """The clients start together, and each sends its next request as its last one ends."""
    return timed(in_turn(url, bodies, clients))


def timed(load: Coroutine[Any, Any, Any]) -> Any:
    gc.disable()
    try:
        return uvloop.run(load)
    finally:
        gc.enable()


async def in_turn(url: str, bodies: Sequence[bytes], clients: int) -> Run:
    async with _session() as session:

        async def client(own: Iterable[bytes]) -> list[Reply]:
            return [await _ask(session, url, body) for body in own]

        replies = await asyncio.gather(*(client(bodies[i::clients]) for i in range(clients)))
    return Run(list(itertools.chain(*replies)))


async def at_intervals(url: str, bodies: Sequence[bytes], seconds: float) -> Run:
    """Spread the requests evenly over `seconds`, however slowly they are answered."""
    async with _session() as session:

        async def later(index: int) -> Reply:
            await asyncio.sleep((index + 0.5) * seconds / len(bodies))
            return await _ask(session, url, bodies[index])

        return Run(await asyncio.gather(*map(later, range(len(bodies)))))


def _session() -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("BEAMSPLIT_BENCH_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=headers,
        timeout=aiohttp.ClientTimeout(PATIENCE_S),
    )


async def _ask(session: aiohttp.ClientSession, url: str, body: bytes) -> Reply:
    reply = Reply(time.perf_counter())
    async with session.post(f"{url}/v1/chat/completions", data=body) as response:
        if response.status != 200:
            raise RuntimeError(f"{url} answered {response.status}: {await response.text()}")
        async for data in response.content.iter_any():
            reply.reads.append((time.perf_counter(), data))
    return reply
