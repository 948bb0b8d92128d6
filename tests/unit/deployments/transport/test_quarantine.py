"""Poison requests against the real failover, quarantine, router and guard, in virtual time.

Only Serve's calls and the head node's key-value store are played here."""

import asyncio
import itertools
import logging
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from ray.exceptions import ActorDiedError

from beamsplit.errors import HandedOver, InvalidRequest, ReplicaLost
from beamsplit.generation import Delta, Generation, PoolingInput, Retry, Sampling
from beamsplit.pipeline.failover import Failover
from beamsplit.runtime import refresh
from beamsplit.settings import ModelSettings
from benchmarks.simulator import Ingress, Replica, run_in_virtual_time
from deployments.replica.guard import EngineGuard
from deployments.transport import liveness
from deployments.transport.poison import quarantine, verdicts
from deployments.transport.poison.quarantine import REFUSE_S, Quarantine, make_key
from deployments.transport.prefix_router import PrefixRouter
from tests.inprocess import recording_metrics
from tests.scripted import scripted_model

POISON, TOKEN_S, TOKENS = 666, 0.02, 200
MODEL = ModelSettings(**scripted_model())
names = map(str, itertools.count())


def prompt(first, tokens=TOKENS, **sampling):
    return Generation(f"id-{first}", (first, 2, 3), Sampling(tokens, **sampling))


class Mortal(Replica):
    """Dies, with no last words, when it reaches token `fleet.fatal_at` of the poison."""

    max_ongoing_requests = 1000

    def __init__(self, fleet):
        super().__init__(next(names))
        self.fleet, self.name, self.calls = fleet, self.replica_id.unique_id, set()
        self.is_dead = False
        self.guard = EngineGuard(self, MODEL, self.record, self.die)

    async def record(self, suspect):
        if not self.is_dead:
            self.fleet.verdicts.write_trial(self.name, suspect)

    async def get_queue_len(self, *, deadline_s):
        if self.is_dead:
            raise ActorDiedError
        return await super().get_queue_len(deadline_s=deadline_s)

    def die(self, cause=""):
        if not self.is_dead:
            self.is_dead = True
            self.fleet.deaths += 1
            for call in self.calls:
                call.cancel()
            asyncio.get_running_loop().call_later(self.fleet.start_s, self.fleet.grow)

    async def step(self, first, position):
        await asyncio.sleep(TOKEN_S)
        if self.fleet.is_broken or (first, position) == (POISON, self.fleet.fatal_at):
            if self.fleet.hangs:
                self.step = lambda *_: asyncio.Event().wait()
            else:
                self.die()
            await asyncio.Event().wait()

    async def generate(self, generation):
        last = generation.sampling.max_tokens - 1
        for position in range(len(generation.progress.token_ids), last + 1):
            await self.step(generation.token_ids[0], position)
            yield Delta("", (position,), finish_reason="length" if position == last else None)

    async def pool(self, inputs):
        await self.step(inputs[0].token_ids[0], 0)
        return np.ones((1, 1), np.float32)

    async def serve(self, work):
        self.calls.add(call := asyncio.create_task(work))
        try:
            if not self.is_dead:
                await asyncio.wait([call])
            if not self.is_dead:
                return call.result()
            loss = ReplicaLost("Lost.")
            loss.replica = self.name
            raise loss
        finally:
            call.cancel()


