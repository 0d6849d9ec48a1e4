"""Several nodes on one Redis."""

import asyncio

import pytest

from delphi_agent.coordination import redis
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


async def test_many_calls_and_watches_share_two_connections(join, server):
    node = await join()
    for n in range(500):
        node.watch(f"s{n}")
    await asyncio.gather(*(leased(node, f"s{n}") for n in range(500)))
    await until(lambda: len(node.heard.signals) == 500)
    assert len(server.admin.client_list()) == 2 + 1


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


async def test_nodes_share_a_line_and_only_the_one_that_frees_a_slot_is_told(join):
    one, two = await join(), await join("node-2")
    lease = await leased(one, pool="acme")
    await two.join_line("acme", {"acme:waits": 1})
    await one.release(lease)
    assert await one.acquire(lease, 0, 1) == "full"
    assert await one.front_of_line("acme", 1) == ["acme:waits"]
    assert (one.heard.signals, two.heard.signals) == ([("line", "acme")], [])


async def test_joining_refreshes_the_expiry_of_a_line(join, server):
    node = await join()
    await node.join_line("acme", {"a": 1})
    server.admin.pexpire("test:line:acme", 60_000)
    await node.join_line("acme", {"a": 1})
    assert server.admin.pttl("test:line:acme") > 60_000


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
