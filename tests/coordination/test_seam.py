"""What every coordinator promises."""

import asyncio
import random
import time
from dataclasses import replace

from delphi_agent.coordination.base import SEQ_BITS, Lease
from delphi_agent.coordination.limits import LOG_BYTES, PAGE_BYTES
from tests.support.coordination import ENVELOPE, drafts, leased, until, values


async def whole_log(node, log):
    events = []
    while more := await node.read(log, events[-1].id + 1 if events else 0, 1000):
        events += more
    return events


async def test_one_of_many_gets_the_lease(node):
    leases = [Lease("acme:s", f"run-{n}", 30_000) for n in range(50)]
    outcomes = await asyncio.gather(*(node.acquire(lease, 0, 0) for lease in leases))
    assert sorted(outcomes) == ["busy"] * 49 + ["taken"]
    assert await node.owners(["acme:other", "acme:s"]) == [None, "node-1"]
    assert await node.owners([]) == await node.renew([]) == await node.append([]) == []


async def test_a_run_that_is_held_cannot_be_taken_by_its_id_alone(node):
    await leased(node)
    assert await node.acquire(Lease("acme:s", "run-1", 30_000), 0, 0) == "busy"


async def test_the_holder_can_take_its_own_lease_again(node):
    lease = await leased(node, pool="acme")
    before = replace(lease)
    assert await node.acquire(lease, 0, 1) == "taken"
    assert await node.renew([before, lease]) == [False, True]


async def test_tokens_rise_above_the_floor_and_earlier_ones(node):
    lease = Lease("acme:s", "run-1", 30_000)
    await node.acquire(lease, 2**52, 0)
    assert lease.token == 2**52 + 1
    await node.release(lease)
    assert (await leased(node)).token == 2**52 + 2


async def test_a_wrong_holder_or_token_changes_nothing(node):
    lease = await leased(node)
    for wrong in replace(lease, token=lease.token - 1), replace(lease, holder="run-2"):
        await node.release(wrong)
        assert await node.renew([wrong, lease]) == [False, True]
        assert await node.append([(wrong, drafts(1))]) == [False]
    assert await node.read("s", 0, 10) == node.heard.told == []


async def test_a_lease_and_its_slot_end_unless_renewed(node):
    dead, live = [await leased(node, name, name, ttl_ms=400, pool="acme") for name in ("dead", "live")]
    live.ttl_ms = 30_000
    assert await node.renew([live]) == [True]
    await asyncio.sleep(0.45)
    assert await node.renew([dead, live]) == [False, True]
    assert await node.append([(dead, drafts(1))]) == [False]
    assert await node.owners([dead.name, live.name]) == [None, "node-1"]
    outcomes = [await node.acquire(Lease(f"acme:{n}", f"run-{n}", 30_000, "acme"), 0, 2) for n in range(2)]
    assert outcomes == ["taken", "full"]


async def test_slots_are_counted_by_pool_and_freed_by_release_and_finish(node):
    def take(name, pool="acme"):
        return node.acquire(Lease(name, name, 30_000, pool), 0, 2)

    first, second = [await leased(node, name, name, pool="acme") for name in "ab"]
    assert [await take("c"), await take("d", "other"), await take("e", None)] == ["full", "taken", "taken"]
    assert await node.owners(["c"]) == [None]
    await node.release(first)
    assert [await take("c"), await take("f")] == ["taken", "full"]
    await node.finish(second.name, "b", "b", drafts("end"))
    assert [await take("f"), await take("g")] == ["taken", "full"]


async def test_events_come_back_as_they_were_given(node):
    lease = await leased(node, run="rün 1")
    given = [("a", b"", b"{\n}"), ("b", ENVELOPE, '"日本"'.encode()), ("c", ENVELOPE, b""), ("d", b"", b"1")]
    assert await node.append([(lease, given)]) == [True]
    events = await node.read("s", 0, 10)
    assert [(event.name, event.envelope, event.data) for event in events] == given
    assert {event.run_id for event in events} == {"rün 1"}
    assert events[1].envelope is events[2].envelope
    assert abs((lease.cursor >> SEQ_BITS) / 1000 - time.time()) < 60
    assert node.heard.told == [("s", 0, events)]


async def test_random_writes_match_a_list(node):
    chance = random.Random(7)
    leases = {name: await leased(node, name, name) for name in "abc"}
    expected = {name: [] for name in leases}
    for step in range(150):
        batches = []
        for name in chance.choices("abc", k=3):
            new = [f"{step}.{len(batches)}.{n}" for n in range(chance.choice([0, 1, 1, 4]))]
            batches.append((leases[name], drafts(*new)))
            expected[name] += new
        assert await node.append(batches) == [True] * 3
        if chance.random() < 0.2:
            assert await node.announce("acme:a", "a", "queued", drafts(step)[0])
            expected["a"].append(str(step))
    for name in leases:
        events = await whole_log(node, name)
        assert values(events) == expected[name]
        assert [event.id for event in events] == sorted({event.id for event in events})
        chain = []
        for _, previous, told in (entry for entry in node.heard.told if entry[0] == name):
            assert previous == (chain[-1].id if chain else 0)
            chain += told
        assert chain == events
        for _ in range(30):
            start, limit = chance.choice(events).id + chance.choice([-1, 0, 1]), chance.randrange(40)
            assert await node.read(name, start, limit) == [e for e in events if e.id >= start][:limit]
            assert await node.tail(name, limit) == events[::-1][:limit]


