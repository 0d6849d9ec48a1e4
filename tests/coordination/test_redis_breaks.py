"""Redis comes back with older data, and no reader misses an event without being told."""

import asyncio
import random
import struct
from contextlib import suppress
from itertools import pairwise

import pytest

from delphi_agent.coordination.redis import RedisCoordinator
from delphi_agent.errors import Unavailable
from tests.support.coordination import RedisServer, drafts, leased, until, values

RESYNC = "resync"
WITHOUT_INFO = ["--user", "default", "on", "nopass", "~*", "&*", "+@all", "-info"]
SERVERS = {"info": [], "info forbidden": WITHOUT_INFO, "info renamed": ["--rename-command", "INFO", ""]}


@pytest.fixture(params=SERVERS)
def server(request, tmp_path):
    with RedisServer(tmp_path, *SERVERS[request.param]) as server:
        yield server
        assert server.keys_without_expiry() == []


class Reader:
    """Follows the log "s" by the rules of the runtime's Follower, and keeps what it would send."""

    def __init__(self, node, cursor=0, limit=100):
        self.node, self.cursor, self.limit = node, cursor, limit
        self.got = []
        self.gap_at = 0

    def push(self, previous, events):
        if previous == self.cursor:
            self.take(events)

    def take(self, events):
        self.got += values(events)
        self.cursor = events[-1].id

    async def read_page(self):
        start = self.cursor
        found = await self.node.read("s", start, self.limit)
        if start and start != self.gap_at and not (found and found[0].id == start):
            self.gap_at = start
            self.got.append(RESYNC)
        if new := [event for event in found if event.id > start]:
            self.take(new)
        return bool(new)

    async def catch_up(self):
        while await self.read_page():
            pass
        return self.got


async def write(node, *names):
    """Appends one batch without a lease, and returns its last id."""
    return await node.finish("acme:s", "s", f"run of {names}", drafts(*names))


async def reconnect(node):
    """The first call after a connection was cut may fail, if the node has not noticed yet."""
    with suppress(Unavailable):
        await node.ping()
    await node.ping()


@pytest.mark.parametrize("limit", [2, 100])
async def test_readers_on_each_side_of_a_break(join, server, limit):
    node = await join()
    await write(node, "v", "w", "x")
    server.admin.save()
    await write(node, "lost")
    _, w, x, lost = (event.id for event in node.heard.events)
    await server.restart()

    readers = [Reader(node, cursor, limit) for cursor in (0, w, x, lost)]
    before = [["v", "w", "x", RESYNC], ["x", RESYNC], [RESYNC], [RESYNC]]
    assert [await reader.catch_up() for reader in readers] == before
    await leased(node)  # taking the lease writes no event, and must not hide the break
    assert await node.read("s", x, limit) == []

    y = await write(node, "y")
    await write(node, "z")
    readers += [Reader(node, cursor, limit) for cursor in (0, w, x, lost)]
    assert [await reader.catch_up() for reader in readers] == [[*got, "y", "z"] for got in before] * 2
    assert await Reader(node, y, limit).catch_up() == ["z"]
    assert [values(await node.read("s", start, 1)) for start in (w, x, y)] == [["w"], ["y"], ["y"]]
    assert values(await node.tail("s", 3)) == ["z", "y", "x"]


async def test_live_events_after_a_break_follow_no_cursor(join, server):
    writer, watcher = await join(), await join("node-2")
    x = await write(writer, "x")
    server.admin.save()
    lost = await write(writer, "lost")
    await server.restart()
    watcher.watch("s")
    await until(lambda: ("watching", "s") in watcher.heard.signals)
    y = await write(writer, "y")
    await write(writer, "z")
    await until(lambda: len(watcher.heard.told) == 2)
    assert watcher.heard.told == writer.heard.told[2:]
    before_y, before_z = (previous for _, previous, _ in watcher.heard.told)
    assert before_y not in (0, x, lost)
    assert before_z == y


@pytest.mark.parametrize("another_writes_first", [False, True])
async def test_a_restored_holder_must_take_its_lease_again(join, server, another_writes_first):
    node, other = await join(), await join("node-2")
    lease = await leased(node)
    await node.append([(lease, drafts("x"))])
    server.admin.save()
    await write(other, "lost")
    await server.restart()
    between = ["other"] * another_writes_first
    if between:
        await write(other, *between)
    assert await node.append([(lease, drafts("refused"))]) == [False]
    assert await node.acquire(lease, 0, 0) == "taken"
    assert await node.append([(lease, drafts("y"))]) == [True]
    assert await Reader(other).catch_up() == ["x", RESYNC, *between, "y"]


