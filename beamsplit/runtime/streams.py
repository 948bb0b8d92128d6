"""Runs calls side by side, and converts between streams that are pushed and those that are read."""

import asyncio
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

T = TypeVar("T")


async def run_together(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the calls at once and returns their results. The first to fail cancels the others."""
    if len(calls := list(calls)) == 1:
        return [await calls[0]]
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def pour(items: AsyncGenerator[T], sink: Callable[[T], object]) -> None:
    """Gives each of a generator's items to the sink."""
    async with aclosing(items):
        async for item in items:
            sink(item)


async def iterate(push: Callable[[Callable[[T], None]], Awaitable[object]]) -> AsyncGenerator[T]:
    """Yields what `push` gives to its sink, and then raises what it raises.

    Closing this cancels it. Nothing slows it down, so unread items pile up."""
    arrivals: asyncio.Queue[T | None] = asyncio.Queue()
    pushing = asyncio.ensure_future(push(arrivals.put_nowait))
    pushing.add_done_callback(lambda _: arrivals.put_nowait(None))
    try:
        while (item := await arrivals.get()) is not None:
            yield item
        await pushing
    finally:
        pushing.cancel()
        await asyncio.gather(pushing, return_exceptions=True)


def start_now(call: Coroutine[Any, Any, None]) -> asyncio.Task[None] | None:
    """Runs a call at once. Only if it has to wait does it become a task, which is returned.

    Python 3.12's eager tasks do this too, but 3.11 has none."""
    for awaited in (steps := call.__await__()):
        return asyncio.create_task(_finish(awaited, steps))
    return None


async def _finish(awaited: object, steps: Generator[Any, None, None]) -> None:
    @types.coroutine
    def go_on() -> Generator[Any, None, None]:
        # If what it waits for fails, the call raises that itself when it goes on.
        with suppress(Exception):
            yield awaited
        yield from steps

    await go_on()
