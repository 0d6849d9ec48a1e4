"""Typed events, and reading them across lost connections."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import orjson

from delphi_agent.errors import Unavailable, refusal
from delphi_agent.llm.sse import EventSplitter
from delphi_agent.protocol import events as types
from delphi_agent.protocol.runs import SubagentState
from delphi_agent.sdk.api import Api, Patience, json_content

N = TypeVar("N")
D = TypeVar("D")


@dataclass(slots=True)
class Named(Generic[N, D]):
    name: N
    data: D
    id: str | None  # a cursor; None for what is said to this caller alone
    run_id: str | None
    session_id: str
    subagent_id: str | None  # None for the main agent
    tenant: str
    user: str
    timestamp: str


# Comparing `event.name` tells a type checker what `event.data` is.
Event = (
    Named[Literal["run_started"], types.RunStarted]
    | Named[Literal["run_resumed"], types.RunResumed]
    | Named[Literal["queue_updated"], types.QueueUpdated]
    | Named[Literal["message_start"], types.MessageStart]
    | Named[Literal["message_delta"], types.Delta]
    | Named[Literal["thinking_delta"], types.Delta]
    | Named[Literal["message_end"], types.MessageEnd]
    | Named[Literal["tool_started"], types.ToolStarted]
    | Named[Literal["tool_updated"], types.ToolUpdated]
    | Named[Literal["tool_completed"], types.ToolCompleted]
    | Named[Literal["plan_updated"], types.PlanUpdated]
    | Named[Literal["subagent_started"], SubagentState]
    | Named[Literal["subagent_completed"], SubagentState]
    | Named[Literal["subagent_failed"], SubagentState]
    | Named[Literal["retrying"], types.Retrying]
    | Named[Literal["compacted"], types.Compacted]
    | Named[Literal["input_required"], types.InputRequired]
    | Named[Literal["resync"], types.Resync]
    | Named[Literal["run_completed"], types.RunCompleted]
    | Named[Literal["run_failed"], types.RunFailed]
    | Named[Literal["quota_rejected"], types.QuotaRejected]
    | Named[Literal["ack"], types.Ack]
)


def _parse(raw: bytes) -> Event | None:
    """None for a kind of event that only a newer server knows."""
    found = orjson.loads(raw)
    if not (kind := types.EVENT_TYPES.get(found["name"])):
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

    async def read(self) -> AsyncGenerator[Event, None]:
        """Reconnects until the reader stops. It ends by itself only if the cursor is at a run's end."""
        patience = Patience(self.api.connection.patience)
        while True:
            if self.unsent:
                opening = self.api.open(
                    "POST", "/api/chat/stream", None, *json_content(self.unsent, self.key)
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
