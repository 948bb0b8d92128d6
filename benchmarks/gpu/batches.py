"""Batches through OpenAI's client, beside the same lines sent to vLLM in order."""

import asyncio
import os
import time

import orjson
from openai import AsyncOpenAI

from benchmarks.gpu import flex
from benchmarks.gpu.contenders import BEAMSPLIT, RUST
from benchmarks.gpu.requests import prose, question, user
from benchmarks.gpu.trial import Figures, Trial, Workload
from benchmarks.load import CHAT, Json, share_cached
from benchmarks.workloads import chat

DOCUMENTS, DOCUMENT_TOKENS, QUESTIONS = 48, 5000, 6
POLL_S = 0.1
ENDED = ("completed", "failed", "expired", "cancelled")


async def ask_about_documents(trial: Trial) -> Figures:
    """As a nested loop writes them: the first question about every document, then the second."""
    texts = [prose(trial.chance, DOCUMENT_TOKENS) for _ in range(DOCUMENTS)]
    asked = (
        f"{t}\nQuestion {n}: {prose(trial.chance, 12)}" for n in range(QUESTIONS) for t in texts
    )
    return await _finish(trial, [_write_line(trial, user(text), 24) for text in asked])


async def ask_unrelated(trial: Trial) -> Figures:
    lines = [_write_line(trial, question(trial.chance, 500), 64) for _ in range(500)]
    return await _finish(trial, lines)


async def ask_beside_batch(trial: Trial) -> Figures:
    async def fill(bodies: list[bytes]) -> None:
        async with _connect(trial) as client:
            batch = await _create(client, bodies)
            try:
                await asyncio.Event().wait()
            finally:
                await client.batches.cancel(batch)

    return await flex.probe_beside(trial, fill, tier={})


def _write_line(trial: Trial, message: Json, tokens: int) -> bytes:
    return chat(trial.model, [message], tokens, **flex.WHOLE)


async def _finish(trial: Trial, bodies: list[bytes]) -> Figures:
    """From the start of the upload until the results have been read."""
    began = time.perf_counter()
    if trial.contender.is_ours:
        usages = await _run_batch(trial, bodies)
    else:
        usages = [reply.usage for reply in (await trial.send(bodies, flex.BULK_CLIENTS)).replies]
    if len(usages) != len(bodies):
        raise RuntimeError(f"only {len(usages)} of {len(bodies)} lines succeeded")
    return {
        "lines/s": len(bodies) / (time.perf_counter() - began),
        "cached, %": share_cached(usages),
    }


async def _run_batch(trial: Trial, bodies: list[bytes]) -> list[Json]:
    async with _connect(trial) as client:
        batch = await client.batches.retrieve(await _create(client, bodies))
        while batch.status not in ENDED:
            await asyncio.sleep(POLL_S)
            batch = await client.batches.retrieve(batch.id)
        if not batch.output_file_id:
            raise RuntimeError(f"the batch has no results: {batch}")
        lines = (await client.files.content(batch.output_file_id)).content.splitlines()
    return [orjson.loads(line)["response"]["body"]["usage"] for line in lines]


async def _create(client: AsyncOpenAI, bodies: list[bytes]) -> str:
    lines = (
        orjson.dumps(
            {"custom_id": str(n), "method": "POST", "url": CHAT, "body": orjson.Fragment(b)}
        )
        for n, b in enumerate(bodies)
    )
    file = await client.files.create(file=("lines.jsonl", b"\n".join(lines)), purpose="batch")
    window = {"endpoint": CHAT, "completion_window": "24h"}
    return (await client.batches.create(input_file_id=file.id, **window)).id


def _connect(trial: Trial) -> AsyncOpenAI:
    key = os.environ.get("BEAMSPLIT_BENCH_KEY", "unused")
    return AsyncOpenAI(base_url=f"{trial.contender.url()}/v1", api_key=key)


BESIDE_RUST = (BEAMSPLIT, RUST)
WORKLOADS = (
    Workload(
        "batch", ask_about_documents, {"lines/s": "≥ 3"}, contenders=BESIDE_RUST, is_gpu_bound=True
    ),
    Workload("batch-unrelated", ask_unrelated, {"lines/s": "≥ 0.95"}, contenders=BESIDE_RUST),
    Workload("batch-live", ask_beside_batch, contenders=(BEAMSPLIT,), settle_s=3),
)
