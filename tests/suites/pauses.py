"""A reply that is held or paused equals its undisturbed twin. Needs an in-process `endpoint`."""

import asyncio
import random
from dataclasses import replace
from functools import partial

import pytest

from beamsplit.engines.protocol import CacheSize, make_ask
from beamsplit.generation import Sampling
from beamsplit.scheduling import flex
from beamsplit.scheduling.scheduler import ReplicaScheduler
from tests.suites.resume import CALL, JSON, fold
from tests.suites.tools import WEATHER

LONG = [{"role": "user", "content": "The tide rose and fell. " * 200 + "Tell a story about it."}]
REPLIES = {
    "text": {"messages": LONG, "max_tokens": 40, "min_tokens": 40},
    "call": CALL,
    "json": JSON,
}


class Disturber:
    """A scheduler with one slot, and other work that arrives when a reply has so many tokens."""

    def __init__(self, backend, cache, moments=()):
        self._ask, self._moments, self._others = make_ask(backend.engines["text"]), moments, set()
        settings = backend.models["text"].model_copy(update={"max_hold_s": 0.3})
        self.scheduler = ReplicaScheduler(settings, 1, cache, 9)
        self.notices, self.asked = [], []

    async def write_reply(self, model, generation, sink, **_):
        count = 0

        def take(delta):
            nonlocal count
            self.notices.append(delta.is_held)
            before, count = count, count + len(delta.token_ids)
            if any(before < moment <= count for moment in self._moments):
                self._others.add(asyncio.create_task(self._interrupt(generation, 2)))
            sink(delta)

        # This makes flex wary, so that it reads a long prompt in pieces.
        await self._interrupt(generation, 1)
        if generation.tier == "default":
            self._others.add(blocker := asyncio.create_task(self._interrupt(generation, 1500)))
            await asyncio.sleep(0)
            asyncio.get_running_loop().call_later(0.4, blocker.cancel)
        await self.scheduler.write_reply(self._record, generation, take)
        await asyncio.gather(*self._others, return_exceptions=True)

    async def _record(self, generation, sink):
        self.asked.append(generation)
        await self._ask(generation, sink)

    async def _interrupt(self, generation, tokens):
        sampling = Sampling(tokens, temperature=0, ignore_eos=True)
        other = replace(
            generation,
            token_ids=(*range(50, 150),),
            sampling=sampling,
            grammar=None,
            tier="default",
        )
        await self.scheduler.write_reply(self._ask, other, lambda delta: None)


def stream(endpoint, **fields):
    body = {"model": "text", "messages": WEATHER, "temperature": 0, "max_tokens": 160}
    answer = endpoint.chat(**body | fields, stream=True, stream_options={"include_usage": True})
    assert answer.status == 200, answer.text
    return fold(answer.events)


class PauseContract:
    @pytest.mark.parametrize("kind", REPLIES)
    def test_flex_paused_at_seeded_moments_equals_its_twin(self, endpoint, monkeypatch, kind):
        endpoint.backend.cuts = ()
        ask = partial(stream, endpoint, **REPLIES[kind])
        _, (prompt, tokens) = twin = ask()
        moments = random.Random(kind).sample(range(1, tokens - 8), 4)
        disturber = Disturber(endpoint.backend, CacheSize(100_000, 100_000), moments)
        monkeypatch.setattr(endpoint.backend, "write_reply", disturber.write_reply)
        monkeypatch.setattr(flex, "PIECE_S", 0)
        assert ask(service_tier="flex") == twin
        assert any(generation.progress.token_ids for generation in disturber.asked)
        if prompt > flex.SMALLEST_PIECE:
            assert len(disturber.asked[0].token_ids) == flex.SMALLEST_PIECE

    def test_a_held_turn_equals_its_twin(self, endpoint, monkeypatch):
        endpoint.backend.cuts = ()
        twin = stream(endpoint, **REPLIES["text"])
        disturber = Disturber(endpoint.backend, CacheSize(1200, 1200))
        monkeypatch.setattr(endpoint.backend, "write_reply", disturber.write_reply)
        assert stream(endpoint, **REPLIES["text"]) == twin
        assert disturber.notices[:3] == [True, False, None]
