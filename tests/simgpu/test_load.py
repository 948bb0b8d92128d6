"""What vLLM reports as its load, against what its requests must hold."""

import asyncio
from dataclasses import astuple

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.v1.kv_offload.cpu.common import CPUOffloadingInfo
from vllm.v1.metrics.stats import SchedulerStats

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import load_engine
from beamsplit.generation import Generation, Sampling
from beamsplit.settings import ModelSettings
from tests.tiny import tiny_checkpoint

BLOCK_TOKENS, BLOCKS, PROMPT_TOKENS = 128, 65, 2000


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv("SIMGPU", "20,0,inf")
    args = {"max_model_len": 8000, "max_num_seqs": 1}
    args |= {"block_size": BLOCK_TOKENS, "num_gpu_blocks_override": BLOCKS}
    model = ModelSettings(name="m", source=str(tiny_checkpoint("text")), engine_args=args)
    yield (engine := load_engine(Checkpoint(model)))
    engine.shutdown()


async def test_the_load_follows_requests_as_they_wait_run_and_end(engine):
    def reply(token_id, max_tokens):
        sampling = Sampling(max_tokens, temperature=0, ignore_eos=True)
        return engine.generate(Generation("r", (token_id,) * PROMPT_TOKENS, sampling))

    async def load_after(pause_s):
        await asyncio.sleep(pause_s)
        return astuple(engine.load)

    async def falls_idle():
        for _ in range(300):
            if await load_after(0.1) == (0, 0):
                return True
        return False

    one_prompt = pytest.approx(PROMPT_TOKENS / (BLOCKS * BLOCK_TOKENS), abs=0.05)
    assert await load_after(0) == (0, 0)
    running, waiting = reply(100, 5000), reply(101, 1)
    await anext(running)
    first_token = asyncio.ensure_future(anext(waiting))
    assert await load_after(0.05) == (PROMPT_TOKENS, one_prompt)
    first_token.cancel()
    assert await load_after(0.05) == (0, one_prompt)
    steps = engine.steps
    while engine.steps == steps:
        await anext(running)
    await running.aclose()
    assert await falls_idle()
    # A rank that seemed busy after an abort would stop the other ranks' clock.
    assert not any(logger.has_work for logger in engine._meter._loggers)
    assert [delta async for delta in reply(102, 4)]
    assert await falls_idle()

    # One block is vLLM's own.
    assert astuple(engine.cache_size) == pytest.approx([BLOCKS * BLOCK_TOKENS] * 2, rel=0.03)
    (offload := OffloadingConnectorStats()).set_info(
        [CPUOffloadingInfo(1, 1, 1, cpu_kv_cache_size_tokens=50_000).as_config_info()]
    )
    engine._meter._loggers[0].record(SchedulerStats(kv_connector_stats=offload.to_dict()))
    assert engine.cache_size.kept_tokens == 50_000
