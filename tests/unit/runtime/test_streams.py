import asyncio
from functools import partial

import pytest

from beamsplit.runtime.streams import iterate, pour, start_now


async def stream(*items, then=None, closed=None):
    try:
        for item in items:
            yield item
            await asyncio.sleep(0)
        if then:
            raise then
        if closed:
            await asyncio.Event().wait()
    finally:
        if closed:
            closed.set()


@pytest.mark.parametrize("fault", [KeyError, asyncio.CancelledError])
async def test_a_fault_follows_the_items_before_it(fault):
    items = []
    with pytest.raises(fault):
        async for item in iterate(partial(pour, stream(1, 2, then=fault()))):
            items.append(item)
    assert items == [1, 2]


async def test_closing_it_ends_a_stream_that_is_waiting():
    closed = asyncio.Event()
    items = iterate(partial(pour, stream(1, closed=closed)))
    assert await anext(items) == 1
    await items.aclose()
    assert closed.is_set()


async def test_a_sink_that_raises_closes_the_generator():
    closed = asyncio.Event()
    with pytest.raises(KeyError):
        await pour(stream(1, closed=closed), {}.pop)
    assert closed.is_set()


async def test_a_call_becomes_a_task_only_if_it_waits():
    steps = []

    async def call(awaited):
        steps.append("began")
        try:
            steps.append(await awaited)
        except KeyError:
            steps.append("caught")

    ready, late, failing = (asyncio.Future() for _ in range(3))
    ready.set_result("ready")
    assert start_now(call(ready)) is None
    tasks = [start_now(call(late)), start_now(call(failing))]
    assert steps == ["began", "ready", "began", "began"]
    await asyncio.sleep(0)
    late.set_result("late")
    failing.set_exception(KeyError())
    await asyncio.gather(*tasks)
    assert steps[4:] == ["late", "caught"]
