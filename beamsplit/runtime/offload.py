"""Keeps work that grows with a request off the event loop, and long work apart from short."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

# Below this, the trip to a thread and back delays a request more than its work delays others.
INLINE_S = 0.005
LONG_S = 0.5
# Long work takes memory and competes for the GIL, so little of it runs at once.
LONG_WORK = ThreadPoolExecutor(2, "long-work")


async def offload(expected_s: float, work: Callable[[*Args], T], *args: *Args) -> T:
    """Runs `work`, which should take about `expected_s`, where it holds up the fewest others."""
    if expected_s < INLINE_S:
        return work(*args)
    pool = LONG_WORK if expected_s > LONG_S else None
    return await asyncio.get_running_loop().run_in_executor(pool, work, *args)
