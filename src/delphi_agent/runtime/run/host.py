"""The loop's hosts within a run: one for the main agent, and one for each subagent."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from delphi_agent.agent.context import Step
from delphi_agent.agent.tools import Output, Tool, ToolError
from delphi_agent.agent.turn import Stop
from delphi_agent.llm.messages import Text, ToolCall, ToolResult, Usage, UserMessage
from delphi_agent.protocol.runs import Answer
from delphi_agent.runtime.events.publisher import Channel
from delphi_agent.runtime.run import approvals as inputs
from delphi_agent.runtime.run import typed_output as structured
from delphi_agent.runtime.run.recorder import RecordingHost
from delphi_agent.runtime.sessions.branches import Branch
from delphi_agent.runtime.sessions.entries import add_at_head, add_entry
from delphi_agent.store.records import Entry, Session
from delphi_agent.tasks import uninterrupted
from delphi_agent.telemetry import metrics, tracing
from delphi_agent.tools.environment import Environment
from delphi_agent.tools.policy import ORCHESTRATOR, OUTCOME_UNKNOWN, ClientSideTool, pipeline
from delphi_agent.tools.subagents import SubagentContext
from delphi_agent.workspace.tree import Snapshot
from delphi_agent.workspace.working_copy import SnapshotError, WorkspaceFull

if TYPE_CHECKING:
    from delphi_agent.runtime.run.runner import Runner


class ToolHost(RecordingHost):
    """Runs calls under policy, and commits each result together with the files that it left."""

    def __init__(
        self, run: "Runner", role: str, channel: Channel, branch: Branch, environment: Environment
    ) -> None:
        super().__init__(run.owner, run.caller, channel, branch)
        self.run, self.setup, self.environment = run, run.setup, environment
        self.tools = self.setup.tools
        self.policy = self.setup.policy(role)
        self.offered = self.setup.offered(self.policy)
        self.in_doubt: set[str] = set()  # calls that may have been under way when the last owner died
        self._handle = pipeline(
            self.tool_for, self.policy, self.answer_to, lambda call: call.id in self.in_doubt, self._report
        )
        self._changing = False
        self._snapshot: Snapshot | None = None

    def answer_to(self, call: ToolCall) -> Answer | None:
        return None

    async def before_model_call(self) -> None:
        limit = self.setup.profile.agent.limits.max_tokens
        if limit and self.run.usage.total >= limit:
            raise Stop("QUOTA_REJECTED", f"The run has used its agent's limit of {limit} tokens.")
        await super().before_model_call()

    def add_usage(self, usage: Usage) -> None:
        self.run.usage += usage

    async def execute(self, call: ToolCall) -> Output:
        run = self.run

        def update(partial: str) -> None:
            if call.id in self.running:
                self.emit("tool_updated", {"toolCallId": call.id, "toolName": call.name, "partial": partial})

        context = SubagentContext(
            tenant=self.caller.tenant,
            user=self.caller.user,
            session_id=self.owner.session.id,
            run_id=run.id,
            call_id=call.id,
            environment=self.environment,
            skills=self.setup.skills,
            images=self.setup.profile.model.images,
            update=update,
            subagents=run.subagents,
        )
        with tracing.tool_span(call.name, call.id) as span:
            try:
                output = await self._handle(call, context)
            except SnapshotError as error:  # the files could not be restored, so no other call would work
                run.stop(Stop("WORKSPACE_SNAPSHOT_FAILED", str(error)))
                output = Output(str(error), is_error=True)
            span.finish(output.is_error)
        return output

    def _report(self, call: ToolCall, outcome: str, seconds: float) -> None:
        ledger, run = self.node.ledger, self.run
        details = {"runId": run.id, "toolName": call.name[:128], "role": self.policy.role, "outcome": outcome}
        ledger.audit(
            self.caller, self.owner.session.id, "tool_call", durationMs=int(seconds * 1000), **details
        )
        ledger.count(self.caller, self.setup.profile.model, tool_calls=1)
        # A name that a model or a caller made up would be a series for ever.
        known = call.name in self.tools and not isinstance(self.tools[call.name], ClientSideTool)
        label = call.name if known else "other"
        metrics.TOOL_SECONDS.labels(label, outcome).observe(seconds)

    def guard(self, call: ToolCall) -> AbstractAsyncContextManager[Any]:
        tool = self.tools.get(call.name)
        shared = self.environment is self.run.environment
        return self._changing_files() if tool and tool.changes_files and shared else nullcontext()

    @asynccontextmanager
    async def _changing_files(self) -> AsyncIterator[None]:
        # Held until the commit, so that no snapshot catches another agent's half-finished command.
        async with self.environment.workspace.lock:
            self._changing = True
            try:
                yield
            finally:
                self._changing, self._snapshot = False, None

    async def _commit(self, step: Step) -> Sequence[Entry]:
        if self._changing and step.role == "tool" and not self.owner.fenced:
            step = await self._store_files(step)
        return await super()._commit(step)

    async def _store_files(self, result: ToolResult) -> ToolResult:
        try:
            self._snapshot = await self.environment.snapshot()
            return result
        except WorkspaceFull as error:
            await self.environment.stop()
            await self.environment.workspace.revert()
            note = f"{error} The changes of this call were undone."
        except SnapshotError as error:
            self.run.stop(Stop("WORKSPACE_SNAPSHOT_FAILED", str(error)))
            note = "The changes of this call could not be stored, so they may be lost."
        return result.model_copy(
            update={"content": [Text(text=f"{result.text}\n\n{note}")], "is_error": True}
        )

    def entry_for(self, session: Session, step: Step) -> Entry:
        self.run.save_progress(session)
        fields = self.branch.fields_for(step)
        if self._snapshot:
            session.snapshot, fields["files"] = self._snapshot
        return self.attach(session, run_id=self.run.id, **fields)

    def attach(self, session: Session, **fields: Any) -> Entry:
        return add_at_head(session, **fields)


class MainHost(ToolHost):
    def __init__(self, run: "Runner", branch: Branch) -> None:
        super().__init__(run, ORCHESTRATOR, run.channel, branch, run.environment)
        self.turns = run.state.turns
        self.output: Any = None
        self._corrections = 0

    def entry_for(self, session: Session, step: Step) -> Entry:
        if step.role == "assistant" and session.active:
            session.active.answers, self.in_doubt = {}, set()  # a later call may reuse an id
        return super().entry_for(session, step)

    def tool_for(self, call: ToolCall) -> Tool[Any]:
        if call.id in self.in_doubt and call.name not in self.tools:  # its MCP server is down, say
            raise ToolError(OUTCOME_UNKNOWN)
        return super().tool_for(call)

    async def take_steering(self) -> None:
        def consume(session: Session) -> list[Entry]:
            steers, session.steers = session.steers, []
            return [self.entry_for(session, steer) for steer in steers]

        if self.owner.session.steers:
            await uninterrupted(self.owner.commit(consume), then=self.on_committed)

    async def before_finishing(self) -> None:
        schema, reply = self.run.input.output_schema, self.context.last()
        if schema is None or reply is None:
            return
        try:
            self.output = structured.parse(schema, reply.text)
        except ValueError as error:
            if self._corrections == structured.MOST_CORRECTIONS:
                raise Stop("OUTPUT_INVALID", f"The answer does not match outputSchema: {error}") from None
            self._corrections += 1
            await self.record(UserMessage.of(structured.correction(str(error))))

    def answer_to(self, call: ToolCall) -> Answer | None:
        return self.run.state.answers.get(call.id)

    async def before_calls(self, calls: Sequence[ToolCall]) -> None:
        if requests := inputs.needed(calls, self.tools, self.policy, self.run.state.answers):
            await self.run.subagents.wait_for_all()  # a waiting run holds no worker
            raise inputs.InputNeeded(requests)


class SubagentHost(ToolHost):
    """Its entries form a tree of their own within the session, and never move the head."""

    def __init__(self, run: "Runner", id: str, role: str, channel: Channel, environment: Environment) -> None:
        super().__init__(run, role, channel, Branch(), environment)
        self._id = id

    def attach(self, session: Session, **fields: Any) -> Entry:
        return add_entry(session, self.branch.head, subagent_id=self._id, **fields)
