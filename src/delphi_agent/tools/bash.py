"""The `bash` tool."""

import asyncio
from collections.abc import Mapping, Sequence

from delphi_agent.agent.tools import Arguments, Category, Interrupted, Output, Tool, ToolError
from delphi_agent.sandbox.base import SandboxError
from delphi_agent.tools.capture import Capture
from delphi_agent.tools.context import ToolContext
from delphi_agent.tools.output import MAX_BYTES, MAX_LINES

DEFAULT_TIMEOUT_SECONDS = 600
MAX_TIMEOUT_SECONDS = 86_400
MAX_COMMAND_BYTES = 1 << 20
# The kernel takes 128 KB in one argument, so a longer command travels in pieces that the shell joins.
PIECE = 30_000  # characters, of up to four bytes
JOIN_PIECES = 'printf -v BASH_EXECUTION_STRING %s "$@"; set --; eval -- "$BASH_EXECUTION_STRING"'


async def run_command(
    context: ToolContext, argv: Sequence[str], timeout_seconds: float, env: Mapping[str, str] | None = None
) -> Output:
    """Runs a program in the run's sandbox. A failure or a time-out is an error that keeps the output."""
    environment = context.environment
    sandbox = await environment.sandbox(on_wait=context.update)
    assert environment.outputs
    capture = Capture(context.update, environment.outputs)
    try:
        async with asyncio.timeout(min(timeout_seconds, MAX_TIMEOUT_SECONDS)):
            status = await sandbox.run(argv, capture.add, env)
        failure = f"Command exited with code {status}" if status else None
    except TimeoutError:
        failure = f"Command timed out after {timeout_seconds:g} seconds"
    except SandboxError as error:
        failure = str(error)
    except asyncio.CancelledError as cancelled:
        raise cancelled from Interrupted(await capture.finish())
    finally:
        capture.stop_updates()
    text = await capture.finish()
    if failure:
        return Output(f"{text.rstrip()}\n\n{failure}".lstrip("\n"), is_error=True)
    return Output(text or "(no output)")


async def _bash(arguments: Arguments, context: ToolContext) -> Output:
    command: str = arguments["command"]
    if len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise ToolError("The command is longer than 1 MB. Write it to a file in parts, and run the file.")
    argv = ["bash", "-c", "--", command]
    if len(command) > PIECE:
        pieces = (command[start : start + PIECE] for start in range(0, len(command), PIECE))
        argv = ["bash", "-c", JOIN_PIECES, "bash", *pieces]
    return await run_command(context, argv, arguments.get("timeout", DEFAULT_TIMEOUT_SECONDS))


BASH: Tool[ToolContext] = Tool(
    name="bash",
    description=(
        "Run a command in a fresh bash shell in /workspace, with no input. Gives stdout and stderr together, "
        f"cut to the last {MAX_LINES} lines or {MAX_BYTES // 1024} KB; longer output is saved to a file. "
        "Files in /workspace are kept. /tmp and background processes last until you finish your answer."
    ),
    parameters={
        "type": "object",
        "properties": {
            "command": {"type": "string"},
            "timeout": {
                "type": "number",
                "exclusiveMinimum": 0,
                "description": f"Seconds (default {DEFAULT_TIMEOUT_SECONDS})",
            },
        },
        "required": ["command"],
    },
    run=_bash,
    category=Category.EXECUTABLE,
    changes_files=True,
    repeatable=True,
)
