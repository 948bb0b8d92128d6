"""Wraps each call to a model, to record which replica worked on it, and from when to when."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from beamsplit.admission.usage import Stay, UsageRecord
from beamsplit.generation import Delta, Generation, Sink

T = TypeVar("T")


async def time_reply(
    write: Callable[..., Awaitable[None]], usage: UsageRecord, generation: Generation, sink: Sink
) -> None:
    """`write` is an `Ask` that also takes `on_taken`. Time on hold is left out."""
    taker = ""
    stay: Stay | None = None

    def set_running(is_running: bool) -> None:
        nonlocal stay
        if stay and not is_running:
            stay.stop, stay = time.monotonic(), None
        elif is_running and not stay:
            usage.stays.append(stay := Stay(taker, usage.model, time.monotonic()))

    def on_taken(replica: str, queue_s: float | None) -> None:
        nonlocal taker
        usage.record_replica(taker := replica, queue_s)
        set_running(True)

    def take(delta: Delta) -> None:
        if delta.is_held or not stay:
            set_running(not delta.is_held)
        sink(delta)

    try:
        await write(generation, take, on_taken=on_taken)
    finally:
        set_running(False)


async def time_pooling(pool: Callable[..., Awaitable[T]], usage: UsageRecord) -> T:
    """`pool` takes `on_taken`. Its replica is known only with the result, so a wait counts too."""
    start, taker = time.monotonic(), ""

    def on_taken(replica: str, queue_s: float | None) -> None:
        nonlocal taker
        usage.record_replica(taker := replica, queue_s)

    result = await pool(on_taken)
    usage.stays.append(Stay(taker, usage.model, start, time.monotonic()))
    return result
