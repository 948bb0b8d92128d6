"""The working set's gain over many seeds, on a model of vLLM in virtual time."""

import pytest

from tests.support.fleets import Fleet, run_for, slow_tool_s
from tests.support.paged_engine import RoutedIngress, ScheduledReplica, virtual

SECONDS = 120
# Each has its fleet, its replicas and the least gain.
VARIANTS = {
    "quick tools": ({}, 1, 3),
    "tools of 0.1 to 10 s": ({"tool_s": slow_tool_s}, 1, 2),
    "sessions that end without notice": ({"leaving": 0.1}, 1, 2.5),
    "two replicas behind two ingresses": ({"agents": 80}, 2, 3),
    "tools that outlast the cache": ({"tool_s": lambda chance: chance.uniform(5, 10)}, 1, 0.95),
    "far too many agents": ({"agents": 200}, 1, 1.4),
    "agents that fit": ({"agents": 10}, 1, 0.99),
}


@virtual
async def run_fleet(fields, count, seed, max_hold_s):
    replicas = [ScheduledReplica(str(name), max_hold_s=max_hold_s) for name in range(count)]
    servers = replicas if count == 1 else [RoutedIngress(replicas) for _ in range(2)]
    await run_for(SECONDS, (fleet := Fleet(**fields)).work(servers, seed))
    return fleet


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_gain_holds(variant, seed):
    fields, replicas, gain = VARIANTS[variant]
    plain, scheduled = (run_fleet(fields, replicas, seed, hold_s) for hold_s in (0, 60))
    assert scheduled.done >= gain * plain.done
    held = [each.notices[-1][0] - each.asked for each in scheduled.outcomes if each.notices]
    assert max(held, default=0) <= 60
