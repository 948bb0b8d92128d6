"""Engines that hang, and engines that only seem to, behind the real guard in virtual time."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from beamsplit.engines.protocol import EngineLoad
from beamsplit.generation import Delta, Generation, PoolingInput, Sampling
from beamsplit.settings import ModelSettings
from benchmarks.simulator import run_in_virtual_time
from deployments.replica import watchdog
from deployments.replica.guard import EngineGuard
from deployments.replica.watchdog import EngineProcesses
from tests.scripted import scripted_model
from tests.servers import eventually

NOTICE_S = 60
LONGEST_S = 600


class PlainEngine:
    """Has only what every engine must. Like a GPU, it does one thing at a time."""

    prefill_s = 0.0

    def __init__(self):
        self.device = asyncio.Lock()

    async def step(self, seconds):
        async with self.device:
            await asyncio.sleep(seconds)

    async def generate(self, generation):
        await self.step(self.prefill_s if generation.prompt_tokens > 1 else 0)
        for _ in range(generation.sampling.max_tokens):
            await self.step(0.5)
            yield Delta("a", (1,))

    async def pool(self, inputs):
        await self.step(self.prefill_s if inputs[0].tokens > 1 else 0)
        return np.zeros((1, 1), np.float32)


class SteppingEngine(PlainEngine):
    """Reports its steps, which are short, as vLLM's are on a GPU."""

    steps, load = 0.0, EngineLoad(queued_tokens=200_000)

    async def step(self, seconds):
        for _ in range(max(1, int(seconds))):
            await super().step(min(seconds, 1))
            self.steps = asyncio.get_running_loop().time()

    def estimate_step_s(self, tokens):
        return 8


class Rig:
    def __init__(self, engine):
        self.engine, self.loop = engine, asyncio.get_running_loop()
        self.hang = self.loop.create_future()
        self.guard = EngineGuard(engine, ModelSettings(**scripted_model()), None, self.report)

    def report(self, cause):
        if not self.hang.done():
            self.hang.set_result(cause)

    def ask(self, prompt=20, tokens=2):
        generation = Generation("", (7,) * prompt, Sampling(tokens))
        return asyncio.create_task(self.guard.write_reply(generation, lambda delta: None))

    def pool(self, prompt=20):
        return asyncio.create_task(self.guard.pool([PoolingInput((7,) * prompt)], None))

    async def time_the_hang(self):
        await self.engine.device.acquire()
        began = self.loop.time()
        assert "made no progress" in await asyncio.wait_for(self.hang, 2 * LONGEST_S)
        return self.loop.time() - began


@pytest.fixture
def processes(monkeypatch):
    """What the watchdog sees of the engine's processes."""
    seen = {"is_computing": False, "is_stopped": False}
    monkeypatch.setattr(watchdog.EngineProcesses, "inspect", lambda *_: tuple(seen.values()))
    return seen


@pytest.fixture
def play(processes):
    def run(story, engine=PlainEngine):
        async def begin():
            return await story(Rig(engine()))

        return run_in_virtual_time(begin())

    return run


@pytest.mark.parametrize("engine", [PlainEngine, SteppingEngine])
def test_a_hang_in_a_reply_is_noticed_though_long_prompts_keep_coming(play, processes, engine):
    async def story(rig):
        rig.ask(tokens=1000)
        await asyncio.sleep(10)
        for second in range(5, 60):
            rig.loop.call_later(second, rig.ask, 10_000)
        return await rig.time_the_hang()

    assert 40 < play(story, engine) < NOTICE_S


@pytest.mark.parametrize("call", ["ask", "pool"])
def test_an_idle_engine_is_found_hung_by_a_client_that_gives_up(play, call):
    async def story(rig):
        await getattr(rig, call)()
        await asyncio.sleep(1000)
        timing = asyncio.create_task(rig.time_the_hang())
        rig.loop.call_later(10, getattr(rig, call)().cancel)
        return await timing

    assert 40 < play(story) < NOTICE_S


@pytest.mark.parametrize("call", ["ask", "pool"])
@pytest.mark.parametrize("engine", [PlainEngine, SteppingEngine])
def test_a_prefill_of_three_minutes_is_left_alone(play, engine, call):
    async def story(rig):
        await getattr(rig, call)()
        if call == "ask":
            rig.ask(tokens=20)
            await asyncio.sleep(3)
        rig.engine.prefill_s = 180
        await getattr(rig, call)(4000)
        await asyncio.sleep(LONGEST_S)
        return rig.hang.done()

    assert not play(story, engine)


def test_a_first_compile_is_left_alone(play):
    async def story(rig):
        rig.engine.prefill_s = 400
        await rig.ask()
        return rig.hang.done()

    assert not play(story)


def test_an_engine_that_answers_the_probe_is_not_hung_however_long_a_reply_waits(play):
    class Waiting(PlainEngine):
        async def generate(self, generation):
            await asyncio.sleep(2 * LONGEST_S * (generation.prompt_tokens > 20))
            yield Delta("a", (1,))

    async def story(rig):
        await rig.ask()
        await rig.ask(21)
        return rig.hang.done()

    assert not play(story, Waiting)


@pytest.mark.parametrize(
    ("prompt", "seen", "fewest_s", "most_s"),
    [
        (20, {"is_computing": True}, 500, LONGEST_S),
        (100_000, {}, 500, LONGEST_S),
        (100_000, {"is_stopped": True}, 40, NOTICE_S),
    ],
)
def test_no_excuse_lasts_and_a_stopped_process_has_none(
    play, processes, prompt, seen, fewest_s, most_s
):
    async def story(rig):
        await rig.ask()
        timing = asyncio.create_task(rig.time_the_hang())
        rig.ask(prompt)
        return await timing

    processes |= seen
    assert fewest_s < play(story) < most_s


def test_an_engine_on_another_server_is_not_watched(play):
    async def story(rig):
        rig.engine.is_remote, rig.engine.prefill_s = True, 2 * LONGEST_S
        await rig.ask()
        return rig.hang.done()

    assert not play(story)


@contextmanager
def spinning():
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as child:
        try:
            yield psutil.Process(child.pid)
        finally:
            child.kill()


def test_a_spinning_process_counts_on_a_cpu_and_only_a_new_one_on_a_gpu(monkeypatch):
    with spinning() as child:
        monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: [child])
        assert EngineProcesses(has_gpu=True).inspect(10) == (True, False)
        later = child.create_time() + 1000
        monkeypatch.setattr(watchdog.time, "time", lambda: later)
        on_cpu, on_gpu = EngineProcesses(has_gpu=False), EngineProcesses(has_gpu=True)
        on_gpu.inspect(0.1)
        eventually(lambda: on_cpu.inspect(0.1) == (True, False))
        assert on_gpu.inspect(0.1) == (False, False)
        child.suspend()
        eventually(lambda: on_gpu.inspect(0.1) == (False, True))
