"""What the samples share: the --offline switch, a throw-away runtime, and printing a run."""

import argparse
import asyncio
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from delphi_agent import ConfigError, Delphi, DelphiError, Result, Run, ScriptedModel
from delphi_agent.cli.render import arguments, plain
from delphi_agent.llm.messages import ToolResult
from delphi_agent.llm.provider import Request
from delphi_agent.llm.scripted import Step, current_turn

T = TypeVar("T")
Line = Step | Callable[[list[ToolResult]], Step | str]

LABEL = "OFFLINE: a script stands in for the model. Its tool calls and their results are real."


def script(lines: Mapping[str, Sequence[Line]]) -> ScriptedModel:
    """The replies to each prompt. A function makes its reply from the tool results so far."""

    def reply(request: Request) -> Step | str:
        prompt = next(message.text for message in reversed(request.messages) if message.role == "user")
        if prompt not in lines:
            return f"{LABEL} It knows only these prompts:\n\n" + "\n".join(f"- {known}" for known in lines)
        turn = current_turn(request)
        line = lines[prompt][sum(message.role == "assistant" for message in turn)]
        return line([message for message in turn if message.role == "tool"]) if callable(line) else line

    return ScriptedModel(reply, record=False, name="Offline script (no real model)")


def quote_result(results: list[ToolResult]) -> str:
    return results[-1].text.strip()


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--offline", action="store_true", help="use a script in place of a model")
    return options


def start(main: Callable[[Any], Awaitable[None]], options: argparse.ArgumentParser) -> None:
    async def begin() -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # so that Ctrl-C also ends an input()
        args = options.parse_args()
        if args.offline:
            print(LABEL, flush=True)
        await main(args)

    try:
        asyncio.run(begin())
    except KeyboardInterrupt:
        sys.exit(130)
    except (DelphiError, ConfigError, OSError) as error:
        hint = " Or add --offline." if "API key" in str(error) else ""
        sys.exit(f"{error}{hint}")


@asynccontextmanager
async def runtime(offline: ScriptedModel | None, **options: Any) -> AsyncIterator[Delphi]:
    with TemporaryDirectory() as folder:
        async with Delphi(data_dir=folder, model=offline, **options) as delphi:
            yield delphi


async def show(run: Run[T]) -> Result[T]:
    """Prints the conversation as it happens."""
    async for event in run:
        if event.name == "message_end" and event.data.text:
            who = f"{event.tenant}/{event.user}" if event.data.role == "user" else "agent"
            print(plain(f"{who}: {event.data.text}"))
        elif event.name == "tool_started":
            print(plain(f"  [{event.data.tool_name}] {arguments(event.data.args)[:100]}"))
    print()
    return await run.result()
