"""Fleets of agents, whose rate depends on how much of their context stays in the KV cache."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from benchmarks.gpu.contenders import BEAMSPLIT, RUST
from benchmarks.gpu.requests import prose, user
from benchmarks.gpu.trial import Figures, Trial, Workload
from benchmarks.load import Json, Reply, connected, share_cached
from benchmarks.workloads import chat

SHARED_TOKENS = 2000
OWN_TOKENS = (4000, 10_000)
TURNS = (10, 20)
REPLY_TOKENS = 48
TOOL_RESULT_TOKENS = 340
ARRIVAL_S = 3
HANG_UP_AFTER_S = 0.2


def draw_quick_tool_s(chance: random.Random) -> float:
    return chance.expovariate(1 / 0.5)


def draw_slow_tool_s(chance: random.Random) -> float:
    """From 0.1 to 10 s, evenly in the logarithm. The mean is 2.1 s."""
    return 10 ** chance.uniform(-1, 1)


@dataclass(frozen=True)
class Fleet:
    """Agents work for a fixed time, and each starts a new session as its last one ends."""

    agents: int
    draw_tool_s: Callable[[random.Random], float] = draw_quick_tool_s
    leaving: float = 0
    """The chance that a session ends at any turn, by hanging up in the middle of it."""
    time_share: float = 1
    """Of the trial's seconds."""

    async def __call__(self, trial: Trial) -> Figures:
        shared = {"role": "system", "content": prose(trial.chance, SHARED_TOKENS)}
        seconds = trial.seconds * self.time_share
        replies: list[Reply] = []
        waits: list[float] = []

        async def take_turn(url: str, messages: list[Json]) -> Reply:
            asked = time.perf_counter()
            try:
                async with connected(url) as connection:
                    body = chat(trial.model, messages, REPLY_TOKENS)
                    return await connection.ask(body)
            finally:
                # A turn that is still open at the end counts with the time that it has waited.
                waits.append(time.perf_counter() - asked)

        async def run_session(url: str, chance: random.Random) -> None:
            messages = [shared, user(prose(chance, chance.randint(*OWN_TOKENS)))]
            for _ in range(chance.randint(*TURNS)):
                if chance.random() < self.leaving:
                    return await _hang_up(url, chat(trial.model, messages, REPLY_TOKENS))
                replies.append(reply := await take_turn(url, messages))
                messages += [{"role": "assistant", "content": reply.text}]
                messages += [user(prose(chance, TOOL_RESULT_TOKENS))]
                await asyncio.sleep(self.draw_tool_s(chance))
            return None

        async def work(number: int, chance: random.Random) -> None:
            await asyncio.sleep(chance.uniform(0, ARRIVAL_S))
            while True:
                await run_session(trial.contender.url(client=number), chance)

        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
                for number in range(self.agents):
                    group.create_task(work(number, random.Random(trial.chance.random())))
        return {
            "turns/s": len(replies) / seconds,
            "cached, %": share_cached([reply.usage for reply in replies]),
            "median turn, s": statistics.median(waits),
            "mean turn, s": statistics.fmean(waits),
            "slowest turn, s": max(waits),
        }


async def _hang_up(url: str, body: bytes) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(HANG_UP_AFTER_S), connected(url) as connection:
            await connection.ask(body)


def _crowd(name: str, fleet: Fleet, gain: float, replicas: int = 1) -> Workload:
    return Workload(
        name,
        fleet,
        {"turns/s": f"≥ {gain}"},
        contenders=(BEAMSPLIT, RUST),
        replicas=replicas,
        settle_s=2,
        is_gpu_bound=True,
    )


WORKLOADS = (
    Workload(
        "agents-fit",
        Fleet(10, time_share=0.25),
        {"turns/s": "≥ 0.97"},
        contenders=(BEAMSPLIT, RUST),
        settle_s=2,
    ),
    _crowd("agents", Fleet(40), 3),
    # The workload's name seeds it, so this one differs from the last only in its seed.
    _crowd("agents-reseeded", Fleet(40, time_share=5 / 6), 2),
    _crowd("agents-slow-tools", Fleet(40, draw_slow_tool_s), 2),
    _crowd("agents-leaving", Fleet(40, leaving=0.1, time_share=5 / 6), 2),
    _crowd("agents-two-replicas", Fleet(80, time_share=5 / 6), 2, replicas=2),
)
