import asyncio

from beamsplit.runtime.memory import MemoryPool


def test_a_claim_leaves_as_much_free_as_it_takes():
    memory = MemoryPool(1000)
    memory.resize(400)
    assert (memory.fits(300), memory.fits(301)) == (True, False)
    assert memory.fits(10**9, held=400)
    memory.release(400)
    assert memory.used == 0


async def test_large_claims_wait_in_order_and_small_ones_overtake_them():
    memory, granted = MemoryPool(1000), []

    async def claim(size):
        await memory.claim(size)
        granted.append(size)

    await claim(5000)
    gone, *others = (asyncio.create_task(claim(size)) for size in (399, 400, 100, 50))
    await others[-1]
    gone.cancel()
    await asyncio.wait([gone])
    assert granted == [5000, 50]
    memory.release(5000)
    await asyncio.gather(*others)
    assert (granted, memory.used) == ([5000, 50, 400, 100], 550)
