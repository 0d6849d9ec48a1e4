"""The loop's host for a stored conversation: it commits each step before saying it, and meters calls."""

import time
from collections.abc import Sequence

from delphi_agent.agent.context import Step
from delphi_agent.agent.host import Host, events_of
from delphi_agent.agent.tokens import estimate
from delphi_agent.agent.turn import Stop
from delphi_agent.llm.messages import Usage
from delphi_agent.llm.provider import Provider, Request
from delphi_agent.llm.reply import Reply
from delphi_agent.runtime.events.publisher import Channel
from delphi_agent.runtime.sessions.branches import Branch
from delphi_agent.runtime.sessions.entries import add_at_head, step_of
from delphi_agent.runtime.sessions.lease import SessionLease
from delphi_agent.store.records import Entry, Session
from delphi_agent.tasks import uninterrupted
from delphi_agent.telemetry import metrics, tracing
from delphi_agent.tenancy.identity import Caller

SUBAGENT_EVENTS = {
    "RUNNING": "subagent_started",
    "COMPLETED": "subagent_completed",
    "FAILED": "subagent_failed",
    "ABORTED": "subagent_failed",
}


def announce(channel: Channel, entry: Entry) -> None:
    if step := step_of(entry):
        for name, data in events_of(step):
            data["entryId"] = entry.id
            if name == "tool_completed":
                data["files"] = entry.files
            channel.emit(name, data)
    elif state := entry.subagent:
        channel.emit(
            SUBAGENT_EVENTS[state.status], {**state.model_dump(exclude_none=True), "entryId": entry.id}
        )


class RecordingHost(Host):
    def __init__(self, owner: SessionLease, caller: Caller, channel: Channel, branch: Branch) -> None:
        super().__init__(on_event=channel.emit, context=branch.context)
        self.on_delta = channel.delta
        self.owner, self.node, self.caller, self.channel, self.branch = (
            owner,
            owner.node,
            caller,
            channel,
            branch,
        )

    async def record(self, step: Step) -> None:
        # Said from this task, its events leave in one write with those of whatever comes next.
        await uninterrupted(self._commit(step), then=self.on_committed)

    async def _commit(self, step: Step) -> Sequence[Entry]:
        return await self.owner.commit(lambda session: [self.entry_for(session, step)])

    def entry_for(self, session: Session, step: Step) -> Entry:
        return add_at_head(session, **self.branch.fields_for(step))

    def on_committed(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.branch.add(entry)
            announce(self.channel, entry)

    async def before_model_call(self) -> None:
        if message := await self.node.daily_limit_reached(self.caller.tenant):
            raise Stop("QUOTA_REJECTED", message)

    async def stream(self, provider: Provider, request: Request, reply: Reply) -> None:
        began, self.channel.first_delta_at = time.monotonic(), 0
        with tracing.model_span(request.model) as span:
            whole = False
            try:
                await provider.stream(request, reply)
                whole = True
            finally:
                if span.recording:
                    span.finish(reply.message())
                self._meter(request, reply, began, whole)

    def _meter(self, request: Request, reply: Reply, began: float, whole: bool) -> None:
        model, usage = request.model, reply.usage
        # Providers report usage at the end, so without this an abort would make a reply free.
        if not (whole and usage.total) and (message := reply.message()).content:
            usage = usage.model_copy()
            usage.input_tokens = usage.input_tokens or sum(map(estimate, request.messages))
            usage.output_tokens = max(usage.output_tokens, estimate(message))
        self.add_usage(usage)
        self.node.ledger.spend(self.caller, model, usage)
        metrics.TOKENS.labels(model.id, "input").inc(usage.input_tokens)
        metrics.TOKENS.labels(model.id, "output").inc(usage.output_tokens)
        if first := self.channel.first_delta_at:
            metrics.FIRST_TOKEN_SECONDS.labels(model.id).observe(first - began)

    def add_usage(self, usage: Usage) -> None:
        """Told the usage of each model call."""
