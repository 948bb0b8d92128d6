"""Requests whose replies are large, and a server in this process that times its own event loop."""

import asyncio
import gc
import json
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from msgspec import msgpack

from beamsplit.api.http import sse
from beamsplit.capabilities import ALL_TASKS, EngineSpec
from beamsplit.checkpoint import Checkpoint
from beamsplit.generation import Delta, Generation, Logprob, PoolingInput, Vectors
from beamsplit.settings import MIB, ModelSettings
from benchmarks.load import Json
from tests.inprocess import serving
from tests.support.downloads import SMOLLM, downloaded

ENGINE = f"{__name__}:InstantEngine"
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
STEP_TOKENS = 20
WIDTH = 4096
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
SCORED_CHAT = HELLO | {"logprobs": True, "top_logprobs": 20}
SCORED_RESPONSE = {"input": "Hi", "top_logprobs": 20, "include": ["message.output_text.logprobs"]}


@dataclass(frozen=True)
class LargeReply:
    path: str
    write_body: Callable[[int], Json]
    size: int
    """What the benchmark gives `write_body`. It also gives a tenth of it."""
    streams: bool = True


REPLIES = {
    "Chat: 32 choices of N tokens, with 20 alternatives": LargeReply(
        CHAT, lambda n: SCORED_CHAT | {"n": 32, "max_tokens": n}, 2000
    ),
    "Completions: the same": LargeReply(
        COMPLETIONS, lambda n: {"prompt": "Hi", "logprobs": 20, "n": 32, "max_tokens": n}, 2000
    ),
    "Chat: 32 choices of N tokens, with their ids": LargeReply(
        CHAT, lambda n: HELLO | {"n": 32, "max_tokens": n, "return_token_ids": True}, 30_000
    ),
    "Completions: an echo of N tokens, with logprobs": LargeReply(
        COMPLETIONS, lambda n: {"prompt": [1000] * n, "echo": True, "logprobs": 1}, 130_000
    ),
    "Completions: 32 echoes of N tokens, with their ids": LargeReply(
        COMPLETIONS,
        lambda n: {"prompt": [1000] * n, "n": 32, "echo": True, "return_token_ids": True},
        130_000,
    ),
    "Completions: `prompt_logprobs: 20` for N tokens": LargeReply(
        COMPLETIONS, lambda n: {"prompt": [1000] * n, "prompt_logprobs": 20}, 12_000, streams=False
    ),
    "Responses: N tokens, with 20 alternatives": LargeReply(
        RESPONSES, lambda n: SCORED_RESPONSE | {"max_output_tokens": n}, 30_000
    ),
    "Messages: N tokens": LargeReply("/v1/messages", lambda n: HELLO | {"max_tokens": n}, 130_000),
    "Embeddings: N vectors of 4,096": LargeReply(
        "/v1/embeddings", lambda n: {"model": "wide", "input": ["Hi"] * n}, 2040, streams=False
    ),
}


def score(token_id: int, alternatives: int, rank: int | None = None) -> Logprob:
    rivals = tuple((2000 + k, -1.2345678 - k) for k in range(alternatives))
    return Logprob(token_id, -0.5, rivals, rank)


class InstantEngine:
    """Costs only what an ingress would pay to decode its deltas from the token channel."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.longest_turn_s = 0.0
        """The most CPU time that this process has spent between two turns of the event loop."""
        self._timing = asyncio.create_task(self._time_turns())

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta]:
        asked = generation.sampling
        scored = [score(1000, asked.prompt_logprobs, 1)] if generation.scores_prompt else []
        steps, rest = divmod(asked.max_tokens - 1, STEP_TOKENS)

        def make_delta(tokens: int, **fields: Any) -> bytes:
            ids = tuple(range(1000, 1000 + tokens))
            scores = () if asked.logprobs is None else [score(i, asked.logprobs) for i in ids]
            return msgpack.encode(Delta(" word" * tokens, ids, scores, **fields))

        first = make_delta(1 + rest, prompt_logprobs=scored * (len(generation.token_ids) - 1))
        for step, encoded in enumerate([first, *[make_delta(STEP_TOKENS)] * steps]):
            await asyncio.sleep(0)
            delta = msgpack.decode(encoded, type=Delta)
            yield replace(delta, finish_reason="length") if step == steps else delta

    async def pool(self, inputs: Sequence[PoolingInput]) -> Vectors:
        await asyncio.sleep(0)
        return np.random.default_rng(0).random((len(inputs), WIDTH), np.float32)

    async def _time_turns(self) -> None:
        # A thread that holds the GIL holds the loop too, so every thread's time counts.
        while True:
            before = time.process_time()
            await asyncio.sleep(0.002)
            self.longest_turn_s = max(self.longest_turn_s, time.process_time() - before)


@dataclass
class ReplyCost:
    size: int
    ending: bytes
    cpu_s: float
    longest_turn_s: float


@contextmanager
def serving_instantly() -> Iterator[Any]:
    """Yields a server with the models `text`, whose context is 131,072 tokens, and `wide`."""
    spec = EngineSpec(ENGINE, unsupported=frozenset(), tasks=ALL_TASKS)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(ModelSettings, "spec", property(lambda _: spec)),
        # An instant engine can outrun any reader, which would then be cut off as a slow one.
        mock.patch.object(sse, "MOST_UNSENT_BYTES", 2**40),
    ):
        source = Checkpoint(ModelSettings(name="source", source=downloaded(SMOLLM)))
        for path in source.folder.glob("*.json"):
            shutil.copy(path, folder)
        config = Path(folder, "config.json")
        changes = {"hidden_size": WIDTH, "num_attention_heads": 32, "num_key_value_heads": 8}
        changes["max_position_embeddings"] = 131_072
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        model = {"source": folder, "engine": ENGINE}
        models = [model | {"name": "text"}, model | {"name": "wide", "task": "embed"}]
        with serving({"models": models}) as server:
            read_reply(server, CHAT, SCORED_CHAT | {"max_tokens": 1})
            read_reply(server, "/v1/embeddings", {"model": "wide", "input": "Hi"})
            # As an ingress does. Otherwise a full collection goes through every library's objects.
            gc.freeze()
            try:
                yield server
            finally:
                gc.unfreeze()


def read_pieces(server: Any, path: str, body: Json) -> Iterator[bytes]:
    with server.open(path, {"model": "text"} | body) as reply:
        assert reply.status == 200, reply.read()
        yield from iter(lambda: reply.read(MIB), b"")


def read_reply(server: Any, path: str, body: Json) -> bytes:
    return b"".join(read_pieces(server, path, body))


def measure_reply(server: Any, reply: LargeReply, size: int, stream: bool) -> ReplyCost:
    """The CPU time leaves out this thread, which is the client."""
    engine = server.backend.engines["text"]
    body = reply.write_body(size) | ({"stream": True} if stream else {})
    engine.longest_turn_s, total, ending = 0, 0, b""
    began = time.process_time() - time.thread_time()
    for piece in read_pieces(server, reply.path, body):
        total, ending = total + len(piece), (ending + piece[-500:])[-500:]
    cpu_s = time.process_time() - time.thread_time() - began
    return ReplyCost(total, ending, cpu_s, engine.longest_turn_s)
