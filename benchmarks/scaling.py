"""How the ingress's CPU time and memory grow with its input. No server runs, and no clock."""

import asyncio
import gc
import itertools
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from starlette.types import ASGIApp, Message

from beamsplit.api.app import create_app
from beamsplit.generation import Delta, Generation, Media, Sink
from beamsplit.pipeline.gateway import Gateway
from beamsplit.settings import parse_settings
from benchmarks import servers, workloads
from benchmarks.clock import CALL_CLOSES, CALL_OPENS, ENGINE
from benchmarks.load import Json
from benchmarks.results import Row
from tests.inprocess import recording_metrics
from tests.pictures import asking, data_url
from tests.support.downloads import SMOLLM, downloaded

_names = itertools.count()


class InstantBackend:
    """Stands for the other deployments. A call's argument is `max_tokens` tokens long."""

    async def prepare(self, *_: object) -> Media:
        return Media("image", np.zeros((336, 448, 3), np.uint8), "digest", 576)

    async def write_reply(self, _: str, generation: Generation, sink: Sink, **__: object) -> None:
        sink(Delta(CALL_OPENS if generation.grammar else "", (0,)))
        for _ in range(generation.sampling.max_tokens):
            sink(Delta(" word", (0,)))
        sink(Delta(CALL_CLOSES if generation.grammar else "", (0,), finish_reason="stop"))


def _messages(count: int) -> bytes:
    turns = zip(itertools.cycle(["user", "assistant"]), range(count + 1))
    return workloads.chat("text", [workloads.question(20)[0] | {"role": r} for r, _ in turns], 1)


def _tools(count: int) -> bytes:
    def tool(number: int) -> Json:
        fields = {f"{word}_{number}": {"type": "string"} for word in workloads.WORDS[:4]}
        schema = {"type": "object", "properties": fields}
        return {"type": "function", "function": {"name": f"tool_{number}", "parameters": schema}}

    tools = [tool(next(_names)) for _ in range(count)]
    return workloads.chat("text", workloads.question(), 1, tools=tools)


def _images(count: int) -> bytes:
    part = {"type": "image_url", "image_url": {"url": data_url(bytes(1_000_000))}}
    return workloads.chat("llava", asking("Compare these.", *[part] * count), 1)


def _prompt(words: int) -> bytes:
    return workloads.chat("text", workloads.question(words), 1)


def _call(tokens: int) -> bytes:
    return workloads.chat(
        "text", workloads.question(), tokens, tools=[workloads.NOTE], tool_choice="required"
    )


INPUTS: dict[str, tuple[Callable[[int], bytes], int]] = {
    "messages": (_messages, 200),
    "tools": (_tools, 40),
    "images": (_images, 6),
    "prompt": (_prompt, 10_000),
    "tool call": (_call, 2000),
}


def scaling(row: Row) -> None:
    """Ten times the messages, tools, images, prompt and tool call."""
    sources = {"text": downloaded(SMOLLM), "llava": servers.tiny(servers.MAIN, "llava")}
    roomy = {"engine": ENGINE, "engine_args": {"max_model_len": 131072}}
    models = [{"name": name, "source": source, **roomy} for name, source in sources.items()]
    metrics = recording_metrics(defaultdict(_Discard))
    app = create_app(Gateway(parse_settings({"models": models}), InstantBackend(), metrics))
    asyncio.run(_measure(row, app))
    for name, (_, size) in INPUTS.items():
        for figure, label in (("CPU ms", "time"), ("peak MiB", "memory")):
            ratio = row.ratio(f"{name}, {10 * size}: {figure}", f"{name}, {size}: {figure}")
            row.check(f"Ten times the {name}: ingress {label}", ratio, "x", "≤ 10")


class _Discard:
    def append(self, _: object) -> None:
        """Kept, each token's metric would count as the ingress's memory."""


async def _measure(row: Row, app: ASGIApp) -> None:
    for make, size in INPUTS.values():
        await _post(app, make(size))
    # As Serve's throughput mode does, so that a collection does not walk every imported module.
    gc.freeze()
    for _, (name, (make, size)) in itertools.product(range(row.repeats), INPUTS.items()):
        for count in (size, 10 * size):
            bodies = [make(count) for _ in range(row.size(5, 1))]
            start = time.process_time()
            for body in bodies:
                await _post(app, body)
            row.add(f"{name}, {count}: CPU ms", 1000 * (time.process_time() - start) / len(bodies))
            body = make(count)
            tracemalloc.start()
            await _post(app, body)
            row.add(f"{name}, {count}: peak MiB", tracemalloc.get_traced_memory()[1] / 2**20)
            tracemalloc.stop()


async def _post(app: ASGIApp, body: bytes) -> None:
    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    async def send(message: Message) -> None:
        if message.get("status", 200) != 200:
            raise RuntimeError(f"the ingress answered {message['status']}")

    scope: dict[str, Any] = {"type": "http", "method": "POST", "path": "/v1/chat/completions"}
    headers = [(b"content-type", b"application/json")]
    await app(scope | {"headers": headers, "query_string": b""}, receive, send)
