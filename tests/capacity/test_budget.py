"""The rule that shares a resource, and the line of those who wait for it."""

import asyncio
import random

import pytest

from delphi_agent.capacity.budget import Budget, current_tenant
from delphi_agent.errors import RateLimited, Unavailable


async def take(budget, tenant, amount=1, timeout=None):
    current_tenant.set(tenant)
    return await budget.take(amount, timeout)


async def waiting(budget, tenant, amount=1):
    task = asyncio.create_task(take(budget, tenant, amount))
    await asyncio.sleep(0)
    return task


async def take_all(budget, tenant):
    return [await take(budget, tenant) for _ in iter(lambda: budget.room(tenant) > 0, False)]


async def test_each_greedy_tenant_leaves_room_for_the_next():
    budget = Budget("test", 1000, "things")
    assert [len(await take_all(budget, tenant)) for tenant in "abcd"] == [750, 187, 47, 12]
    assert (await take(budget, "quiet", 4, timeout=0)).amount == 4


async def test_a_tenant_at_its_share_gets_429_and_one_that_others_crowd_out_503():
    budget = Budget("test", 100, "things")
    await take_all(budget, "greedy")
    with pytest.raises(RateLimited, match="full share of the server's things") as own:
        await take(budget, "greedy", timeout=0)
    with pytest.raises(Unavailable, match="short of things") as others:
        await take(budget, "quiet", 30, timeout=0)
    assert own.value.retry_after == others.value.retry_after == 2
    assert (budget.refusals, budget.waiting, budget.used) == (2, 0, 75)


async def test_tenants_are_served_by_turns_and_each_in_its_own_order():
    budget, served = Budget("test", 1, "things"), []

    async def use(tenant, number):
        with await take(budget, tenant):
            served.append(f"{tenant}{number}")
            await asyncio.sleep(0)

    with await take(budget, "a"):
        tasks = [asyncio.create_task(use(t, n)) for t, count in (("a", 4), ("b", 2)) for n in range(count)]
        await asyncio.sleep(0)
        assert budget.waiting == 6
    await asyncio.gather(*tasks)
    assert served == ["a0", "b0", "a1", "b1", "a2", "a3"]


async def test_a_wish_larger_than_the_budget_is_served_when_it_is_alone():
    assert (await take(Budget("test", 100, "things"), "a", 10**9, timeout=0)).amount == 75


async def test_one_who_leaves_the_line_makes_way_for_the_next():
    budget = Budget("test", 100, "things")
    await take(budget, "a", 50)
    large, small = await waiting(budget, "a", 40), await waiting(budget, "a", 10)
    assert not small.done()
    large.cancel()
    assert (await small).amount == 10


@pytest.mark.parametrize("seed", range(20))
async def test_nothing_is_lost_or_overdrawn_whoever_comes_and_goes(seed):
    rng, budget = random.Random(seed), Budget("test", 50, "things", most_each=30)

    async def use(tenant, amount):
        with await take(budget, tenant, amount):
            assert budget.used == sum(budget.held.values()) <= 50
            assert budget.held[tenant] <= 30
            for _ in range(rng.randrange(4)):
                await asyncio.sleep(0)

    tasks = []
    for _ in range(200):
        tasks.append(asyncio.create_task(use(rng.choice("abc"), rng.randint(1, 25))))
        if rng.random() < 0.3:
            rng.choice(tasks[-8:]).cancel()
        if rng.random() < 0.5:
            await asyncio.sleep(0)
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert [each for each in outcomes if isinstance(each, Exception)] == []
    assert (budget.used, budget.held, budget.waiting) == (0, {}, 0)
