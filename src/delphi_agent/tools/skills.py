"""The `skill` tool, and a tool for each executable skill."""

from collections.abc import Mapping
from difflib import get_close_matches

import orjson

from delphi_agent.agent.tools import Arguments, Category, Output, Tool, ToolError, legal_name
from delphi_agent.capacity.file_work import in_thread
from delphi_agent.catalog.skills import Skill
from delphi_agent.tools.bash import run_command
from delphi_agent.tools.context import ToolContext
from delphi_agent.tools.output import head

MAX_ARGUMENT_BYTES = 120 << 10  # Linux allows one argument or variable 128 KB
INPUT = {"type": "string", "description": "Free-form input for the skill"}


def skill_tools(skills: Mapping[str, Skill]) -> list[Tool[ToolContext]]:
    """The tools that these skills bring, in a stable order."""
    offered = [skill for skill in skills.values() if not skill.disable_model_invocation]
    loader = [SKILL] if any(skill.content or not skill.command for skill in offered) else []
    return loader + [_executable(skill) for skill in offered if skill.command]


def _tool_name(skill: Skill) -> str:
    return legal_name(f"skill_{skill.name}")


async def _load(arguments: Arguments, context: ToolContext) -> Output:
    name, skills = arguments["name"], context.skills
    skill = skills.get(name)
    if not skill or skill.disable_model_invocation:
        names = [other.name for other in skills.values() if not other.disable_model_invocation]
        close = await in_thread(lambda: get_close_matches(name[:100].lower(), names, n=5, cutoff=0))
        nearest = ", ".join(close) or "none"
        raise ToolError(f"There is no skill named {name[:100]!r}. The nearest names: {nearest}.")
    text, cut = head(skill.instructions())
    if cut:
        text += f"\n\n[Cut short. Read the rest in {skill.location}/SKILL.md.]"
    if skill.command:
        text += f"\n\nRun this skill with the tool {_tool_name(skill)}."
    return Output(text, pin=f"skill:{name}")


def _executable(skill: Skill) -> Tool[ToolContext]:
    async def run(arguments: Arguments, context: ToolContext) -> Output:
        encoded = orjson.dumps(arguments)
        if len(encoded) > MAX_ARGUMENT_BYTES:
            raise ToolError(
                f"The arguments are over {MAX_ARGUMENT_BYTES >> 10} KB. Pass large data in a file."
            )
        argv = list(skill.command)
        if (given := arguments.get("input")) is not None:
            argv.append(given if isinstance(given, str) else orjson.dumps(given).decode())
            if "\0" in argv[-1]:
                raise ToolError("The input may not contain a NUL character.")
        env = {"PI_SKILL_ARGS_JSON": encoded.decode(), "PI_SKILL_DIR": skill.location}
        return await run_command(context, argv, skill.timeout_ms / 1000, env)

    schema = skill.args_schema or {}
    properties = dict(schema.get("properties", {}))
    properties.setdefault("input", INPUT)
    return Tool(
        name=_tool_name(skill),
        description=skill.summary,
        parameters={**schema, "type": "object", "properties": properties},
        run=run,
        category=Category.EXECUTABLE,
        changes_files=True,
        repeatable=True,
    )


SKILL = Tool[ToolContext](
    name="skill",
    description="Load the instructions of one of the available skills. They stay loaded for the session.",
    parameters={"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
    run=_load,
    category=Category.INSTRUCTIONAL,
    parallel=True,
    repeatable=True,
)
