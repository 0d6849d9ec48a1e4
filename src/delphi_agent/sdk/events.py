"""Reading events across lost connections."""

import asyncio
import base64
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from delphi_agent.errors import Unavailable, refusal
from delphi_agent.llm.sse import EventSplitter
from delphi_agent.protocol.events import EVENT_TYPES, Event, Named
from delphi_agent.sdk.api import Api, Patience, json_content


def _parse(raw: bytes) -> Event | None:
    """None for a kind of event that only a newer server knows."""
    found = orjson.loads(raw)
    if not (kind := EVENT_TYPES.get(found["name"])):
        return None
    event: Named[Any, Any] = Named(
        found["name"],
        kind.model_validate(found["data"]),
        found["eventId"],
        found["runId"],
        found["sessionId"],
        found["subagentId"],
        found["tenantId"],
        found["userId"],
        found["timestamp"],
    )
    return event


@dataclass
class Feed:
    """A place in a stream of events. Reading can stop and start again, and misses or repeats nothing."""

    api: Api
    session_id: str | None
    run_id: str | None = None
    cursor: str | None = None
    unsent: dict[str, Any] | None = None  # the request to send, until it is known to have made a run
    key: str | None = None  # makes sending it again safe
    attachments: Sequence[str | Path | bytes] = ()  # of that request

    async def request(self) -> dict[str, Any]:
        """The request to send. Its attachments are read only now, since that may wait for a disk."""
        assert self.unsent
        if self.attachments:
            self.unsent["attachments"] = await asyncio.to_thread(
                lambda: [*map(_attachment, self.attachments)]
            )
            self.attachments = ()
        return self.unsent

    async def read(self) -> AsyncGenerator[Event, None]:
        """Reconnects until the reader stops. It ends by itself only if the cursor is at a run's end."""
        patience = Patience(self.api.connection.patience)
        while True:
            if self.unsent:
                opening = self.api.open(
                    "POST", "/api/chat/stream", None, *json_content(await self.request(), self.key)
                )
            else:
                query = {"sessionId": self.session_id, "runId": self.run_id, "lastEventId": self.cursor}
                opening = self.api.open("GET", "/api/chat/events", query)
            try:
                async with opening as response:
                    if response.status == 204:
                        return
                    splitter = EventSplitter()
                    async for chunk in response.chunks:
                        patience.reset()
                        for event in filter(None, map(_parse, splitter.feed(chunk))):
                            self._pass(event)
                            yield event
                raise Unavailable("The stream of events was cut short.")
            except Unavailable as error:
                await patience.wait(error)

    def _pass(self, event: Event) -> None:
        self.cursor = event.id or self.cursor
        if event.name == "quota_rejected":
            raise refusal(event.data.reason, event.data.message)
        not_run = event.name == "ack" or (event.name == "queue_updated" and event.data.decision != "QUEUED")
        if self.unsent and event.run_id and not not_run:
            self.unsent, self.run_id = None, event.run_id


def _attachment(image: str | Path | bytes) -> dict[str, str]:
    if isinstance(image, str):
        return {"path": image}
    return {"data": base64.b64encode(image.read_bytes() if isinstance(image, Path) else image).decode()}
