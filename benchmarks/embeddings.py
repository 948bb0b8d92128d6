"""Embeddings of one sentence a request, which is fast only if requests share forward passes."""

import asyncio
import random
import time
from collections.abc import Sequence
from functools import partial

import aiohttp
import orjson

from benchmarks import servers
from benchmarks.load import Reply, Run, timed
from benchmarks.results import Row
from benchmarks.servers import NO_CPUS, SHIPPED, VLLM, Server, run_only, running
from tests.support.downloads import downloaded

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS = 32
PARTS = (
    ("The pilot", "Our new tenant", "A tired baker", "The night nurse", "Her older brother"),
    ("found", "sold", "forgot to lock", "quietly repaired", "asked about"),
    ("the boat", "an old bicycle", "the garden gate", "a box of letters", "two lamps"),
    ("today.", "last spring.", "after the storm.", "before the shop opened.", "on the way home."),
)
# Each contender's server, and the name of its model there.
CONTENDERS = {
    "beamsplit on vllm": ("beamsplit", "on-vllm"),
    "beamsplit on transformers": ("beamsplit", "on-transformers"),
    "vllm": ("vllm", "on-vllm"),
}


def embeddings(row: Row) -> None:
    """all-MiniLM-L6-v2 on both engines, beside bare vLLM: one sentence a request."""
    row.versions = servers.versions(VLLM)
    on_vllm = servers.vllm_model("on-vllm", downloaded(MODEL), max_model_len=256, max_num_seqs=64)
    on_transformers = {"name": "on-transformers", "source": MODEL, "engine": "transformers"}
    # vLLM has one thread too.
    on_transformers |= {**NO_CPUS, "engine_args": {"threads": 1}}
    with running(
        beamsplit=servers.beamsplit(VLLM, [on_vllm, on_transformers], SHIPPED),
        vllm=servers.bare_vllm(VLLM, on_vllm),
    ) as up:
        compare(row, up)

    for engine in ("vLLM", "transformers"):
        label, name = f"Embeddings on {engine}, 32 clients", f"beamsplit on {engine.lower()}"
        crowd = f"{name}, 32 clients: requests/s"
        row.check(f"{label}: requests/s", row.samples[crowd], "")
        alone = row.ratio(crowd, f"{name}, 1 client: requests/s")
        row.check(f"{label}: rate over one client's", alone, "x", "≥ 3")
        peer = row.ratio(crowd, "vllm, 32 clients: requests/s")
        row.check(f"{label}: rate over bare vLLM's", peer, "x", "≥ 0.9")


def compare(row: Row, up: dict[str, Server]) -> None:
    for server, model in CONTENDERS.values():
        run_only(server, up)
        closed_loop(up[server].url, sentences(model, 4 * CLIENTS), CLIENTS)
    for order in row.turns(list(CONTENDERS)):
        for name in order:
            server, model = CONTENDERS[name]
            run_only(server, up)
            for load, clients, count in (("32 clients", CLIENTS, 1280), ("1 client", 1, 120)):
                bodies = sentences(model, row.size(count, count // 10))
                ask = partial(closed_loop, up[server].url, bodies, clients)
                run = row.profiled(f"{name}, {load}", up[server], ask)
                row.add(f"{name}, {load}: requests/s", len(run.replies) / run.seconds)


def sentences(model: str, count: int) -> list[bytes]:
    """The same for every contender, in the encoding that OpenAI's client asks for."""
    choose, body = random.Random(0).choice, {"model": model, "encoding_format": "base64"}
    return [orjson.dumps({**body, "input": " ".join(map(choose, PARTS))}) for _ in range(count)]


def closed_loop(url: str, bodies: Sequence[bytes], clients: int) -> Run:
    async def ask(session: aiohttp.ClientSession, body: bytes) -> Reply:
        asked = time.perf_counter()
        async with session.post(f"{url}/v1/embeddings", data=body) as response:
            data = await response.read()
        if response.status != 200:
            raise RuntimeError(f"{url} answered {response.status}: {data!r}")
        return Reply(asked, [(time.perf_counter(), data)])

    async def client(session: aiohttp.ClientSession, own: Sequence[bytes]) -> list[Reply]:
        return [await ask(session, body) for body in own]

    async def load() -> Run:
        async with aiohttp.ClientSession(headers={"Content-Type": "application/json"}) as session:
            each = (client(session, bodies[index::clients]) for index in range(clients))
            return Run([reply for own in await asyncio.gather(*each) for reply in own])

    return timed(load())
