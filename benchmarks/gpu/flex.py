"""Bulk work in the spare tier, alone and beside live requests. vLLM gets it at a low priority."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from benchmarks.gpu.contenders import BEAMSPLIT, RAY, RUST
from benchmarks.gpu.requests import chats, question
from benchmarks.gpu.trial import Figures, Trial, Workload
from benchmarks.load import Json, Run
from benchmarks.workloads import chat

# A quarter more than the model's slots.
BULK_CLIENTS = 320
FILL_S = 8
PROBES = 20
WHOLE = {"stream": False, "stream_options": None}


async def warm(trial: Trial) -> None:
    """At full width, so that no workload pays for the first touch of memory.

    It is flex work, since for a minute after any other Beamsplit keeps capacity back from flex."""
    await trial.send(chats(trial.chance, trial.model, 256, 16, **_choose_tier(trial)), 256)


async def work_in_bulk(trial: Trial) -> Figures:
    bodies = _write_bulk(trial, 400, 150, (100, 300), _choose_tier(trial))
    return {"tokens/s": (await trial.send(bodies, BULK_CLIENTS)).tokens_per_s}


async def ask_beside_bulk(trial: Trial) -> Figures:
    return await probe_beside(trial, partial(trial.send, clients=BULK_CLIENTS), _choose_tier(trial))


async def probe_beside(
    trial: Trial, fill: Callable[[list[bytes]], Coroutine[Any, Any, object]], tier: Json
) -> Figures:
    """The bulk work fills the slots and then the KV cache. It is cancelled at the end."""
    idle = await _probe(trial, pause_s=0)
    bodies = _write_bulk(trial, 4 * BULK_CLIENTS, 400, (500, 1500), tier)
    async with asyncio.TaskGroup() as group:
        bulk = group.create_task(fill(bodies))
        await asyncio.sleep(FILL_S)
        busy = await _probe(trial, pause_s=0.5)
        bulk.cancel()
    return {
        "idle first token, ms": idle.first_token_ms,
        "first token, ms": busy.first_token_ms,
        "slowest first token, ms": 1000 * max(r.chunks[0] - r.asked for r in busy.replies),
        # The target: at most twice the idle time, plus 100 ms.
        "share of the allowance": busy.first_token_ms / (2 * idle.first_token_ms + 100),
    }


async def _probe(trial: Trial, pause_s: float) -> Run:
    """Live requests arrive on a schedule, however slowly they are answered, or else in turn."""
    bodies = chats(trial.chance, trial.model, PROBES, 4)
    if not pause_s:
        return await trial.send(bodies, 1)

    async def ask_later(delay_s: float, body: bytes) -> Run:
        await asyncio.sleep(delay_s)
        return await trial.send([body], 1)

    delays = (pause_s * (n + trial.chance.random()) for n in range(PROBES))
    runs = await asyncio.gather(*map(ask_later, delays, bodies))
    return Run([run.replies[0] for run in runs])


def _choose_tier(trial: Trial) -> Json:
    if trial.contender.is_ours:
        return {"service_tier": "flex"}
    return {} if trial.contender.name == RAY else {"priority": 1}


def _write_bulk(
    trial: Trial, count: int, words: int, tokens: tuple[int, int], tier: Json
) -> list[bytes]:
    chance = trial.chance
    return [
        chat(trial.model, [question(chance, words)], chance.randint(*tokens), **WHOLE, **tier)
        for _ in range(count)
    ]


WORKLOADS = (
    Workload("flex", work_in_bulk, {"tokens/s": "≥ 0.95"}, contenders=(BEAMSPLIT, RUST)),
    Workload("live", ask_beside_bulk, contenders=(BEAMSPLIT, RUST), settle_s=2),
)
