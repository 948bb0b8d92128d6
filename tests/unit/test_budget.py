import asyncio

from beamsplit.budget import MemoryBudget


def test_a_claim_leaves_as_much_free_as_it_takes():
    budget = MemoryBudget(1000)
    budget.resize(400)
    assert (budget.fits(300), budget.fits(301)) == (True, False)
    assert budget.fits(10**9, held=400)
    budget.release(400)
    assert budget.used == 0


async def test_large_claims_wait_in_order_and_small_ones_overtake_them():
    budget, granted = MemoryBudget(1000), []

    async def claim(size):
        await budget.claim(size)
        granted.append(size)

    await claim(5000)
    gone, *others = (asyncio.create_task(claim(size)) for size in (399, 400, 100, 50))
    await others[-1]
    gone.cancel()
    await asyncio.wait([gone])
    assert granted == [5000, 50]
    budget.release(5000)
    await asyncio.gather(*others)
    assert (granted, budget.used) == ([5000, 50, 400, 100], 550)
