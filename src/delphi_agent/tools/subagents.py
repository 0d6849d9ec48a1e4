"""The tools with which the main agent runs others."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from delphi_agent.agent.tools import Arguments, Category, Output, Tool
from delphi_agent.protocol.runs import SubagentState
from delphi_agent.tools.context import ToolContext
from delphi_agent.tools.policy import ORCHESTRATOR, ROLES


class Subagents(Protocol):
    """A run's subagents. Each method raises ToolError for what the model got wrong."""

    async def spawn(self, role: str, task: str, ephemeral: bool, seconds: float) -> SubagentState: ...

    async def status(self, subagent_id: str) -> SubagentState: ...

    async def result(self, subagent_id: str) -> SubagentState: ...

    async def abort(self, subagent_id: str) -> SubagentState: ...


@dataclass(slots=True)
class SubagentContext(ToolContext):
    """A tool's context, with the run's subagents added for the `subagent_*` tools."""

    subagents: Subagents


def _output(state: SubagentState) -> Output:
    return Output(state.model_dump_json(exclude_none=True))


async def _spawn(args: Arguments, context: SubagentContext) -> Output:
    task = f"{args['task']}\n\nContext:\n{args['context']}" if args.get("context") else args["task"]
    ephemeral = args.get("workspaceScope") == "ephemeral"
    state = await context.subagents.spawn(args["role"], task, ephemeral, args.get("maxDurationSeconds", 300))
    return _output(await context.subagents.result(state.subagent_id) if args.get("mode") == "sync" else state)


def _any_case(args: Arguments) -> Arguments:
    cases = {"role": str.upper, "mode": str.lower, "workspaceScope": str.lower}
    return {key: cases[key](v) if key in cases and isinstance(v, str) else v for key, v in args.items()}


_SPAWN = Tool(
    "subagent_spawn",
    "Start a subagent on a task. It sees only the task and the context, and it is stopped when you finish. "
    "A REVIEWER reads files; a PLANNER or RESEARCHER also uses skills; a TESTER also runs commands; a CODER "
    "also edits files. At most 8 run at once.",
    {
        "type": "object",
        "properties": {
            "role": {"type": "string", "enum": [role for role in ROLES if role != ORCHESTRATOR]},
            "task": {"type": "string", "pattern": r"\S"},
            "context": {"type": "string"},
            "mode": {"type": "string", "enum": ["async", "sync"], "description": "sync waits for its end"},
            "workspaceScope": {
                "type": "string",
                "enum": ["session", "ephemeral"],
                "description": "ephemeral works on a copy of the files, which is thrown away",
            },
            "maxDurationSeconds": {"type": "number", "exclusiveMinimum": 0, "description": "Default 300"},
        },
        "required": ["role", "task"],
    },
    _spawn,
    Category.ORCHESTRATION,
    parallel=True,
    prepare=_any_case,
)


def _by_id(
    name: str, description: str, act: Callable[[Subagents, str], Awaitable[SubagentState]]
) -> Tool[Any]:
    async def run(args: Arguments, context: SubagentContext) -> Output:
        return _output(await act(context.subagents, args["subagentId"]))

    schema = {"type": "object", "properties": {"subagentId": {"type": "string"}}, "required": ["subagentId"]}
    return Tool(name, description, schema, run, Category.ORCHESTRATION, parallel=True, repeatable=True)


SUBAGENT_TOOLS = [
    _SPAWN,
    _by_id(
        "subagent_status",
        "See how a subagent stands, without waiting.",
        lambda subagents, id: subagents.status(id),
    ),
    _by_id(
        "subagent_result",
        "Wait for a subagent's end, and get its summary.",
        lambda subagents, id: subagents.result(id),
    ),
    _by_id("subagent_abort", "Stop a subagent.", lambda subagents, id: subagents.abort(id)),
]
