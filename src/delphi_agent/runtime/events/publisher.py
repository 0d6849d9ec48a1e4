"""Writing a run's events to its session's log: from a Channel, through a LogWriter, to the Publisher.

Deltas are held for a short tick and joined, so that one append serves all runs. Other events go at once.
"""

import asyncio
import time

import orjson

from delphi_agent.coordination.base import Coordinator, Draft, Lease
from delphi_agent.data import Record
from delphi_agent.errors import Unavailable
from delphi_agent.protocol.events import Resync
from delphi_agent.runtime.events.frames import draft, with_subagent

TICK_SECONDS = 0.023  # no delta may be held over 25 ms
MOST_UNSENT = 2000  # events kept for a run whose log is away


class Publisher:
    """Appends the waiting events of all of this node's runs in one call to the coordinator."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._holding: list[Channel] = []
        self._ready: dict[LogWriter, None] = {}
        self._wake = asyncio.Event()

    def hold(self, channel: "Channel") -> None:
        if not self._holding:
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        self._holding.append(channel)

    def _tick(self) -> None:
        holding, self._holding = self._holding, []
        for channel in holding:
            channel.release()

    def send(self, writer: "LogWriter") -> None:
        if not self._ready:
            self._wake.set()
        self._ready[writer] = None

    async def append_ready(self) -> None:
        await self._wake.wait()
        self._wake.clear()
        writers, self._ready = self._ready, {}
        batches = [writer.take() for writer in writers]
        try:
            accepted = await self._coordinator.append(batches)
        except Exception as error:
            for writer in writers:
                writer.sent(False, [])  # they may have arrived, so they are not sent again
            if not isinstance(error, Unavailable):
                raise
        else:
            for writer, (_, drafts), ok in zip(writers, batches, accepted, strict=True):
                writer.sent(ok, drafts)


class LogWriter:
    """Keeps the events of one lease in order until the publisher has appended them."""

    def __init__(self, publisher: Publisher, grant: Lease) -> None:
        self.publisher, self.grant = publisher, grant
        self.cut_off = False  # an append failed; nothing more is sent until `resume`
        self._unsent: list[Draft] = []
        self._sending = False
        self._drained: asyncio.Event | None = None

    def add(self, event: Draft) -> None:
        self._unsent.append(event)
        if self.cut_off:
            del self._unsent[:-MOST_UNSENT]
        else:
            self.publisher.send(self)

    def take(self) -> tuple[Lease, list[Draft]]:
        if self.cut_off:
            return self.grant, []
        drafts, self._unsent, self._sending = self._unsent, [], True
        return self.grant, drafts

    def sent(self, ok: bool, drafts: list[Draft]) -> None:
        self._sending = False
        if not ok:
            self.cut_off = True
            self._unsent[:0] = drafts
        if self._drained and (self.cut_off or not self._unsent):
            self._drained.set()

    def resume(self, grant: Lease, envelope: bytes) -> None:
        """Goes on under a new lease, and tells readers that they may have missed something."""
        self.grant, self.cut_off = grant, False
        self._unsent.insert(0, draft(envelope, Resync()))
        self.publisher.send(self)

    async def flush(self) -> None:
        """Waits until every event is in the log, or an append has failed."""
        if not self.cut_off and (self._unsent or self._sending):
            self._drained = asyncio.Event()
            await self._drained.wait()


class Channel:
    """Where one agent, the main one or a subagent, emits its events."""

    def __init__(self, writer: LogWriter, envelope: bytes) -> None:
        self._writer, self.envelope = writer, envelope
        self.first_delta_at = 0.0  # the meter sets it to 0 before each model call
        self._kind = ""  # the name of the deltas that are being joined
        self._held: list[str] = []

    def of_subagent(self, subagent_id: str) -> "Channel":
        return Channel(self._writer, with_subagent(self.envelope, subagent_id))

    def delta(self, name: str, text: str) -> None:
        if name != self._kind:
            self.release()
            self._kind, self._held = name, [text]
            self.release()  # the first delta is not held, so that the reader sees the reply begin at once
            self.first_delta_at = self.first_delta_at or time.monotonic()
        else:
            if not self._held:
                self._writer.publisher.hold(self)
            self._held.append(text)

    def release(self) -> None:
        """Sends the held deltas as one."""
        if self._held:
            self._writer.add((self._kind, self.envelope, b'{"delta":%s}' % orjson.dumps("".join(self._held))))
            self._held = []

    def emit(self, event: Record) -> None:
        self.release()
        self._kind = ""
        self._writer.add(draft(self.envelope, event))
