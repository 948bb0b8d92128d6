"""The router as Serve loads it, in front of simulated replicas, in virtual time."""

import asyncio
import functools
import random

import pytest
from ray.serve.config import RequestRouterConfig

from beamsplit.generation import Generation, Sampling
from benchmarks import routing
from benchmarks.simulator import SLOTS, Ingress, Replica, run_in_virtual_time
from deployments.replica.options import MODEL_ROUTER

ROUTER = RequestRouterConfig(**MODEL_ROUTER).get_request_router_class()


def virtual(test):
    @functools.wraps(test)
    def run(**arguments):
        run_in_virtual_time(test(**arguments))

    return run


def text(seed, tokens):
    return tuple(random.Random(seed).choices(range(50_000), k=tokens))


def prompt(ids, reply_tokens=1):
    return Generation("", ids, Sampling(reply_tokens))


def fleet(count):
    return [Replica(str(number)) for number in range(count)]


def used(replicas):
    return [replica for replica in replicas if replica.prompt_tokens]


@virtual
async def test_a_session_stays_where_it_is_cached_whichever_ingress_it_reaches():
    replicas, ids = fleet(8), text(0, 8000)
    for turn in range(1, 9):
        ingress = Ingress(ROUTER, replicas)
        await asyncio.sleep(1.1)
        await ingress.ask(prompt(ids[: 1000 * turn]), f"a key that changes {turn}")
    assert len(used(replicas)) == 1


@virtual
async def test_before_any_report_the_affinity_key_keeps_two_ingresses_together():
    replicas, ids = fleet(8), text(0, 2000)
    first, second = Ingress(ROUTER, replicas), Ingress(ROUTER, replicas[::-1])
    await first.ask(prompt(ids[:1000]), "key")
    await second.ask(prompt(ids), "key")
    assert len(used(replicas)) == 1


@pytest.mark.parametrize("burst", [1, 10])
@virtual
async def test_requests_with_one_long_system_prompt_spread_out(burst):
    replicas, system = fleet(4), text(0, 20_000)
    ingress, asked = Ingress(ROUTER, replicas), []
    await ingress.ask(prompt(system), "key")
    for number in range(1, 41):
        question = prompt(system + text(number, 50), reply_tokens=5000)
        asked.append(asyncio.create_task(ingress.ask(question, "key")))
        if number % burst == 0:
            await asyncio.sleep(burst / 2)
    assert max(replica.ongoing for replica in replicas) <= 13
    await asyncio.gather(*asked)


@virtual
async def test_a_short_match_is_given_up_for_a_replica_that_is_not_prefilling():
    replicas, shared = fleet(2), text(0, 1000)
    ingress = Ingress(ROUTER, replicas)
    long = asyncio.create_task(ingress.ask(prompt(shared + text(1, 50_000)), "key"))
    await asyncio.sleep(0.5)
    assert await ingress.ask(prompt(shared + text(2, 100)), "key") < 0.2
    await long


@virtual
async def test_more_requests_than_slots_are_all_answered():
    replicas, ids = fleet(2), text(0, 600)
    ingresses = [Ingress(ROUTER, replicas) for _ in range(2)]
    asked = (ingresses[n % 2].ask(prompt(ids, 50), "key") for n in range(6 * SLOTS))
    await asyncio.wait_for(asyncio.gather(*asked), 10)
    assert sum(replica.prompt_tokens for replica in replicas) == 6 * SLOTS * len(ids)


@virtual
async def test_a_replica_that_has_gone_is_forgotten():
    replicas, ids = fleet(3), text(0, 1000)
    ingress = Ingress(ROUTER, replicas)
    await ingress.ask(prompt(ids), "key")
    replicas.remove(*used(replicas))
    await asyncio.sleep(1.1)
    await ingress.ask(prompt(ids), "key")
    assert len(used(replicas)) == 1
    assert ingress.router._states.keys() == {replica.replica_id for replica in replicas}


@virtual
async def test_with_one_replica_nothing_is_hashed():
    (replica,) = replicas = fleet(1)
    await Ingress(ROUTER, replicas).ask(prompt(text(0, 1000)), "key")
    assert replica.recent.get_routing_stats() == {"blocks": []}


def test_agents_wait_under_half_as_long_as_with_serves_router():
    ours, default = (
        routing.simulate(router, routing.Workload(6), ingresses=2, seed=0)["mean first token ms"]
        for router in (ROUTER, routing.ROUTERS["Serve's default"])
    )
    assert ours < default / 2


@pytest.mark.parametrize("tokens", [30, 300, 500])
@virtual
async def test_quick_turns_of_a_short_conversation_keep_to_one_replica(tokens):
    replicas, ids = fleet(2), text(0, 1000)
    ingress = Ingress(ROUTER, replicas)
    for turn in range(6):
        await ingress.ask(prompt(ids[: tokens + 15 * turn]), "key")
    assert len(used(replicas)) == 1


@virtual
async def test_a_busy_short_conversation_spills_over():
    replicas, asked = fleet(2), []
    ingress = Ingress(ROUTER, replicas)
    for _ in range(replicas[0].max_ongoing_requests // 2):
        asked.append(asyncio.create_task(ingress.ask(prompt(text(0, 20), 3000), "key")))
        await asyncio.sleep(0.2)
    assert len(used(replicas)) == 2
    await asyncio.gather(*asked)
