"""Agent sessions on simulated replicas, through real routers, in virtual time."""

import asyncio
import random
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from ray.serve.config import RequestRouterConfig

from beamsplit.generation import Generation, Sampling
from benchmarks.results import Row
from benchmarks.simulator import Ingress, Replica, run_in_virtual_time
from deployments.transport.prefix_router import PrefixRouter
from deployments.transport.router import AffinityRouter

REPLICAS = 8
AGENTS = 3
SHARED_TOKENS = 8000
"""An agent's instructions and tools, with which each of its sessions opens."""
TASK_TOKENS = (200, 1000)
TURNS = (10, 30)
REPLY_TOKENS = (50, 400)
TOOL_RESULT_TOKENS = (200, 2000)
MEAN_TOOL_S = 3

ROUTERS = {
    "Beamsplit": PrefixRouter,
    "Serve's default": RequestRouterConfig().get_request_router_class(),
    "affinity": AffinityRouter,
}


@dataclass(frozen=True)
class Workload:
    users: int
    """Each runs two sessions, one after the other."""
    same_opening: bool = False
    """An agent's sessions share their first user message, and so their affinity key."""


WORKLOADS = {
    "32 sessions": Workload(32),
    "128 sessions": Workload(128),
    "128 sessions that open alike": Workload(128, same_opening=True),
}


def routing(row: Row) -> None:
    """Simulated: agent sessions on 8 replicas, under three routers."""
    for load, workload in WORKLOADS.items():
        workload = Workload(row.size(workload.users, 4), workload.same_opening)
        for ingresses in (1, 2):
            case = f"{load}, {ingresses} ingress"
            for seed in range(row.repeats):
                for name, router in ROUTERS.items():
                    for figure, value in simulate(router, workload, ingresses, seed).items():
                        row.add(f"{case}, {name}: {figure}", value)
            ours, default, affinity = (f"{case}, {name}: mean first token ms" for name in ROUTERS)
            label = f"Simulated, {case}: first token over"
            row.check(f"{label} Serve's router's", row.ratio(ours, default), "x", "≤ 0.5")
            row.check(f"{label} affinity's", row.ratio(ours, affinity), "x")


def simulate(router: type, workload: Workload, ingresses: int, seed: int) -> dict[str, float]:
    # Serve's default router draws from the global generator.
    random.seed(seed)
    return run_in_virtual_time(_simulate(router, workload, ingresses, seed))


async def _simulate(router: type, workload: Workload, count: int, seed: int) -> dict[str, float]:
    replicas = [Replica(f"{seed}-{number}") for number in range(REPLICAS)]
    ingresses = [Ingress(router, replicas) for _ in range(count)]
    agents = [_text(random.Random(f"{seed} agent {n}"), SHARED_TOKENS) for n in range(AGENTS)]
    waits: list[float] = []

    async def user(number: int) -> None:
        # Each user has a generator of its own, so that every router meets the same sessions.
        chance = random.Random(f"{seed} user {number}")
        await asyncio.sleep(chance.uniform(0, 60))
        for session in range(2):
            agent = chance.randrange(AGENTS)
            key = f"{agent}" if workload.same_opening else f"{number}-{session}"
            for generation in _turns(chance, agents[agent]):
                waits.append(await ingresses[int(chance.random() * count)].ask(generation, key))
                await asyncio.sleep(chance.expovariate(1 / MEAN_TOOL_S))

    await asyncio.gather(*map(user, range(workload.users)))
    read = [replica.prompt_tokens for replica in replicas]
    return {
        "mean first token ms": 1000 * statistics.fmean(waits),
        "p99 first token ms": 1000 * statistics.quantiles(waits, n=100)[-1],
        "cached %": 100 * sum(replica.cached_tokens for replica in replicas) / sum(read),
        "busiest replica over the mean": max(read) / statistics.fmean(read),
    }


def _turns(chance: random.Random, shared: tuple[int, ...]) -> Iterator[Generation]:
    prompt = shared + _text(chance, chance.randint(*TASK_TOKENS))
    for _ in range(chance.randint(*TURNS)):
        reply = chance.randint(*REPLY_TOKENS)
        yield Generation("", prompt, Sampling(reply))
        prompt += _text(chance, reply + chance.randint(*TOOL_RESULT_TOKENS))


def _text(chance: random.Random, tokens: int) -> tuple[int, ...]:
    return tuple(memoryview(chance.randbytes(2 * tokens)).cast("H"))
