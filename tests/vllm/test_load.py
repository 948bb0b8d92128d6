"""What real vLLM reports as its load, against what its requests must hold."""

import json
import subprocess
import sys

import pytest

from tests.servers import VLLM_ON_CPU, quiet_environment
from tests.tiny import tiny_checkpoint

BLOCK_TOKENS, BLOCKS, PROMPT_TOKENS = 128, 65, 2000
MEASURE = f"""
import asyncio, dataclasses, json, sys
from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import load_engine
from beamsplit.generation import Generation, Sampling
from beamsplit.settings import ModelSettings

async def main():
    args = dict(enforce_eager=True, max_model_len=8000, max_num_seqs=1)
    args |= dict(block_size={BLOCK_TOKENS}, num_gpu_blocks_override={BLOCKS})
    model = ModelSettings(name="m", source=sys.argv[1], engine_args=args, resources=dict(gpus=0))
    engine, loads = load_engine(Checkpoint(model)), dict()

    def reply(token_id, max_tokens):
        sampling = Sampling(max_tokens, temperature=0, ignore_eos=True)
        return engine.generate(Generation("r", (token_id,) * {PROMPT_TOKENS}, sampling))

    async def note(moment, pause_s=0):
        await asyncio.sleep(pause_s)
        loads[moment] = dataclasses.astuple(engine.load)

    async def note_when_idle(moment):
        for _ in range(300):
            await note(moment, 0.1)
            if not any(loads[moment]):
                break

    await note("idle")
    running, waiting = reply(100, 5000), reply(101, 1)
    await anext(running)
    first_token = asyncio.ensure_future(anext(waiting))
    await note("one runs and one waits")
    first_token.cancel()
    await note("the waiting one hung up", 0.05)
    await running.aclose()
    await note_when_idle("both hung up")
    [delta async for delta in reply(102, 4)]
    await note_when_idle("finished")
    print("LOADS", json.dumps(loads), flush=True)

asyncio.run(main())
"""


def test_the_load_follows_requests_as_they_wait_run_and_end(tmp_path):
    command = [sys.executable, "-c", MEASURE, tiny_checkpoint("text")]
    environment = quiet_environment(tmp_path, **VLLM_ON_CPU, TORCHDYNAMO_DISABLE="1")
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "LOADS" in run.stdout, run.stdout + run.stderr
    loads = json.loads(run.stdout.partition("LOADS")[2].splitlines()[0])
    print(loads)
    one_prompt = pytest.approx(PROMPT_TOKENS / (BLOCKS * BLOCK_TOKENS), abs=0.05)
    assert loads == {
        "idle": [0, 0],
        "one runs and one waits": [PROMPT_TOKENS, one_prompt],
        "the waiting one hung up": [0, one_prompt],
        "both hung up": [0, 0],
        "finished": [0, 0],
    }