async def test_concurrent_appends_are_told_in_order(node):
    lease = await leased(node)
    await asyncio.gather(*(node.append([(lease, drafts(n))]) for n in range(300)))
    assert values(node.heard.events) == [str(n) for n in range(300)]
    assert lease.cursor == node.heard.events[-1].id


async def test_thousands_of_batches_or_events_fit_in_one_call(node):
    leases = await asyncio.gather(*(leased(node, f"s{n}", f"run-{n}") for n in range(2100)))
    await node.release(leases[1500])
    accepted = await node.append([(lease, drafts(lease.log)) for lease in leases])
    assert accepted == [n != 1500 for n in range(2100)]
    assert values(await node.read("s2099", 0, 5)) == ["s2099"]
    await node.append([(leases[0], drafts(*range(3000)))])
    assert values(await whole_log(node, "s0")) == ["s0", *map(str, range(3000))]


async def test_a_new_lease_starts_at_the_end_of_the_log(node):
    last = await node.finish("acme:s", "s", "run-0", drafts(1, 2))
    assert (await leased(node)).cursor == last == (await node.tail("s", 1))[0].id


async def test_a_lost_log_refuses_appends_until_the_lease_is_taken_again(node):
    lease = await leased(node)
    await node.append([(lease, drafts(1))])
    await node.drop("s")
    assert await node.append([(lease, drafts(2))]) == [False]
    assert await node.tail("s", 5) == []
    ahead = lease.cursor = lease.cursor + (60_000 << SEQ_BITS)  # as if the clock had fallen back
    assert await node.acquire(lease, 0, 0) == "taken"
    assert lease.cursor == 0
    assert await node.append([(lease, drafts(3))]) == [True]
    assert node.heard.told[-1][1] == 0
    assert ahead < lease.cursor < await node.finish(lease.name, "s", "run-1", drafts(4))


async def test_ids_rise_across_a_lost_log(node):
    ids = []
    for n in range(100):
        ids.append(await node.finish("acme:s", "s", f"run-{n}", drafts(1, 2, 3)))
        await node.drop("s")
    assert ids == sorted(set(ids))


async def test_finish_happens_once_and_frees_only_its_own_lease(node):
    lease = await leased(node)
    await node.finish(lease.name, "s", "withdrawn", drafts("withdrawn"))
    assert await node.renew([lease]) == [True]
    last = await node.finish(lease.name, "s", "run-1", drafts("a", "b"))
    assert await node.append([(lease, drafts("late"))]) == [False]
    successor = await leased(node, run="run-2")
    await node.append([(successor, drafts("c"))])
    assert await node.finish(lease.name, "s", "run-1", drafts("a", "b")) == last == node.heard.events[2].id
    assert await node.renew([successor]) == [True]
    assert values(await node.read("s", 0, 10)) == values(node.heard.events) == ["withdrawn", "a", "b", "c"]


async def test_only_a_waiting_run_is_announced(node):
    await leased(node)
    await node.finish("acme:s", "s", "ended", drafts("end"))
    ids = [await node.announce("acme:s", "s", run, drafts(run)[0]) for run in ("run-1", "ended", "waits")]
    assert ids == [None, None, node.heard.events[-1].id]
    assert [event.run_id for event in await node.read("s", 0, 10)] == ["ended", "waits"]


async def test_a_log_keeps_its_newest_bytes(node):
    lease = await leased(node)
    for n in range(0, 2400, 200):
        await node.append([(lease, drafts(m, size=5000)) for m in range(n, n + 200)])
    events = await whole_log(node, "s")
    assert LOG_BYTES * 0.8 < len(events) * 5000 <= LOG_BYTES
    assert values(events) == [str(n) for n in range(2400 - len(events), 2400)]
    await node.append([(lease, drafts("huge", size=LOG_BYTES + 1))])
    assert values(await whole_log(node, "s")) == ["huge"]
    assert await node.append([(lease, drafts("next"))]) == [True]


async def test_a_page_is_bounded_in_bytes_but_holds_two_events(node):
    lease = await leased(node)
    await node.append([(lease, drafts(*range(9), size=PAGE_BYTES // 4 - 100))])
    await node.append([(lease, drafts(name, size=PAGE_BYTES * 2)) for name in "abc"])
    assert values(await node.read("s", 0, 100)) == ["0", "1", "2", "3"]
    assert values(await node.read("s", node.heard.events[9].id, 100)) == ["a", "b"]
    assert values(await node.tail("s", 100)) == ["c", "b"]


async def test_own_events_and_signals_are_told_once_while_watching(node):
    node.watch("s")
    await until(lambda: node.heard.signals)
    await node.append([(await leased(node), drafts(1))])
    for target in None, "node-1", "node-2":
        await node.signal(target, "topic", str(target))
    node.watch("last")  # its confirmation comes after all that was published
    await until(lambda: ("watching", "last") in node.heard.signals)
    assert node.heard.signals[:-1] == [("watching", "s"), ("topic", "None"), ("topic", "node-1")]
    assert values(node.heard.events) == ["1"]


async def test_throttle_counts_by_namespace_and_not_what_it_refuses(node):
    waits = await asyncio.gather(*(node.throttle("acme", 3) for _ in range(10)))
    assert waits[:3] == [0, 0, 0]
    assert all(50 < wait <= 60 for wait in waits[3:])
    assert await node.throttle("other", 3) == await node.throttle("acme", 4) == 0
    assert await node.throttle("closed", 0) == 60
