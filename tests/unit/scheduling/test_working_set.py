"""The working set in front of a model of vLLM, in virtual time. `tests/slow` has more seeds."""

import asyncio
import gc
import statistics

import pytest

from beamsplit.errors import Overloaded
from beamsplit.generation import Delta, Generation, Progress, Sampling
from beamsplit.scheduling import estimates, working_set
from beamsplit.scheduling.turns import ScheduledTurn
from tests.support.fleets import Fleet, ask, count_done, keep_asking, run_for, text
from tests.support.paged_engine import RoutedIngress, ScheduledReplica, now, virtual

# The benchmarks' agents and their cache, scaled down.
SMALL = {"cache_tokens": 48_000}
AGENTS = 12


async def fill(replica, **fields):
    """Keeps the cache full with four conversations that never end. Returns the task."""

    async def converse():
        ids = text(11_000)
        while True:
            await ask(replica, ids, 20, **fields)
            await asyncio.sleep(0.1)

    task = asyncio.gather(*(converse() for _ in range(4)), return_exceptions=True)
    await asyncio.sleep(8)
    return task


@virtual
async def test_agents_that_outgrow_the_cache_take_far_more_turns():
    fleets = {hold_s: Fleet(AGENTS) for hold_s in (0, 60)}
    for hold_s, fleet in fleets.items():
        await run_for(40, fleet.work([ScheduledReplica(max_hold_s=hold_s, **SMALL)]))
    assert fleets[60].done > 1.5 * fleets[0].done
    assert not any(outcome.notices for outcome in fleets[0].outcomes)


@virtual
async def test_with_no_pressure_nothing_waits():
    fleet = Fleet(3, turns=(3, 5))
    await run_for(20, fleet.work([ScheduledReplica(cache_tokens=64_000)]))
    # Far more than the cache's worth of conversations has come and gone.
    assert sum(outcome.cached < 4000 for outcome in fleet.outcomes) > 10
    assert not any(outcome.notices for outcome in fleet.outcomes)


@pytest.mark.parametrize("agents", [0, 1])
@virtual
async def test_long_prompts_that_never_return_lose_nothing(agents):
    done = {}
    for hold_s in (0, 60):
        replica, outcomes = ScheduledReplica(max_hold_s=hold_s, **SMALL), []
        fleet = Fleet(agents, tool_s=lambda _: 1.2, outcomes=outcomes)
        await run_for(30, keep_asking(replica, 16, 5000, 20, outcomes), fleet.work([replica]))
        done[hold_s] = count_done(outcomes)
    assert done[60] >= 0.95 * done[0]


@virtual
async def test_a_turn_waits_no_longer_than_max_hold_s_and_says_that_it_waits():
    await fill(replica := ScheduledReplica(max_hold_s=9, **SMALL))
    outcome = await ask(replica, text(8000))
    times, states = zip(*outcome.notices, strict=True)
    assert states == (*[True] * (len(states) - 1), False)
    assert times[0] == outcome.asked
    assert 7 < times[-1] - outcome.asked <= 9
    assert len(times) >= 5


@virtual
async def test_time_on_hold_elsewhere_counts():
    await fill(replica := ScheduledReplica(**SMALL))
    assert (await ask(replica, text(8000), held_s=58)).first_token_s < 3


@virtual
async def test_short_requests_and_resumed_replies_are_not_held_behind_agents():
    await fill(replica := ScheduledReplica(**SMALL))
    held = asyncio.create_task(ask(replica, text(8000)))
    short = await ask(replica, text(300))
    resumed = await ask(replica, text(8000), progress=Progress((1, 2), 2))
    assert (short.notices, resumed.notices, held.done()) == ([], [], False)
    assert short.first_token_s < 0.1


@virtual
async def test_a_prefix_that_others_keep_cached_does_not_make_a_request_long():
    replica, system = ScheduledReplica(**SMALL), text(12_000)
    busy = asyncio.gather(*(ask(replica, system + text(10_000), 2000) for _ in range(4)))
    await asyncio.sleep(3)
    assert replica.scheduler.held == 1
    assert not (await ask(replica, system + text(100))).notices
    busy.cancel()


@virtual
async def test_a_conversation_is_known_though_its_template_rewrites_the_last_tokens():
    replica, history = ScheduledReplica(**SMALL), text(10_230)
    await ask(replica, history + text(20))
    busy = asyncio.gather(*(ask(replica, text(11_000), 2000) for _ in range(3)))
    await asyncio.sleep(0.1)
    held = asyncio.create_task(ask(replica, text(20_000)))
    await asyncio.sleep(0.1)
    again = await ask(replica, history + text(300))
    assert (again.notices, held.done()) == ([], False)
    assert again.cached > 10_000
    busy.cancel()