class Fleet:
    """Three replicas, which are replaced as they die, and two ingresses."""

    deaths, fatal_at, start_s, hangs, is_broken = 0, 0, 20, False, False

    def __init__(self):
        self.verdicts, self.random = verdicts.Verdicts("app"), random.Random(0)
        self.replicas = [Mortal(self) for _ in range(3)]
        self.router = Ingress(PrefixRouter, self.replicas).router
        self.ingresses = [Quarantine(self.verdicts), Quarantine(self.verdicts)]
        self.metrics = recording_metrics(defaultdict(list))

    def grow(self):
        self.replicas[:] = [*(each for each in self.replicas if not each.is_dead), Mortal(self)]
        self.router.update_replicas(self.replicas)

    async def route(self, work):
        call = type("Call", (), {"args": [work]})
        while not (open_ := self.router.narrow([r for r in self.replicas if not r.is_dead], call)):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return self.random.choice(open_)

    async def attempt(self, ingress, resumes, generation, sink):
        screen = self.ingresses[ingress].screen
        async with screen("m", generation, generation.request_id, resumes) as retry:
            replica = await self.route(generation := replace(generation, retry=retry))
            await replica.serve(replica.guard.write_reply(generation, sink))

    async def stream(self, generation, ingress=0):
        deltas, ask = [], partial(self.attempt, ingress, True)
        await Failover(2, self.metrics, "m").resume(ask, generation, deltas.append)
        return [token for delta in deltas for token in delta.token_ids]

    async def collect(self, generation, ingress=0):
        async def call():
            await self.attempt(ingress, False, generation, (deltas := []).append)
            return [token for delta in deltas for token in delta.token_ids]

        return await Failover(2, self.metrics, "m").retry(call)

    async def pool(self, first, ingress=0):
        async def call():
            inputs = [PoolingInput((first, 2))]
            async with self.ingresses[ingress].screen("m", inputs, "id") as retry:
                replica = await self.route(inputs)
                return await replica.serve(replica.guard.pool(inputs, retry))

        return await Failover(2, self.metrics, "m").retry(call)

    async def start_bystanders(self, count, tokens=TOKENS):
        kinds = itertools.cycle([self.stream, self.stream, self.collect])
        calls = [next(kinds)(prompt(10 + n, tokens), n % 2) for n in range(count)]
        together = asyncio.gather(*calls)
        await asyncio.sleep(1)
        return together


@pytest.fixture(autouse=True)
def store(monkeypatch):
    """The head node's store, and a clock that follows the loop's."""
    keys = {}

    async def call_here(function, *arguments):
        await asyncio.sleep(0.001)
        return function(*arguments)

    clock = type("Clock", (), dict.fromkeys(["time", "monotonic"], staticmethod(now)))
    for module in (verdicts, quarantine, liveness, refresh):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(liveness.Watch, "last_loss_at", -1e9)
    monkeypatch.setattr(asyncio, "to_thread", call_here)
    monkeypatch.setattr(verdicts, "write_key", keys.__setitem__)
    monkeypatch.setattr(verdicts, "read_key", keys.get)
    monkeypatch.setattr(verdicts, "delete_key", lambda key: keys.pop(key, None))
    monkeypatch.setattr(verdicts, "list_keys", lambda p: [k for k in keys if k.startswith(p)])
    monkeypatch.setattr("deployments.replica.watchdog.EngineProcesses.inspect", lambda *_: (0, 0))
    return keys


def now():
    return asyncio.get_running_loop().time()


def play(story):
    async def begin():
        async with asyncio.timeout(2 * REFUSE_S):
            return await story(Fleet())

    return run_in_virtual_time(begin())


async def expect_refusal(call):
    with pytest.raises(InvalidRequest) as refusal:
        await call
    assert (refusal.value.status, refusal.value.code) == (400, "poison_request")
    return refusal.value


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.parametrize(
    ("kind", "fatal_at"),
    [("stream", 0), ("stream", 3), ("stream", 90), ("collect", 0), ("collect", 30)],
)
def test_poison_costs_two_replicas_and_every_bystander_finishes(kind, fatal_at, hangs, caplog):
    async def story(fleet):
        fleet.fatal_at, fleet.hangs, send = fatal_at, hangs, getattr(fleet, kind)
        bystanders = await fleet.start_bystanders(12)
        assert "'id-666'" in (await expect_refusal(send(prompt(POISON)))).message
        await expect_refusal(send(prompt(POISON, seed=5), ingress=1))
        fleet.ingresses[1] = Quarantine(fleet.verdicts)
        await expect_refusal(send(prompt(POISON), ingress=1))
        assert await bystanders == [list(range(TOKENS))] * 12
        assert fleet.deaths == 2

    play(story)
    (record,) = (each for each in caplog.records if each.levelno == logging.ERROR)
    assert "'id-666' crashed two replicas" in record.getMessage()


def test_copies_of_a_poison_go_on_trial_at_one_replica():
    async def story(fleet):
        turns = itertools.chain([0] * 4, itertools.count())
        fleet.random.choice = lambda replicas: replicas[next(turns) % len(replicas)]
        await asyncio.gather(
            *(expect_refusal(fleet.stream(prompt(POISON), n % 2)) for n in range(4))
        )
        return fleet.deaths

    assert play(story) == 2


def test_an_input_to_embed_is_told_from_its_neighbours():
    async def story(fleet):
        others = asyncio.gather(*(fleet.pool(10 + n, n % 2) for n in range(30)))
        await expect_refusal(fleet.pool(POISON))
        await others
        await expect_refusal(fleet.pool(POISON, ingress=1))
        return fleet.deaths

    assert play(story) == 2