async def test_a_reconnect_or_a_new_node_is_no_break(join, server):
    node = await join()
    lease = await leased(node)
    await node.append([(lease, drafts("x"))])
    server.admin.client_kill_filter(_type="normal", skipme=True)
    await reconnect(node)
    assert await node.append([(lease, drafts("y"))]) == [True]
    await write(await join("node-2"), "z")
    assert await Reader(node).catch_up() == ["x", "y", "z"]


async def test_a_log_begun_after_flushall_has_no_break(join, server):
    node = await join()
    server.admin.flushall()
    await write(node, "x")
    await node.ping()
    await write(await join("node-2"), "y")
    assert await Reader(node).catch_up() == ["x", "y"]


async def test_nodes_that_return_together_agree_on_one_break(join, server):
    nodes = [await join(f"node-{n}") for n in range(4)]
    await write(nodes[0], "x")
    server.admin.save()
    await server.restart()
    await asyncio.gather(*(write(node, "y", n) for n, node in enumerate(nodes)))
    assert [(await Reader(node).catch_up()).count(RESYNC) for node in nodes] == [1] * 4


async def test_a_failover_and_back_is_a_break_but_a_new_replica_is_not(tmp_path, opened):
    async def replicate(replica, primary):
        replica.admin.replicaof("127.0.0.1", primary.port)
        await until(lambda: replica.admin.info("replication")["master_link_status"] == "up")

    (tmp_path / "second").mkdir()
    at_once = ["--repl-diskless-sync", "no"]
    with RedisServer(tmp_path, *at_once) as first, RedisServer(tmp_path / "second", *at_once) as second:
        node = await opened(RedisCoordinator(first.url, "test", "node-1"))
        await write(node, "x")
        await replicate(second, first)
        await node.ping()
        assert await Reader(node).catch_up() == ["x"]

        second.admin.replicaof("NO", "ONE")
        await write(node, "lost")
        promoted = await opened(RedisCoordinator(second.url, "test", "node-2"))
        assert await Reader(promoted).catch_up() == ["x", RESYNC]

        await replicate(first, second)
        first.admin.replicaof("NO", "ONE")
        await reconnect(node)
        await write(node, "y")
        assert await Reader(node).catch_up() == ["x", RESYNC, "y"]


async def test_a_head_from_before_epochs_counts_as_a_break(join, server):
    node = await join()
    await write(node, "x")
    head = server.admin.get("test:events:head:s")
    server.admin.set("test:events:head:s", head[: struct.calcsize("<dddd")], keepttl=True)
    assert await Reader(node).catch_up() == ["x", RESYNC]
    lease = await leased(node)
    for name in "yz":
        assert await node.append([(lease, drafts(name))]) == [True]
    assert await Reader(node).catch_up() == ["x", RESYNC, "y", "z"]


@pytest.mark.parametrize("seed", range(4))
async def test_no_reader_skips_an_event_without_a_resync(join, server, seed):
    chance = random.Random(seed)
    nodes = [await join(), await join("node-2")]
    lease = await leased(nodes[0])
    await write(nodes[0], "0")
    server.admin.save()
    written, restarts = 1, 0  # events are named by their number, so a skip shows as a jump
    kept, saved = ["0"], ["0"]  # what the log and the dump should hold
    readers = []

    for _ in range(250):
        action = chance.choices(["write", "read", "new reader", "save", "restart"], [10, 10, 1, 1, 1])[0]
        if action == "write":
            names = [str(written + n) for n in range(chance.randint(1, 3))]
            written += len(names)
            kept += names
            if chance.random() < 0.3:
                node = chance.choice(nodes)
                await write(node, *names)
            else:
                node = nodes[0]
                if await node.append([(lease, drafts(*names))]) == [False]:
                    server.admin.delete("test:run:by-session:acme:s")  # as if a restored lease had ended
                    assert await node.acquire(lease, 0, 0) == "taken"
                    assert await node.append([(lease, drafts(*names))]) == [True]
            for reader in readers:
                if chance.random() < 0.7:
                    reader.push(*node.heard.told[-1][1:])
        elif action == "read" and readers:
            await chance.choice(readers).read_page()
        elif action == "new reader":
            readers.append(Reader(chance.choice(nodes), limit=chance.choice([2, 3, 100])))
        elif action == "save":
            server.admin.save()
            saved = list(kept)
        elif action == "restart":
            await server.restart()
            kept, restarts = list(saved), restarts + 1

    assert restarts
    assert len(kept) < written
    for reader in [*readers, Reader(nodes[1])]:
        got = await reader.catch_up()
        for one, following in pairwise(["-1", *got, str(written)]):
            assert RESYNC in (one, following) or int(following) == int(one) + 1
        numbers = [int(name) for name in got if name != RESYNC]
        assert numbers == sorted(set(numbers))
        assert set(kept) <= set(got)
        assert got.count(RESYNC) <= restarts
