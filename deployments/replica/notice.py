"""Tells a replica that is stopping when its time is nearly up."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from beamsplit.runtime.loops import start_loop
from deployments.internals.replicas import call_when_told_to_stop, read_node_deadline

POLL_S = 1
# A replica needs this long to end its requests and to shut its engine down.
CLOSING_S = 5


def call_at_last_moment(close: Callable[[], None]) -> None:
    """Calls `close` shortly before this replica is killed, if it is still draining by then."""
    loop = asyncio.get_running_loop()

    async def wait_and_close(drain_s: float) -> None:
        await wait_for_last_moment(drain_s)
        close()

    # Serve may run its own code in another thread.
    call_when_told_to_stop(
        lambda drain_s: loop.call_soon_threadsafe(start_loop, wait_and_close, drain_s)
    )


async def wait_for_last_moment(drain_s: float) -> None:
    """Waits out most of `drain_s`, or of the node's notice if that is shorter.

    Serve gives a replica its whole drain time even on a node that will be gone in seconds."""
    ends, node_ends = time.time() + drain_s - min(CLOSING_S, drain_s / 2), math.inf
    while True:
        # A head node that does not answer must not hold the replica up.
        with suppress(Exception):
            node_ends = await asyncio.wait_for(asyncio.to_thread(read_node_deadline), POLL_S)
        if (left_s := min(ends, node_ends - CLOSING_S) - time.time()) <= 0:
            return
        await asyncio.sleep(min(left_s, POLL_S))
