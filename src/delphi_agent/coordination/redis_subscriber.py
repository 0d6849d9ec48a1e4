"""A node's one subscriber connection, which comes back by itself with all its channels."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from delphi_agent.coordination.redis_address import Address
from delphi_agent.coordination.redis_connection import Connection
from delphi_agent.errors import Unavailable

PING_SECONDS = 1  # also how soon a lost connection is noticed
RETRY_SECONDS = 0.2


class Subscriber:
    """Keeps Redis subscribed to the channels that this node wants, across lost connections.

    `on_subscribed` is called for each channel once Redis confirms it. `on_reconnected` is called once all
    channels stand again after a lost connection, during which messages may have been missed.
    """

    def __init__(
        self,
        address: Address,
        on_message: Callable[[bytes, bytes], None],
        on_subscribed: Callable[[str], None],
        on_reconnected: Callable[[], None],
    ) -> None:
        self._connection = Connection(address, on_message=on_message)
        self._on_subscribed = on_subscribed
        self._on_reconnected = on_reconnected
        self._was_subscribed = False
        self._wanted: set[str] = set()
        self._changed: set[str] = set()  # the channels that Redis has yet to be told about
        self._wake = asyncio.Event()

    def subscribe(self, channel: str) -> None:
        self._wanted.add(channel)
        self._changed.add(channel)
        self._wake.set()

    def unsubscribe(self, channel: str) -> None:
        self._wanted.discard(channel)
        self._changed.add(channel)
        self._wake.set()

    async def keep_up(self) -> None:
        while True:
            try:
                await self.catch_up()
            except Unavailable:
                await asyncio.sleep(RETRY_SECONDS)
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(PING_SECONDS):
                        await self._wake.wait()

    async def catch_up(self) -> None:
        """Connects if needed, and tells Redis which subscriptions have changed."""
        new_connection = not self._connection.connected
        if new_connection:
            await self._connection.call("PING")
            self._changed = set(self._wanted)
        self._wake.clear()
        changed, self._changed = self._changed, set()
        calls = [self._tell(channel) for channel in changed] or [self._connection.send("PING")]
        for reply in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(reply, Exception):
                self._connection.disconnect()  # the next try then subscribes to every channel afresh
                raise reply
        if new_connection and self._was_subscribed:
            self._on_reconnected()
        self._was_subscribed = True

    async def close(self) -> None:
        await self._connection.close()

    def _tell(self, channel: str) -> asyncio.Future[None]:
        def subscribed(_: object) -> None:
            if channel in self._wanted:
                self._on_subscribed(channel)

        if channel in self._wanted:
            return self._connection.send("SUBSCRIBE", channel, then=subscribed)
        return self._connection.send("UNSUBSCRIBE", channel)
