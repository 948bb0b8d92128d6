"""The one rule for how long a request waits for a model, in any queue.

It waits `ingress.replica_wait_s`. The clock stops while a replica is on its way, for up to
`longest_stream_s`. The wait ends at once if no replica will ever come.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from beamsplit.admission.states import ModelState
from beamsplit.runtime.loops import Loop
from beamsplit.settings import Settings

REVIEW_S = 1.0


@asynccontextmanager
async def wait_for_model(
    settings: Settings,
    read_state: Callable[[], Awaitable[ModelState]],
    has_replica: Callable[[], bool] = lambda: False,
) -> AsyncIterator[asyncio.Timeout]:
    """Raises TimeoutError when the wait is over. `has_replica` says whether one has been chosen."""
    loop, wait_s = asyncio.get_running_loop(), settings.ingress.replica_wait_s
    began, pause_s = loop.time(), min(REVIEW_S, wait_s / 2)

    async def review() -> None:
        ends = began + wait_s
        while True:
            state, now = await read_state(), loop.time()
            if state.is_on_its_way:
                ends = min(now, began + settings.longest_stream_s) + wait_s
            is_hopeless = state.state == "failed" or (state.is_unservable and not has_replica())
            if is_hopeless or now >= ends:
                break
            await asyncio.sleep(min(pause_s, ends - now))
        if not deadline.expired():
            deadline.reschedule(0)

    async with asyncio.timeout(None) as deadline:
        # Most waits are short, and so never start the task.
        timer = loop.call_later(pause_s, (reviews := Loop(review)).start)
        try:
            yield deadline
        finally:
            timer.cancel()
            reviews.stop()
