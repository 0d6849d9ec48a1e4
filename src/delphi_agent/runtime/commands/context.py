"""One chat request on its way through the runtime."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from delphi_agent.coordination.base import Event
from delphi_agent.errors import RateLimited, Unavailable
from delphi_agent.protocol.requests import ChatRequest
from delphi_agent.runtime.events import frames as events
from delphi_agent.runtime.events.streams import DirectStream, Follower, Stream
from delphi_agent.runtime.node import Node
from delphi_agent.store.base import Write
from delphi_agent.store.records import Run, Session
from delphi_agent.telemetry import metrics
from delphi_agent.tenancy.identity import Caller

REMEMBERED_COMMANDS = 50
Outcome = dict[str, Any]  # of a command: its ack's data, or the runId and cursor from which it streams


@dataclass
class CommandContext:
    node: Node
    caller: Caller
    request: ChatRequest
    id: str  # of the run, if it makes one; a repeat under an Idempotency-Key has the same
    session_id: str
    keyed: bool = False  # it has an Idempotency-Key
    repeat: bool = False
    _counted: bool = False

    def audit(self, action: str, **details: Any) -> None:
        self.node.ledger.audit(self.caller, self.session_id, action, **details)

    async def over_quota(self) -> DirectStream | None:
        """Checks the daily tokens, then counts the request against the rate limit, once."""
        if message := await self.node.daily_limit_reached(self.caller.tenant):
            return self.refuse("DAILY_TOKENS", message)
        if self._counted:
            return None
        self._counted, limit = True, self.node.settings.quota(self.caller.tenant).rpm
        if wait := await self.node.coordinator.throttle(self.caller.tenant, limit):
            self._note_refusal("RATE_LIMIT")
            error = RateLimited(f"The tenant may start {limit} runs a minute. Try again in {wait:.0f} s.")
            error.retry_after = int(wait) + 1
            raise error
        return None

    def refuse(self, reason: str, message: str) -> DirectStream:
        self._note_refusal(reason)
        return DirectStream([self.say("quota_rejected", {"reason": reason, "message": message})])

    def _note_refusal(self, reason: str) -> None:
        self.audit("refused", reason=reason)
        metrics.REFUSALS.labels(reason).inc()

    def say(self, name: str, data: dict[str, Any], run_id: str | None = None) -> Event:
        return events.unlogged_event(
            name, events.envelope_of(self.caller.tenant, self.caller.user, self.session_id, run_id), data
        )

    def ack(self, outcome: Outcome) -> Event:
        command = self.request.command or self.request.queue_mode.lower()
        return self.say(
            "ack", {"command": command, **outcome}, outcome.get("runId") or outcome.get("activeRunId")
        )

    def follow(self, session: Session, run_id: str, cursor: int, **how: Any) -> Follower:
        command = self.request.command or "prompt"
        return Follower(self.node.readers, session, self.caller.user, run_id, cursor, command=command, **how)

    def answer(self, session: Session, outcome: Outcome) -> Stream:
        if "cursor" in outcome:
            return self.follow(session, outcome["runId"], outcome["cursor"], midway=True)
        return DirectStream([self.ack(outcome)])

    def answer_again(self, session: Session) -> Stream | None:
        """The first answer, if this is a retry of a command that took effect."""
        return (
            self.answer(session, session.idempotent_replies[self.id])
            if self.id in session.idempotent_replies
            else None
        )

    def remember(self, session: Session, outcome: Outcome) -> None:
        if self.keyed:
            session.idempotent_replies = dict(
                [*session.idempotent_replies.items(), (self.id, outcome)][-REMEMBERED_COMMANDS:]
            )

    async def commit(self, session: Session, *runs: Run) -> bool:
        """Stores a change that needs no lease, and tells the owner. False if the session has changed."""
        if not await self.node.ledger.commit(Write(session, new_runs=runs)):
            return False
        if owner := self.node.owners.get(session.lease_name):
            self.node.background.spawn(owner.refresh())
        elif session.active and session.active.status == "RUNNING":
            self.node.background.spawn(self._tell(session.active.node_id, session.lease_name))
        return True

    async def _tell(self, node_id: str | None, name: str) -> None:
        with suppress(Unavailable):  # the owner polls too
            await self.node.coordinator.signal(node_id, "session", name)
