"""The real transformers engines behind a replica's guard, with their model thread blocked."""

import asyncio
import threading

import pytest

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import load_engine
from beamsplit.generation import Generation, PoolingInput, Sampling
from beamsplit.settings import ModelSettings
from deployments.replica.guard import EngineGuard
from tests.support.tiny_retrieval import on_transformers, tiny_embedder
from tests.tiny import tiny_checkpoint


@pytest.mark.parametrize("task", ["generate", "embed"])
async def test_a_probe_runs_a_step_and_a_blocked_thread_is_a_hang(task, tmp_path):
    source = tiny_checkpoint("qwen2-vl") if task == "generate" else tiny_embedder(tmp_path)
    model = ModelSettings(**on_transformers("m", str(source)), hang_timeout_s=1)
    engine, losses = load_engine(Checkpoint(model)), asyncio.Queue()
    guard = EngineGuard(engine, model, None, losses.put_nowait)

    def call():
        if task == "embed":
            return guard.pool([PoolingInput((7,) * 5)], None)
        return guard.write_reply(Generation("r", (7,) * 5, Sampling(2)), lambda delta: None)

    await call()
    steps = engine.steps
    await guard._probe()
    await call()
    assert engine.steps > steps
    assert losses.empty()

    release = threading.Event()
    (engine._thread if task == "embed" else engine._scheduler._thread).submit(release.wait)
    stuck = asyncio.create_task(call())
    try:
        assert "made no progress" in await asyncio.wait_for(losses.get(), 60)
    finally:
        release.set()
        await stuck