@virtual
async def test_a_conversation_that_ends_without_notice_soon_gives_up_its_place():
    conversations = await fill(replica := ScheduledReplica(**SMALL))
    held = asyncio.create_task(ask(replica, text(30_000), 1))
    await asyncio.sleep(1)
    conversations.cancel()
    ended = now()
    assert (await held).notices[-1][0] - ended < 0.5


@pytest.mark.parametrize(("priority", "share"), [(1, 1 / 2), (3, 3 / 4)])
@virtual
async def test_a_team_that_comes_late_gets_its_share_of_the_cache(priority, share):
    replica, endless = ScheduledReplica(), (999, 999)
    early = Fleet(30, turns=endless, fields={"team": "early"})
    late = Fleet(14, turns=endless, fields={"team": "late", "priority": priority})
    flood = asyncio.create_task(early.work([replica]))
    await asyncio.sleep(12)
    await run_for(28, late.work([replica], seed=1))
    flood.cancel()
    turns = [count_done([o for o in fleet.outcomes if o.asked > 22]) for fleet in (late, early)]
    assert turns[0] / sum(turns) == pytest.approx(share, abs=0.13)


@virtual
async def test_a_small_team_is_not_held_behind_another_teams_overload():
    replica, flood = ScheduledReplica(max_hold_s=5), Fleet(60, fields={"team": "flood"})
    task = asyncio.create_task(flood.work([replica]))
    await asyncio.sleep(10)
    outcome = await ask(replica, text(8000), team="small")
    task.cancel()
    assert outcome.notices == []
    assert sum(bool(each.notices) for each in flood.outcomes) > 40


@virtual
async def test_a_team_with_one_conversation_is_not_evicted_for_a_smaller_one():
    replica = ScheduledReplica(**SMALL)
    busy = asyncio.gather(*(ask(replica, text(22_000), 2000, team=team) for team in "ab"))
    small = asyncio.create_task(ask(replica, text(4000), team="c"))
    await asyncio.sleep(4)
    assert replica.scheduler.held == 1
    busy.cancel(), small.cancel()


@virtual
async def test_held_turns_are_bounded_take_no_slots_and_leave_when_they_hang_up():
    await fill(replica := ScheduledReplica(most_held=3, **SMALL))
    held = [asyncio.create_task(ask(replica, text(8000))) for _ in range(3)]
    await asyncio.sleep(0.5)
    assert replica.scheduler.count_slotless() == 3
    assert replica.scheduler.cache_demand > 1.3
    with pytest.raises(Overloaded, match="queue of 3 is full"):
        await ask(replica, text(8000))
    for task in held:
        task.cancel()
    await asyncio.sleep(0.01)
    assert replica.scheduler.count_slotless() == 0
    assert 0.8 < replica.scheduler.cache_demand < 1.1


@pytest.mark.parametrize("kept_tokens", [0, 400_000])
@virtual
async def test_nothing_is_held_without_a_prefix_cache_or_with_space_in_ram(kept_tokens):
    replica = ScheduledReplica(**SMALL)
    replica.cache.kept_tokens = kept_tokens
    await fill(replica)
    assert not (await ask(replica, text(8000))).notices


@virtual
async def test_a_new_conversation_goes_to_the_replica_with_room():
    full, free = replicas = [ScheduledReplica(name, **SMALL) for name in "ab"]
    await fill(full)
    ingress = RoutedIngress(replicas)
    await asyncio.sleep(1.1)
    for name in "abcd":
        assert not (await ask(ingress, text(8000), name=name)).notices
    assert free.scheduler.take_counts()[1]["miss"] == 4 * 8000


@virtual
async def test_held_turns_move_to_a_new_replica():
    await fill((replicas := [ScheduledReplica("a", **SMALL)])[0])
    ingress = RoutedIngress(replicas)
    held = asyncio.gather(*(ask(ingress, text(8000)) for _ in range(3)))
    await asyncio.sleep(5.2)
    assert ingress.held == 3
    replicas.append(ScheduledReplica("b", **SMALL))
    assert statistics.mean(outcome.first_token_s for outcome in await held) < 10
    assert ingress.held == replicas[0].scheduler.held == 0


@virtual
async def test_what_is_remembered_of_ended_turns_is_bounded(monkeypatch):
    monkeypatch.setattr(working_set, "REMEMBERED_CONVERSATIONS", 50)
    monkeypatch.setattr(estimates, "REMEMBERED_TURNS", 50)
    scheduler = ScheduledReplica(**SMALL).scheduler

    async def answer(generation, sink):
        sink(Delta(".", (1,), (), "length"))

    def count_turns():
        gc.collect()
        return sum(type(each) is ScheduledTurn for each in gc.get_objects())

    before = count_turns()
    for _ in range(500):
        ids = text(1000)
        for turn, tier in ((ids, "default"), (ids + ids, "default"), (text(600), "flex")):
            await scheduler.write_reply(answer, Generation("", turn, Sampling(1), tier=tier), id)
    assert count_turns() - before < 150
