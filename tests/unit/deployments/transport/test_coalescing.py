from beamsplit.generation import Delta
from deployments.transport.coalescing import Coalescer

TOKENS = 100


async def paced(others, stream=True, **budget):
    """The texts that cross the hop when a token comes every 10 ms, by a pretend clock."""
    now = 0.0
    coalescer = Coalescer(lambda: now, **budget)
    coalescer.active = others

    async def deltas():
        nonlocal now
        for count in range(1, TOKENS + 1):
            now += 0.01
            yield Delta("x", (7,), finish_reason="length" if count == TOKENS else None)

    texts = [delta.text async for delta in coalescer.pace(deltas(), stream=stream)]
    assert (coalescer.active, "".join(texts)) == (others, "x" * TOKENS)
    return texts


async def test_an_idle_replica_sends_every_token_alone():
    assert await paced(others=0) == ["x"] * TOKENS


async def test_a_busy_replica_merges_all_but_the_first_token():
    busy, swamped = await paced(others=63), await paced(others=5000)
    assert busy[0] == swamped[0] == "x"
    assert len(swamped) < len(busy) < TOKENS / 3
    assert max(map(len, swamped)) <= 25


async def test_dearer_messages_are_fewer_but_an_idle_replica_still_merges_none():
    assert len(await paced(others=31, per_s=300)) < len(await paced(others=31)) / 2
    assert await paced(others=0, per_s=300) == ["x"] * TOKENS


async def test_a_whole_reply_crosses_once():
    assert await paced(others=0, stream=False) == ["x" * TOKENS]
