import asyncio

import pytest

from beamsplit.runtime.streams import interleave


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


async def test_every_item_arrives_in_its_own_streams_order():
    items = [item async for item in interleave([stream(1, 2, 3), stream("a", "b")])]
    assert items == [1, "a", 2, "b", 3]


async def test_a_fault_follows_the_items_before_it_and_ends_the_other_streams():
    closed, items = asyncio.Event(), []
    with pytest.raises(KeyError):
        async for item in interleave([stream(1, 2, then=KeyError()), stream(closed=closed)]):
            items.append(item)
    await asyncio.wait_for(closed.wait(), 30)
    assert items == [1, 2]


async def test_closing_it_ends_a_stream_that_is_waiting():
    closed = asyncio.Event()
    items = interleave([stream(1, closed=closed)])
    assert await anext(items) == 1
    await items.aclose()
    assert await asyncio.wait_for(closed.wait(), 30)


async def test_a_stream_that_cancels_itself_neither_hangs_nor_passes_for_finished():
    async with asyncio.timeout(30):
        items = interleave([stream(1, then=asyncio.CancelledError())])
        assert await anext(items) == 1
        with pytest.raises(asyncio.CancelledError):
            await anext(items)
