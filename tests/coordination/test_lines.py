"""Every coordinator gives out a pool's slots in the order of its line."""

import asyncio
import random

import pytest

from delphi_agent.coordination.base import Lease
from tests.support.coordination import drafts, leased

NO_LIMIT = 1 << 40


def take(node, name, slots, pool="acme"):
    return node.acquire(Lease(name, name, 30_000, pool), 0, slots)


async def test_a_line_is_ordered_by_time_then_name(node):
    now = 1_800_000_000_000
    await node.join_line("acme", {"é": now, "b": now, "Z": now, "late": now + 1, "early": now - 1})
    await node.join_line("other", {"elsewhere": 0})
    assert await node.front_of_line("acme", NO_LIMIT) == ["early", "Z", "b", "é", "late"]
    await node.join_line("acme", {"early": now + 2, "late": 0})
    await node.join_line("acme", {})
    for name in "b", "b", "stranger":
        await node.leave_line("acme", name)
    await node.leave_line("unknown", "Z")
    assert await node.front_of_line("acme", NO_LIMIT) == ["late", "Z", "é", "early"]
    assert await node.front_of_line("unknown", NO_LIMIT) == []


async def test_the_front_has_one_name_for_each_free_slot(node):
    for name in "xy":
        await leased(node, name, name, pool="acme")
    await leased(node, "ends", "ends", ttl_ms=1, pool="acme")
    await node.join_line("acme", {"a": 1, "b": 2, "c": 3})
    await asyncio.sleep(0.01)
    fronts = [await node.front_of_line("acme", slots) for slots in range(5)]
    assert fronts == [[], [], [], ["a"], ["a", "b"]]


async def test_a_newcomer_gets_only_a_slot_that_the_line_does_not_need(node):
    await node.join_line("acme", {"a": 1, "b": 2, "c": 3})
    assert [await take(node, name, 2) for name in ("new", "c", "b", "c")] == ["full", "full", "taken", "full"]
    assert await node.front_of_line("acme", NO_LIMIT) == ["a", "c"]
    assert [await take(node, "new", slots) for slots in (3, 4)] == ["full", "taken"]
    assert await take(node, "unlimited", NO_LIMIT) == await take(node, "d", 1, "other") == "taken"


async def test_a_name_whose_lease_is_busy_keeps_its_place(node):
    await node.join_line("acme", {"a": 1})
    assert await take(node, "a", 0, pool=None) == "taken"
    assert await take(node, "a", 1) == "busy"
    assert await node.front_of_line("acme", 1) == ["a"]


async def test_a_holder_skips_the_line_only_while_it_has_its_lease(node):
    lease = await leased(node, pool="acme")
    await node.join_line("acme", {"waits": 1})
    assert await node.acquire(lease, 0, 1) == "taken"
    assert await node.acquire(lease, 0, 0) == "full"
    assert await node.renew([lease]) == [True]
    await node.release(lease)
    assert await node.acquire(lease, 0, 1) == "full"


@pytest.mark.parametrize("how", ["release", "finish"])
async def test_freeing_a_slot_is_told_if_somebody_waits_for_it(node, how):
    def free(lease):
        if how == "release":
            return node.release(lease)
        return node.finish(lease.name, lease.log, lease.holder, drafts("end"))

    pools = {"awaited": "a:ü", "unwanted": "other", "no slot": None}
    leases = {name: await leased(node, name, name, pool=pool) for name, pool in pools.items()}
    await node.join_line("a:ü", {"waits": 1})
    await free(leases["unwanted"])
    await free(leases["no slot"])
    await free(Lease("acme:awaited", "another run", 30_000, "a:ü", "awaited"))
    assert node.heard.signals == []
    for _ in range(2):  # the repeat frees nothing
        await free(leases["awaited"])
        assert node.heard.signals == [("line", "a:ü")]


async def test_thousands_can_join_in_one_call(node):
    names = {f"acme:{n}": n for n in range(9001)}
    await node.join_line("acme", names)
    assert await node.front_of_line("acme", NO_LIMIT) == list(names)


async def test_random_calls_match_a_sorted_list(node):
    chance, slots = random.Random(3), 3
    line, held = {}, {}
    for _ in range(1000):
        name, action = chance.choice("abcdefgh"), chance.choice(["join", "leave", "take", "take", "release"])
        order = sorted(line, key=lambda name: (line[name], name))
        assert await node.front_of_line("acme", slots) == order[: slots - len(held)]
        if action == "join":
            line[name] = chance.randrange(4)
            await node.join_line("acme", {name: line[name]})
        elif action == "leave":
            line.pop(name, None)
            await node.leave_line("acme", name)
        elif action == "release" and name in held:
            await node.release(held.pop(name))
        elif action == "take" and name not in held:
            lease = Lease(name, name, 30_000, "acme")
            fits = len(held) + [*order, name].index(name) < slots
            assert await node.acquire(lease, 0, slots) == ("taken" if fits else "full")
            if fits:
                held[name] = lease
                line.pop(name, None)
