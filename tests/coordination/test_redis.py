"""Several nodes on one Redis."""

import asyncio

import pytest

from delphi_agent.coordination import redis, redis_queue
from delphi_agent.coordination.base import Lease
from delphi_agent.errors import ConfigError, Unavailable
from tests.support.coordination import drafts, leased, until, values


async def test_a_watcher_is_told_what_the_writer_is_told(join, server):
    writer, watcher = await join(), await join("node-2")
    lease = await leased(writer)
    await writer.append([(lease, drafts("unwatched"))])
    assert "cmdstat_publish" not in server.admin.info("commandstats")
    watcher.watch("s")
    await until(lambda: watcher.heard.signals == [("watching", "s")])
    await writer.append([(lease, drafts(1, 2))])
    await writer.announce(lease.name, "s", "run-2", drafts(3)[0])
    assert await watcher.owners([lease.name]) == ["node-1"]
    await writer.finish(lease.name, "s", "run-1", drafts(4))
    await until(lambda: len(watcher.heard.told) == 3)
    assert watcher.heard.told == writer.heard.told[1:]
    watcher.unwatch("s")
    await until(lambda: not server.admin.pubsub_channels("test:events:*"))


async def test_signals_reach_their_nodes_within_the_prefix(join):
    one, two, three, stranger = [await join(f"node-{n}") for n in "123"] + [await join(prefix="other")]
    await one.signal("node-2", "abort", "run 1\n")
    await one.signal(None, "catalog", "")
    await until(lambda: three.heard.signals and len(two.heard.signals) == 2)
    assert two.heard.signals == [("abort", "run 1\n"), ("catalog", "")]
    assert one.heard.signals == three.heard.signals == [("catalog", "")]
    assert stranger.heard.signals == []


async def test_many_calls_and_watches_share_three_connections(join, server):
    node = await join()
    await node.offer("acme:s")
    for n in range(500):
        node.watch(f"s{n}")
    await asyncio.gather(node.take(), *(leased(node, f"s{n}") for n in range(500)))
    await until(lambda: len(node.heard.signals) == 500)
    assert len(server.admin.client_list()) == 3 + 1


async def test_a_cancelled_append_is_still_told(join):
    node = await join()
    lease = await leased(node)
    append = asyncio.create_task(node.append([(lease, drafts(1))]))
    await asyncio.sleep(0)
    append.cancel()
    await node.append([(lease, drafts(2))])
    assert values(node.heard.events) == ["1", "2"]


async def test_another_store_is_refused_while_a_node_lives(join, monkeypatch):
    monkeypatch.setattr(redis, "REGISTRATION_MS", 600)
    monkeypatch.setattr(redis, "REGISTER_EVERY_SECONDS", 0.05)
    first = await join()
    await asyncio.sleep(0.7)
    with pytest.raises(ConfigError, match="another store uses the Redis prefix 'test'"):
        await join("node-2", "store-2")
    await join("node-2", "store-2", prefix="other")
    await first.close()
    await (await join("node-2", "store-2")).ping()


async def test_a_node_whose_prefix_was_taken_during_a_loss_is_unhealthy(join, server):
    first = await join()
    server.admin.flushall()
    await join("node-2", "store-2")
    with pytest.raises(Unavailable, match="another store"):
        await first.ping()


async def test_offers_of_a_dead_node_come_again_past_deleted_ones(join, server, monkeypatch):
    dead, live = await join(), await join("node-2")
    for n in range(200):
        await dead.offer(f"acme:{n}")
    taken = []
    while len(taken) < 200:
        taken += await dead.take()
    await dead.acknowledge(taken[-2][0])
    server.admin.xdel("test:queue", *(ticket for ticket, _ in taken[:-2]))
    monkeypatch.setattr(redis_queue, "RECLAIM_AFTER_MS", 0)
    assert await live.take() == [taken[-1]]
    await live.acknowledge(taken[-1][0])
    assert server.admin.xpending("test:queue", "nodes")["pending"] == server.admin.xlen("test:queue") == 0


async def test_the_rate_window_slides_for_all_nodes(join, server):
    one, two = await join(), await join("node-2")
    now = server.admin.time()[0]
    server.admin.zadd("test:ratelimit:acme:requests", {"old": (now - 61) * 1e6, "new": (now - 30) * 1e6})
    assert await one.throttle("acme", 2) == 0
    assert 20 < await two.throttle("acme", 2) <= 30


async def test_a_slot_outlives_a_shorter_lease_in_its_pool(join):
    node = await join()
    await leased(node, "long", pool="acme")
    await leased(node, "short", ttl_ms=20, pool="acme")
    await asyncio.sleep(0.05)
    assert await node.acquire(Lease("acme:third", "run-3", 30_000, "acme"), 0, 1) == "full"


async def test_a_log_of_another_format_is_not_misread(join, server):
    node = await join()
    server.admin.xadd("test:events:session:s", {"v0": "text"})
    with pytest.raises(Unavailable, match="another version"):
        await node.read("s", 0, 10)
    await node.drop("s")
