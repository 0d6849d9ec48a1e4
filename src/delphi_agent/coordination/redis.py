"""The coordinator of a cluster, on Redis or Valkey 6.2 and later. Every key expires or is deleted."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from struct import Struct
from typing import Any, Literal

import orjson

from delphi_agent.coordination import redis_scripts as scripts
from delphi_agent.coordination.base import Draft, Event, Lease, Listener, format_id
from delphi_agent.coordination.limits import page
from delphi_agent.coordination.redis_address import parse_url
from delphi_agent.coordination.redis_connection import Argument, Connection
from delphi_agent.coordination.redis_epoch import find_epoch
from delphi_agent.coordination.redis_events import (
    id_of,
    numbered,
    pack,
    tick_of,
    unbroken,
    unpack,
    unpack_entry,
)
from delphi_agent.coordination.redis_subscriber import Subscriber
from delphi_agent.errors import ConfigError, Unavailable
from delphi_agent.tasks import cancel_all

logger = logging.getLogger(__name__)

REGISTRATION_MS = 6000
REGISTER_EVERY_SECONDS = 2

_ORIGIN_BYTES = 8  # each published message starts with a random id of its sender, who then ignores it
_CURSOR_COUNT_AND_EPOCH = Struct("<dId")
_PREVIOUS_AND_LAST = Struct("<dd")
_NOT_WRITTEN = -1


class RedisCoordinator:
    """Coordinates the nodes that share a Redis and a key prefix. Each atomic step is a script in lua/."""

    name = "redis"

    def __init__(self, url: str, prefix: str, node_id: str) -> None:
        address = parse_url(url)
        self._prefix = prefix
        self._node_id = node_id
        self._origin = os.urandom(_ORIGIN_BYTES)
        # The prefix of each kind of key. A log's stream and its channel have the same name.
        self._leases = f"{prefix}:run:by-session:"
        self._pools = f"{prefix}:slots:"
        self._lines = f"{prefix}:line:"
        self._streams = f"{prefix}:events:session:"
        self._heads = f"{prefix}:events:head:"
        self._commands = f"{prefix}:run:commands:"
        self._broadcast = f"{prefix}:broadcast"
        self._nodes = f"{prefix}:nodes"
        # Load the scripts that write events on connecting. A call to an unknown script has to be sent again,
        # and a later call could overtake it.
        writers = [scripts.APPEND, scripts.ANNOUNCE, scripts.FINISH]
        self._redis = Connection(address, writers, find_epoch=partial(find_epoch, f"{prefix}:epoch"))
        self._subscriber = Subscriber(address, self._on_message, self._on_subscribed, self._on_reconnected)
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self, listener: Listener, store_id: str) -> None:
        self._listener = listener
        self._store_id = store_id
        self._subscriber.subscribe(self._broadcast)
        self._subscriber.subscribe(self._commands + self._node_id)
        try:
            await self._redis.check_version()
            await self._register(ConfigError)
            await self._subscriber.catch_up()
        except BaseException:
            self._redis.disconnect()
            raise
        self._tasks = [
            asyncio.create_task(self._subscriber.keep_up(), name="redis subscriber"),
            asyncio.create_task(self._stay_registered(), name="redis registration"),
        ]

    async def close(self) -> None:
        await cancel_all(self._tasks)
        if self._redis.connected:
            with suppress(Unavailable):
                await self._redis.call("ZREM", self._nodes, self._origin + self._store_id.encode())
        await asyncio.gather(self._subscriber.close(), self._redis.close())

    async def ping(self) -> None:
        await self._redis.refresh_epoch()
        await self._register(Unavailable)

    async def acquire(self, lease: Lease, floor: int, slots: int) -> Literal["taken", "busy", "full"]:
        keys = [self._leases + lease.name, f"{self._prefix}:session:fencing:{lease.name}"]
        if lease.log is not None:
            keys += self._log_keys(lease.log)
        claim = (self._value(lease), self._claim(lease), self._pool(lease), lease.ttl_ms)
        arguments = (*claim, floor, slots, tick_of(lease.cursor), self._line(lease), lease.name)
        reply = await self._redis.run(scripts.ACQUIRE, keys, arguments)
        if reply[0] != b"taken":
            return "busy" if reply[0] == b"busy" else "full"
        lease.token, lease.epoch, lease.cursor = reply[1], reply[2], id_of(reply[3])
        return "taken"

    async def renew(self, leases: Sequence[Lease]) -> list[bool]:
        keys = [self._leases + lease.name for lease in leases]
        arguments: list[Argument] = []
        for lease in leases:
            arguments += self._value(lease), self._pool(lease), lease.ttl_ms
        return [bool(held) for held in await self._redis.run(scripts.RENEW, keys, arguments)]

    async def release(self, lease: Lease) -> None:
        def released(someone_waits: int) -> None:
            if someone_waits and lease.pool is not None:
                self._listener.on_signal("line", lease.pool)

        arguments = (self._value(lease), self._pool(lease), self._line(lease))
        await self._redis.run(scripts.RELEASE, [self._leases + lease.name], arguments, released)

    async def join_line(self, pool: str, names: Mapping[str, int]) -> None:
        arguments: list[Argument] = []
        for name, since in names.items():
            arguments += since, name
        if arguments:
            await self._redis.run(scripts.JOIN_LINE, [self._lines + pool], arguments)

    async def leave_line(self, pool: str, name: str) -> None:
        await self._redis.call("ZREM", self._lines + pool, name)

    async def front_of_line(self, pool: str, slots: int) -> list[str]:
        keys = (self._pools + pool, self._lines + pool)
        return [name.decode() for name in await self._redis.run(scripts.FRONT_OF_LINE, keys, [slots])]

    async def owners(self, names: Sequence[str]) -> list[str | None]:
        values = await self._redis.call("MGET", *(self._leases + name for name in names)) if names else []
        return [value and orjson.loads(value.partition(b" ")[2])[1] for value in values]

    async def append(self, batches: Sequence[tuple[Lease, Sequence[Draft]]]) -> list[bool]:
        leases, heads, streams, sent = [], [], [], []
        arguments = [self._origin]
        for lease, drafts in batches:
            log = lease.log
            assert log is not None
            leases.append(self._leases + lease.name)
            heads.append(self._heads + log)
            streams.append(self._streams + log)
            position = _CURSOR_COUNT_AND_EPOCH.pack(tick_of(lease.cursor), len(drafts), lease.epoch)
            arguments += self._value(lease), position, pack(lease.holder, drafts)
            sent.append((lease, log, tuple(drafts)))  # the caller may reuse its lists meanwhile

        def appended(ticks: list[int]) -> list[bool]:
            for (lease, log, drafts), previous, last in zip(sent, ticks[::2], ticks[1::2], strict=True):
                if last != _NOT_WRITTEN:
                    lease.cursor = id_of(last)
                    if drafts:
                        self._listener.on_events(log, id_of(previous), numbered(lease.holder, drafts, last))
            return [last != _NOT_WRITTEN for last in ticks[1::2]]

        accepted: list[bool] = await self._redis.run(
            scripts.APPEND, leases + heads + streams, arguments, appended
        )
        return accepted

    async def announce(self, name: str, log: str, run_id: str, draft: Draft) -> int | None:
        last = await self._write_unleased(scripts.ANNOUNCE, name, log, run_id, [draft])
        return None if last == _NOT_WRITTEN else id_of(last)

    async def finish(self, name: str, log: str, run_id: str, drafts: Sequence[Draft]) -> int:
        return id_of(await self._write_unleased(scripts.FINISH, name, log, run_id, tuple(drafts)))

    async def read(self, log: str, start: int, limit: int) -> list[Event]:
        # Read one entry more than the limit, to see whether a break follows the event at `start`.
        arguments = ("XRANGE", format_id(start), "+", limit + 1)
        ends_in_break, entries = await self._redis.run(scripts.READ, self._log_keys(log), arguments)
        entries = unbroken(entries, start, ends_in_break)
        return page((event for entry in entries for event in unpack_entry(entry) if event.id >= start), limit)

    async def tail(self, log: str, limit: int) -> list[Event]:
        _, entries = await self._redis.run(scripts.READ, self._log_keys(log), ("XREVRANGE", "+", "-", limit))
        return page((event for entry in entries for event in reversed(unpack_entry(entry))), limit)

    async def drop(self, log: str) -> None:
        await self._redis.call("UNLINK", *self._log_keys(log))

    def watch(self, log: str) -> None:
        self._subscriber.subscribe(self._streams + log)

    def unwatch(self, log: str) -> None:
        self._subscriber.unsubscribe(self._streams + log)

    async def signal(self, node: str | None, topic: str, subject: str) -> None:
        if node in (None, self._node_id):
            self._listener.on_signal(topic, subject)
        # Publish even a signal for this node's own id, because another node may have been given the same id.
        channel = self._broadcast if node is None else self._commands + node
        await self._redis.call("PUBLISH", channel, self._origin + orjson.dumps([topic, subject]))

    async def throttle(self, tenant: str, per_minute: int) -> float:
        key = f"{self._prefix}:ratelimit:{tenant}:requests"
        microseconds: int = await self._redis.run(scripts.THROTTLE, [key], [per_minute])
        return microseconds / 1e6

    def _log_keys(self, log: str) -> tuple[str, str]:
        return self._streams + log, self._heads + log

    def _pool(self, lease: Lease) -> str:
        return "" if lease.pool is None else self._pools + lease.pool

    def _line(self, lease: Lease) -> str:
        return "" if lease.pool is None else self._lines + lease.pool

    def _claim(self, lease: Lease) -> bytes:
        return orjson.dumps((lease.holder, self._node_id, self._pool(lease)))

    def _value(self, lease: Lease) -> bytes:
        """What the lease's key holds for as long as it is held."""
        return b"%d %b" % (lease.token, self._claim(lease))

    async def _write_unleased(
        self, script: scripts.Script, name: str, log: str, run_id: str, drafts: Sequence[Draft]
    ) -> int:
        """Runs ANNOUNCE or FINISH, which write without holding the lease. Returns the last tick."""

        def written(reply: list[Any]) -> Any:
            previous, last, *pools_to_wake = reply
            if drafts and previous != _NOT_WRITTEN:
                self._listener.on_events(log, id_of(previous), numbered(run_id, drafts, last))
            for pool in pools_to_wake:
                self._listener.on_signal("line", pool.decode())
            return last

        ending = f"{self._prefix}:run:ended:{run_id}"
        keys = (self._leases + name, ending, *self._log_keys(log))
        arguments = (self._origin, run_id, len(drafts), pack(run_id, drafts), self._pools, self._lines)
        last: int = await self._redis.run(script, keys, arguments, written)
        return last

    def _on_message(self, channel: bytes, message: bytes) -> None:
        if message.startswith(self._origin):
            return  # this node sent it, and has told its listener already
        name = channel.decode()
        if name.startswith(self._streams):
            previous, last = map(int, _PREVIOUS_AND_LAST.unpack_from(message, _ORIGIN_BYTES))
            events = unpack(message[_ORIGIN_BYTES + _PREVIOUS_AND_LAST.size :], last)
            self._listener.on_events(name.removeprefix(self._streams), id_of(previous), events)
        else:
            self._listener.on_signal(*orjson.loads(message[_ORIGIN_BYTES:]))

    def _on_subscribed(self, channel: str) -> None:
        if channel.startswith(self._streams):
            self._listener.on_signal("watching", channel.removeprefix(self._streams))

    def _on_reconnected(self) -> None:
        self._listener.on_signal("reconnected", "")

    async def _register(self, conflict: type[Exception]) -> None:
        """Records that this node is alive. Raises `conflict` if a node with another store is too."""
        arguments = (self._origin, self._store_id, REGISTRATION_MS)
        if not await self._redis.run(scripts.REGISTER, [self._nodes], arguments):
            raise conflict(
                f"A live node with another store uses the Redis prefix {self._prefix!r}. Give all nodes the "
                "same store, or set PI_CLUSTER_REDIS_KEY_PREFIX to a prefix of this store's own."
            )

    async def _stay_registered(self) -> None:
        healthy = True
        while True:
            await asyncio.sleep(REGISTER_EVERY_SECONDS)
            try:
                await self.ping()
            except Unavailable as error:
                if healthy:
                    logger.warning(error.message)
                healthy = False
            else:
                if not healthy:
                    logger.info("Redis is back")
                healthy = True
