"""Runs calls and streams side by side, each in a task of its own."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Iterable, Sequence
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


async def interleave(streams: Sequence[AsyncGenerator[T]]) -> AsyncGenerator[T]:
    """Yields every stream's items as they come. The first fault, or closing this, ends them all."""
    arrivals: asyncio.Queue[T | BaseException | None] = asyncio.Queue()

    async def pump(stream: AsyncGenerator[T]) -> None:
        try:
            async for item in stream:
                arrivals.put_nowait(item)
            arrivals.put_nowait(None)
        except (Exception, asyncio.CancelledError) as error:
            arrivals.put_nowait(error)

    pumps = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in pumps:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, BaseException):
                    raise arrival
                yield arrival
    finally:
        for task in pumps:
            task.cancel()
