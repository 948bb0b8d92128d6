"""The flex tier in front of a model of vLLM, in virtual time."""

import asyncio
import random
import statistics

import pytest

from beamsplit.scheduling import flex
from tests.support.fleets import Fleet, ask, count_done, keep_asking, run_for, text
from tests.support.paged_engine import RoutedIngress, ScheduledReplica, virtual

FLEX = {"tier": "flex"}
# Each fills the model in another way: the prompt's tokens, and the reply's.
BULK = {"slots": (100, 400), "cache": (1500, 600), "prefill": (9000, 8)}


def make_replica(**settings):
    return ScheduledReplica(**{"slots": 32, "cache_tokens": 40_000} | settings)


async def probe(server, count=12):
    chance, waits = random.Random(0), []
    for _ in range(count):
        await asyncio.sleep(chance.uniform(0.1, 0.7))
        waits.append((await ask(server, text(40), 4)).first_token_s)
    return waits


@pytest.mark.parametrize("shape", BULK)
@virtual
async def test_a_live_first_token_is_prompt_beside_flex_that_fills_the_model(shape):
    replica, bulk = make_replica(), []
    idle_s = statistics.median(await probe(replica))
    task = asyncio.create_task(keep_asking(replica, 40, *BULK[shape], bulk, **FLEX))
    await asyncio.sleep(5)
    assert replica.scheduler.paused
    assert max(await probe(replica)) < 2 * idle_s + 0.1
    assert count_done(bulk)
    task.cancel()


@pytest.mark.parametrize("shape", BULK)
@virtual
async def test_the_first_live_request_after_a_quiet_time_waits_only_for_steps_under_way(shape):
    replica = make_replica()
    task = asyncio.create_task(keep_asking(replica, 40, *BULK[shape], [], **FLEX))
    await asyncio.sleep(4)
    first, *later = await probe(replica, 4)
    assert first < 0.9
    assert max(later) < 0.12
    task.cancel()


@pytest.mark.parametrize("shape", BULK)
@virtual
async def test_flex_alone_is_as_fast_as_the_engine(shape):
    tokens = []
    for server in (make_replica().engine, make_replica()):
        await run_for(12, keep_asking(server, 40, *BULK[shape], outcomes := [], **FLEX))
        tokens.append(sum(len(outcome.token_ids) for outcome in outcomes))
    assert tokens[1] >= 0.97 * tokens[0]


@pytest.mark.parametrize("seed", range(4))
@virtual
async def test_replies_that_are_paused_at_seeded_moments_equal_their_twins(seed):
    chance, replica = random.Random(seed), make_replica(slots=3, cache_tokens=12_000)
    prompts = [text(chance.choice([30, 900, 5000])) for _ in range(6)]
    twins = [await ask(make_replica().engine, ids, 80) for ids in prompts]

    async def disturb():
        while True:
            await asyncio.sleep(chance.uniform(0, 0.4))
            live = (ask(replica, text(chance.choice([20, 3000])), 3) for _ in range(3))
            await asyncio.gather(*live)

    task = asyncio.create_task(disturb())
    paused = await asyncio.gather(*(ask(replica, ids, 80, **FLEX) for ids in prompts))
    task.cancel()
    assert [each.token_ids for each in paused] == [each.token_ids for each in twins]
    assert replica.scheduler.take_counts()[0] >= 6


@virtual
async def test_a_prompt_that_is_read_in_pieces_reports_no_false_cache_hit():
    await ask(replica := make_replica(), text(10), 1)
    first = await ask(replica, ids := text(6000), 1, **FLEX)
    again = await ask(replica, ids, 1, **FLEX)
    assert (first.cached, again.cached) == (0, 5888)


@pytest.mark.parametrize("prompt", [40, 9000])
@virtual
async def test_flex_finishes_under_load_that_never_leaves_a_slot_free(prompt):
    replica, live = make_replica(slots=4), []
    task = asyncio.create_task(keep_asking(replica, 6, 40, 60, live))
    await asyncio.sleep(1)
    outcome = await asyncio.wait_for(ask(replica, text(prompt), 800, **FLEX), 45)
    task.cancel()
    assert len(outcome.token_ids) == 800
    assert outcome.first_token_s > flex.STARVED_S


@virtual
async def test_flex_does_not_evict_the_conversations_of_other_work():
    fleets = []
    for clients in (0, 8):
        replica, bulk = make_replica(cache_tokens=64_000), []
        fleets.append(fleet := Fleet(3, tool_s=lambda chance: chance.uniform(0.5, 1.5)))
        work = keep_asking(replica, clients, 9000, 8, bulk, **FLEX)
        await run_for(20, fleet.work([replica]), work)
    alone, beside = (sum(each.cached < 4000 for each in fleet.outcomes) for fleet in fleets)
    assert beside <= alone + 2
    assert not any(outcome.notices for outcome in fleet.outcomes)
    assert count_done(bulk) > 5


@virtual
async def test_an_engine_that_cannot_resume_is_never_paused():
    replica = make_replica(slots=1, engine="tgi")
    bulk = asyncio.create_task(ask(replica, text(10), 100, **FLEX))
    await asyncio.sleep(0.1)
    await ask(replica, text(10), 1)
    assert len((await bulk).token_ids) == 100
    assert replica.scheduler.take_counts()[0] == 0


@virtual
async def test_flex_that_hangs_up_leaves_nothing_behind():
    replica = make_replica(slots=2)
    for seconds in (0.01, 0.07, 0.3, 1):
        bulk = (ask(replica, text(4000), 500, **FLEX) for _ in range(4))
        await run_for(seconds, *bulk, ask(replica, text(10), 500))
        await asyncio.sleep(0.5)
        assert replica.scheduler.measure_vacancy().flex_slots == 2
        assert not (replica.scheduler.count_slotless() or replica.engine.running)


@pytest.mark.parametrize("shared", [0, 2000])
@virtual
async def test_flex_spreads_over_the_replicas(shared):
    replicas, system = [make_replica(name=name) for name in "ab"], text(shared)
    ingress = RoutedIngress(replicas)
    bulk = asyncio.gather(*(ask(ingress, system + text(50), 999, **FLEX) for _ in range(70)))
    await asyncio.sleep(5)
    assert [len(replica.engine.running) for replica in replicas] == [32, 32]
    bulk.cancel()


@virtual
async def test_a_few_flex_prompts_with_one_prefix_keep_to_one_replica():
    replicas, documents = [make_replica(name=name) for name in "ab"], [text(3000) for _ in "abcd"]
    ingress = RoutedIngress(replicas)
    for document in documents:
        await ask(ingress, document + text(20), 1, **FLEX)
        later = await asyncio.gather(*(ask(ingress, document + text(20), **FLEX) for _ in range(5)))
        assert all(outcome.cached > 2500 for outcome in later)
