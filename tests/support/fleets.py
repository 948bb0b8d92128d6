"""Agents and other clients for the paged engine, in virtual time."""

import asyncio
import itertools
import random
from contextlib import suppress
from dataclasses import dataclass, field

from beamsplit.generation import Generation, Sampling
from tests.support.paged_engine import now

_starts = itertools.count(10**13, 10**6)


def text(tokens):
    """Gives tokens that no other text has."""
    return tuple(range(start := next(_starts), start + tokens))


@dataclass
class Outcome:
    generation: Generation
    asked: float
    first: float | None = None
    ended: float | None = None
    cached: int = 0
    token_ids: list = field(default_factory=list)
    notices: list = field(default_factory=list)

    def take(self, delta):
        if delta.is_held is not None:
            self.notices.append((now(), delta.is_held))
            return
        if self.first is None:
            self.first, self.cached = now(), delta.cached_tokens
        self.token_ids += delta.token_ids

    @property
    def first_token_s(self):
        return self.first - self.asked


async def ask(server, ids, tokens=48, outcomes=None, name="", **fields):
    outcome = Outcome(Generation(name, ids, Sampling(tokens), **fields), now())
    if outcomes is not None:
        outcomes.append(outcome)
    await server.write_reply(outcome.generation, outcome.take)
    outcome.ended = now()
    return outcome


def quick_tool_s(chance):
    return chance.expovariate(1 / 0.5)


def slow_tool_s(chance):
    return 10 ** chance.uniform(-1, 1)


@dataclass
class Fleet:
    """As the benchmarks' agents: each starts a new session when its last one ends."""

    agents: int = 40
    tool_s: object = quick_tool_s
    leaving: float = 0
    """The chance that a session ends at any turn, by hanging up in the middle of it."""
    turns: tuple = (10, 20)
    fields: dict = field(default_factory=dict)
    outcomes: list = field(default_factory=list)

    async def work(self, servers, seed=0):
        chance, shared = random.Random(seed), text(2000)
        async with asyncio.TaskGroup() as group:
            for _ in range(self.agents):
                group.create_task(self._work(servers, shared, random.Random(chance.random())))

    async def _work(self, servers, shared, chance):
        await asyncio.sleep(chance.uniform(0, 3))
        while True:
            ids, name = shared + text(chance.randint(4000, 10_000)), str(chance.random())
            for _ in range(chance.randint(*self.turns)):
                server = chance.choice(servers)
                if chance.random() < self.leaving:
                    await run_for(0.2, ask(server, ids, name=name, **self.fields))
                    break
                outcome = await ask(server, ids, 48, self.outcomes, name, **self.fields)
                ids += (*outcome.token_ids, *text(350))
                await asyncio.sleep(self.tool_s(chance))

    @property
    def done(self):
        return count_done(self.outcomes)

    @property
    def slowest_first_token_s(self):
        return max((each.first or now()) - each.asked for each in self.outcomes)


def count_done(outcomes):
    return sum(outcome.ended is not None for outcome in outcomes)


async def keep_asking(server, clients, prompt, tokens, outcomes, pause_s=0, **fields):
    """Clients that each send one new prompt after another."""

    async def work(chance):
        while True:
            await asyncio.sleep(chance.uniform(0, 2 * pause_s))
            length = chance.randint(tokens // 2 + 1, tokens * 3 // 2)
            await ask(server, text(prompt), length, outcomes, **fields)

    await asyncio.gather(*(work(random.Random(number)) for number in range(clients)))


async def run_for(seconds, *work):
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await asyncio.gather(*work)