def test_a_suspect_that_gave_up_waiting_is_still_one_at_the_next_ingress():
    async def story(fleet):
        await fleet.stream(prompt(10, 1), ingress=1)
        del fleet.replicas[1:]
        with suppress(TimeoutError):
            await asyncio.wait_for(fleet.stream(prompt(POISON)), fleet.start_s / 2)
        await asyncio.sleep(1)
        await expect_refusal(fleet.stream(prompt(POISON), ingress=1))
        return fleet.deaths

    assert play(story) == 2


def test_a_refusal_ends_and_leaves_no_verdict_behind(store):
    async def story(fleet):
        await expect_refusal(fleet.stream(prompt(POISON)))
        fleet.fatal_at = None
        assert await fleet.stream(prompt(POISON, 1, temperature=0)) == [0]
        await asyncio.sleep(REFUSE_S)
        assert await fleet.stream(prompt(POISON, 1)) == [0]

    play(story)
    assert [key for key in store if "Verdict" in key] == []


def test_an_engine_that_dies_on_anything_blames_nobody():
    async def story(fleet):
        fleet.is_broken = True
        with pytest.raises(ReplicaLost):
            await fleet.stream(prompt(10))

    play(story)


@pytest.mark.parametrize(("count", "most_s"), [(9, 1.5), (300, 10)])
def test_trials_delay_an_ordinary_failover_only_briefly(count, most_s):
    async def story(fleet):
        streams = asyncio.gather(*(fleet.stream(prompt(10 + n, 100)) for n in range(count)))
        await asyncio.sleep(1)
        fleet.replicas[0].die()
        assert await streams == [list(range(100))] * count
        return now() - 100 * TOKEN_S

    assert 0 < play(story) < most_s


def test_failover_does_not_depend_on_the_head_node(monkeypatch):
    async def story(fleet):
        bystanders = await fleet.start_bystanders(60)
        monkeypatch.setattr(asyncio, "to_thread", lambda *_: asyncio.Event().wait())
        for replica in fleet.replicas:
            replica.guard._trials._record = lambda suspect: asyncio.Event().wait()
        fleet.replicas[0].die()
        assert await bystanders == [list(range(TOKENS))] * 60
        return now()

    assert play(story) < 12


def test_a_request_that_equals_a_running_suspect_is_not_one():
    async def story(fleet):
        screen = partial(fleet.ingresses[0].screen, "m", prompt(10), "id")
        with suppress(ReplicaLost):
            async with screen():
                raise ReplicaLost("Lost.")
        async with screen() as retry, screen() as twin:
            assert (bool(retry.suspect), twin) == (True, None)

    play(story)


def test_a_planned_move_avoids_its_replica_and_raises_no_suspicion():
    async def story(fleet):
        screen = partial(fleet.ingresses[0].screen, "m", prompt(10), "id")
        with suppress(HandedOver):
            async with screen():
                (move := HandedOver("Leaving.")).replica = "old"
                raise move
        async with screen() as retry:
            assert retry == Retry(avoid=("old",))
        async with screen() as retry:
            assert retry is None

    play(story)


@pytest.mark.parametrize("length", [3, 1000])
def test_a_retry_returns_to_a_replica_that_failed_it_only_if_there_is_no_other(length):
    async def story():
        replicas = [Replica(name) for name in "abc"]
        ingress = Ingress(PrefixRouter, replicas)

        async def route(*avoid):
            before = [replica.prompt_tokens for replica in replicas]
            retry = Retry(avoid) if avoid else None
            await ingress.ask(Generation("", (7,) * length, Sampling(1), retry=retry), "key")
            (chosen,) = (r for r, n in zip(replicas, before, strict=True) if r.prompt_tokens > n)
            return chosen.replica_id.unique_id

        first = await route()
        second = await route(first)
        third = await route(first, second)
        assert {first, second, third} == set("abc")
        assert await route(second, third, first) != first
        ingress.router.update_replicas(replicas[:1])
        assert await route("a") == "a"

    run_in_virtual_time(story())


def test_a_key_covers_what_the_engine_reads():
    variants = [
        prompt(10),
        prompt(11),
        prompt(10, logprobs=5),
        prompt(10, cache_salt="team"),
        replace(prompt(10), adapter="lora"),
    ]
    assert len({make_key(model, each) for model in "ab" for each in variants}) == 10
