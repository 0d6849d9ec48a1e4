"""One pipelined connection to Redis, shared by all callers, on hiredis's parser.

A general client costs several times what the server does for each call, and needs a connection for each call
in flight. Here replies are also handled as they arrive, in order, even if their caller has been cancelled.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from hiredis import Reader, ReplyError, pack_command

from delphi_agent.coordination.redis_address import Address
from delphi_agent.coordination.redis_scripts import Script
from delphi_agent.errors import ConfigError, Unavailable

Argument = str | bytes | int
Command = tuple[Argument, ...]
Then = Callable[[Any], Any]  # turns a reply into its call's result
Send = Callable[[Command], Awaitable[Any]]  # sends a command on one particular socket
FindEpoch = Callable[[Send, int], Awaitable[int]]  # see redis_epoch.py

# A timeout is counted in timer beats, not by the clock. If this process stalls, only one beat passes, so
# the stall is not mistaken for a silent Redis.
BEAT_SECONDS = 0.25
TIMEOUT_BEATS = 8
TIMEOUT_SECONDS = BEAT_SECONDS * TIMEOUT_BEATS
_SILENT = f"no answer in {TIMEOUT_SECONDS:g} s"


class Refused(Unavailable):
    """Redis answered with an error."""

    reason = ""  # the error's first word, such as NOPERM


class _Wire(asyncio.Protocol):
    """A single socket. Once it has failed it is never used again."""

    def __init__(self, address: Address, on_message: Callable[[bytes, bytes], None] | None) -> None:
        self._address = address
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._reader = Reader()
        self._calls: deque[tuple[asyncio.Future[Any], Command, Script | None, Then | None]] = deque()
        self._silent_beats = 0
        self._beating = False
        self.failure: str | None = None
        self.epoch = 0  # of the server at the other end

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.fail(str(error or "the connection was closed"))

    def send(
        self, command: Command, script: Script | None = None, then: Then | None = None
    ) -> asyncio.Future[Any]:
        future = self._loop.create_future()
        if self._transport.is_closing():
            future.set_exception(_unavailable(self._address, self.failure or "the connection was closed"))
        else:
            self._write(future, command, script, then)
        return future

    def fail(self, cause: str) -> None:
        if self.failure:
            return
        self.failure = cause
        self._transport.abort()
        while self._calls:
            future = self._calls.popleft()[0]
            if not future.done():
                future.set_exception(_unavailable(self._address, cause))

    def data_received(self, data: bytes) -> None:
        self._silent_beats = 0
        self._reader.feed(data)
        while not self.failure and (reply := self._reader.gets()) is not False:
            if self._on_message and isinstance(reply, list) and reply[0] == b"message":
                self._on_message(reply[1], reply[2])
            elif not self._calls:
                self.fail(str(reply))  # such as "max number of clients reached"
            elif isinstance(reply, ReplyError):
                self._refused(str(reply))
            else:
                future, _, _, then = self._calls[0]
                result = then(reply) if then else reply  # if this raises, the loop closes the connection
                self._calls.popleft()
                if not future.done():
                    future.set_result(result)

    def _refused(self, message: str) -> None:
        future, command, script, then = self._calls.popleft()
        reason = message.partition(" ")[0]
        if reason == "NOSCRIPT" and script:  # the script has not run, so it is safe to send again
            self._write(future, ("EVAL", script.source, *command[2:]), None, then)
            return
        if not future.done():
            error = Refused(f"Redis at {self._address} refused a command: {_scrub(self._address, message)}")
            error.reason = reason
            future.set_exception(error)
        if "READONLY" in message:  # after a failover, a new connection may find the new primary
            self.fail(message)

    def _write(
        self, future: asyncio.Future[Any], command: Command, script: Script | None, then: Then | None
    ) -> None:
        self._transport.write(pack_command(command))  # type: ignore[arg-type]  # its stub allows one item
        self._calls.append((future, command, script, then))
        if not self._beating:
            self._beating, self._silent_beats = True, 0
            self._loop.call_later(BEAT_SECONDS, self._beat)

    def _beat(self) -> None:
        self._silent_beats += 1
        if not self._calls:
            self._beating = False
        elif self._silent_beats >= TIMEOUT_BEATS:
            self.fail(_SILENT)
        else:
            self._loop.call_later(BEAT_SECONDS, self._beat)


class Connection:
    """Connects when it is needed, and again after a failure. A command is never sent twice."""

    def __init__(
        self,
        address: Address,
        scripts: Sequence[Script] = (),
        on_message: Callable[[bytes, bytes], None] | None = None,
        find_epoch: FindEpoch | None = None,
    ) -> None:
        self._address = address
        self._scripts = scripts
        self._find_epoch = find_epoch
        self._on_message = on_message
        self._wire: _Wire | None = None
        self._connecting: asyncio.Task[_Wire] | None = None
        self._closed = False

    @property
    def connected(self) -> bool:
        return self._wire is not None and not self._wire.failure

    async def call(self, *command: Argument, then: Then | None = None) -> Any:
        return await (await self._connection()).send(command, None, then)

    def send(self, *command: Argument, then: Then | None = None) -> asyncio.Future[Any]:
        """As `call`, but never on a new connection, which would lack this one's subscriptions."""
        assert self._wire
        return self._wire.send(command, None, then)

    async def run(
        self, script: Script, keys: Sequence[str], arguments: Sequence[Argument], then: Then | None = None
    ) -> Any:
        wire = await self._connection()
        # The epoch is added only now, because connecting may have reached a server that has restarted.
        epoch = (wire.epoch,) if script.takes_epoch else ()
        return await wire.send(("EVALSHA", script.sha, len(keys), *keys, *arguments, *epoch), script, then)

    async def refresh_epoch(self) -> None:
        """Asks for the epoch again. It can change under an open connection, as when a replica is promoted."""
        await self._learn_epoch(await self._connection())

    async def check_version(self) -> str:
        """The server's version. Raises ConfigError if it is too old, or of a kind that cannot serve."""
        hello = await self.call("HELLO", 2)
        version: str = hello[hello.index(b"version") + 1].decode()
        if [int(part) for part in version.split(".")[:2]] < [6, 2]:
            raise ConfigError(f"Redis {version} is too old: version 6.2 or later is needed.")
        mode, role = (hello[hello.index(name) + 1].decode() for name in (b"mode", b"role"))
        if mode != "standalone":
            raise ConfigError(
                f"Redis at {self._address} is in {mode} mode, which is not supported. "
                "Set REDIS_URL to one primary that has `cluster-enabled no`."
            )
        if role != "master":
            raise ConfigError(f"Redis at {self._address} is a replica. Set REDIS_URL to its primary.")
        return version

    def disconnect(self) -> None:
        if self._wire:
            self._wire.fail("this node closed the connection")

    async def close(self) -> None:
        self._closed = True
        if self._connecting:
            await asyncio.wait([self._connecting])
        self.disconnect()

    async def _connection(self) -> _Wire:
        if self._wire and not self._wire.failure and not self._connecting:
            return self._wire
        if self._closed:
            raise _unavailable(self._address, "this node closed the connection")
        if not self._connecting:
            self._connecting = asyncio.create_task(self._connect(), name="redis connect")
            self._connecting.add_done_callback(self._connect_ended)
        return await asyncio.shield(self._connecting)

    def _connect_ended(self, task: asyncio.Task[_Wire]) -> None:
        self._connecting = None
        if not task.cancelled() and not task.exception():
            self._wire = task.result()

    async def _connect(self) -> _Wire:
        address, loop = self._address, asyncio.get_running_loop()
        wire = _Wire(address, self._on_message)
        # PING finds a server that wants a password or is still loading.
        greeting: list[Command] = [("SELECT", address.database) if address.database else ("PING",)]
        if address.password:
            greeting.insert(0, ("AUTH", address.user or "default", address.password))
        greeting += [("SCRIPT", "LOAD", script.source) for script in self._scripts]
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                if address.port:
                    await loop.create_connection(lambda: wire, address.host, address.port, ssl=address.tls)
                else:
                    await loop.create_unix_connection(lambda: wire, address.host)
        except OSError as error:
            raise _unavailable(address, str(error) or _SILENT) from None
        for reply in await asyncio.gather(*map(wire.send, greeting), return_exceptions=True):
            if isinstance(reply, Exception):
                wire.fail(str(reply))
                raise reply
        try:
            await self._learn_epoch(wire)
        except Exception as error:
            wire.fail(str(error))
            raise
        return wire

    async def _learn_epoch(self, wire: _Wire) -> None:
        if self._find_epoch:
            wire.epoch = await self._find_epoch(wire.send, wire.epoch)


def _scrub(address: Address, text: str) -> str:
    return text.replace(address.password, "***") if address.password else text


def _unavailable(address: Address, cause: str) -> Unavailable:
    return Unavailable(f"Redis at {address} is unavailable: {_scrub(address, cause)}")
