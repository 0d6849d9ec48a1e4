"""One chat request on its way through the runtime."""

from dataclasses import dataclass
from typing import Any

from delphi_agent.coordination.base import Event
from delphi_agent.data import Record
from delphi_agent.protocol.events import Ack
from delphi_agent.protocol.requests import ChatRequest
from delphi_agent.runtime.events import frames
from delphi_agent.runtime.events.readers import Follower, Readers
from delphi_agent.runtime.events.streams import DirectStream, Stream
from delphi_agent.runtime.sessions.repository import Sessions
from delphi_agent.runtime.sessions.update import Update
from delphi_agent.store.records import RunInput, Session
from delphi_agent.tenancy.identity import Caller
from delphi_agent.tenancy.quotas import Quotas
from delphi_agent.tenancy.tenants import TenantConfig

REMEMBERED_COMMANDS = 50

# What a command answers, in a form that can be stored for a repeat. Usually it is the data of its `ack`. The
# `respond` that lets a run go on streams that run instead, and has its `runId` and the log's `cursor`.
Outcome = dict[str, Any]


@dataclass
class CommandContext:
    """A request, who sent it, and the ways to answer it."""

    caller: Caller
    tenant: TenantConfig
    request: ChatRequest
    readers: Readers
    id: str  # the id of its run, if it makes one; a repeat under an Idempotency-Key gets the first one's
    session_id: str
    keyed: bool = False  # whether it has an Idempotency-Key
    first_sent_at: int | None = None  # set if it is a repeat
    input: RunInput | None = None  # kept between attempts, since images are slow to prepare
    _counted: bool = False

    def id_for(self, kind: str) -> str:
        """The id of a steer or a fork that this request makes. A repeat arrives at the same id."""
        return kind + self.id.removeprefix("run")

    async def check_quota(self, quotas: Quotas) -> None:
        """However many attempts the request takes, it counts once against the rate limit."""
        await quotas.check_tokens(self.caller.tenant)
        await quotas.storage.check(self.caller.tenant)
        if not self._counted:
            self._counted = True
            await quotas.count_request(self.caller.tenant)

    def audit_command(self, update: Update, command: str, **details: Any) -> None:
        update.audit(self.caller, "command", command=command, **details)

    def remember(self, session: Session, outcome: Outcome) -> None:
        """Keeps the outcome in the session, so that it is stored together with the command's effect."""
        if self.keyed:
            replies = [*session.idempotent_replies.items(), (self.id, outcome)]
            session.idempotent_replies = dict(replies[-REMEMBERED_COMMANDS:])

    def earlier_outcome(self, session: Session) -> Outcome | None:
        """Set if this is a repeat of a command that took effect."""
        return session.idempotent_replies.get(self.id)

    async def earlier_answer(self, sessions: Sessions) -> Stream | None:
        """Answers a repeat without taking the lock, since the session may be busy by now."""
        if self.first_sent_at:
            session = await sessions.find(self.caller, self.session_id)
            if outcome := self.earlier_outcome(session):
                return self.answer(session, outcome)
        return None

    def answer(self, session: Session, outcome: Outcome) -> Stream:
        if "cursor" in outcome:
            return self.follow(session, outcome["runId"], outcome["cursor"], midway=True)
        return DirectStream([self.ack(outcome)])

    def follow(self, session: Session, run_id: str, cursor: int, **how: Any) -> Follower:
        command = self.request.command or "prompt"
        return Follower(self.readers, session, self.caller.user, run_id, cursor, command=command, **how)

    def ack(self, outcome: Outcome) -> Event:
        command = self.request.command or self.request.queue_mode.lower()
        run_id = outcome.get("runId") or outcome.get("activeRunId")
        return self.unlogged_event(Ack(command=command, **outcome), run_id)

    def unlogged_event(self, event: Record, run_id: str | None = None) -> Event:
        envelope = frames.envelope_of(self.caller.tenant, self.caller.user, self.session_id, run_id)
        return frames.unlogged_event(envelope, event)
