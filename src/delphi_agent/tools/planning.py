"""The `task_planning` tool. The plan lives in its newest result, so it follows forks and navigation."""

import re
from contextlib import suppress
from typing import Any

from delphi_agent.agent.tools import Arguments, Category, Output, Tool
from delphi_agent.llm.model_json import parse_model_json
from delphi_agent.tools.context import ToolContext

MAX_STEPS = 100
# Each status, and the other words that models use for it.
STATUSES = {
    "pending": ("", "todo", "notstarted", "open", "planned", "new", "waiting"),
    "in_progress": ("inprogress", "doing", "active", "running", "started", "current", "working", "wip"),
    "completed": ("complete", "done", "finished", "success", "succeeded"),
    "blocked": ("stuck", "onhold"),
    "failed": ("error", "failure"),
    "skipped": ("cancelled", "canceled", "dropped"),
}
_MEANING = {word: status for status, words in STATUSES.items() for word in (status, *words)}


def _prepare(arguments: Arguments) -> Arguments:
    steps = arguments.get("steps")
    if isinstance(steps, str):
        with suppress(ValueError):
            steps = parse_model_json(steps)
    if steps is None:
        return arguments
    steps = steps if isinstance(steps, list) else [steps]
    # One step too many is enough for validation to refuse them.
    return {**arguments, "steps": [_mend(step) for step in steps[: MAX_STEPS + 1]]}


def _mend(step: Any) -> Any:
    if isinstance(step, str):
        step = {"title": step}
    if not isinstance(step, dict):
        return step
    status = step.get("status") or ""
    return {**step, "status": _MEANING.get(re.sub(r"[\s_-]", "", str(status).lower()), status)}


async def _plan(arguments: Arguments, context: ToolContext) -> Output:
    task = arguments.get("task", "")
    steps = [{"title": step["title"], "status": step.get("status", "pending")} for step in arguments["steps"]]
    lines = [f"{number}. [{step['status']}] {step['title']}" for number, step in enumerate(steps, 1)]
    text = "\n".join([f"Plan: {task}".rstrip(), *lines])
    return Output(text, details={"plan": {"task": task, "steps": steps}}, pin="plan")


TASK_PLANNING = Tool[ToolContext](
    name="task_planning",
    description=(
        "Record the plan for a job of several steps, and update it as you go. "
        "Each call replaces the whole plan. The user sees it."
    ),
    parameters={
        "type": "object",
        "properties": {
            "task": {"type": "string", "maxLength": 2000, "description": "The goal"},
            "steps": {
                "type": "array",
                "maxItems": MAX_STEPS,
                "items": {
                    "type": "object",
                    "properties": {
                        "title": {"type": "string", "maxLength": 500},
                        "status": {"type": "string", "enum": list(STATUSES)},
                    },
                    "required": ["title"],
                },
            },
        },
        "required": ["steps"],
    },
    run=_plan,
    category=Category.ORCHESTRATION,
    repeatable=True,
    prepare=_prepare,
)
