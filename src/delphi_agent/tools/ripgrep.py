"""Runs ripgrep over a folder that the model may see."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path, PurePosixPath

from delphi_agent.agent.tools import ToolError
from delphi_agent.sandbox.base import Sandbox, SandboxError, SandboxSpec
from delphi_agent.sandbox.host import HostBackend
from delphi_agent.tools.environment import Environment
from delphi_agent.tools.paths import Location, open_file, open_folder

TIMEOUT_SECONDS = 30
# $1 is the folder to start in, and $2 holds the rules that stand for the glob.
SCRIPT = 'ulimit -d 1048576 2>/dev/null; cd -- "$1" && exec rg --ignore-file=/dev/stdin "${@:3}" <<<"$2"'
OPTIONS = (
    *("--no-config", "--no-messages", "--no-ignore-global", "--no-require-git", "--hidden", "--glob=!.git"),
    *("--sort=path", "--null", "--line-buffered", "--no-mmap"),
)


async def ripgrep(
    environment: Environment,
    location: Location,
    glob: str,
    options: Sequence[str],
    separator: bytes,
    take: Callable[[str], bool],
) -> None:
    """Gives `take` each record of the output, until it answers False. Paths are relative to the mount."""
    await asyncio.to_thread(_check, location, environment.on_host)
    rules, filters = _filters(location, glob)
    if environment.on_host:
        filters += _own_ignore_files(location)
    argv = ["bash", "-c", SCRIPT, "rg", location.mount, rules, *OPTIONS, *filters, *options]
    pending = last = b""
    wanted = True

    def on_output(chunk: bytes) -> None:
        nonlocal pending, last, wanted
        if wanted and not deadline.expired():
            last = (last + chunk)[-2000:]
            *records, pending = (pending + chunk).split(separator)
            wanted = all(take(record.decode(errors="replace")) for record in records)
            if not wanted:
                deadline.reschedule(0)

    try:
        async with _sandbox(environment, location) as sandbox, asyncio.timeout(TIMEOUT_SECONDS) as deadline:
            status = await sandbox.run([*argv, "--", f"./{location.relative}".removesuffix("/.")], on_output)
    except TimeoutError:
        if wanted:
            raise ToolError(
                f"The search was stopped after {TIMEOUT_SECONDS} s. Give a narrower path."
            ) from None
    except SandboxError as error:
        raise ToolError(str(error)) from error
    else:
        # 1 means no match. 2 with results or without a message means that some file could not be read.
        complaint = "" if b"\0" in last else last.decode(errors="replace").strip()
        if status > 2 or (status == 2 and complaint):
            raise ToolError(complaint or f"ripgrep ended with status {status}.")


@asynccontextmanager
async def _sandbox(environment: Environment, location: Location) -> AsyncIterator[Sandbox]:
    """Inside a sandbox, a link that is swapped in mid-search leads nowhere. Without one, nothing can swap."""
    if environment.backend:
        yield await environment.sandbox()
        return
    sandbox = await HostBackend().start(
        SandboxSpec(location.root, environment.limits, {location.mount: location.root})
    )
    try:
        yield sandbox
    finally:
        await sandbox.close()


def _check(location: Location, on_host: bool) -> None:
    """ripgrep follows no link that it comes upon, but it does follow those in the path that it is given."""
    try:
        with open_folder(location):
            pass
    except ToolError:
        with open_file(location):
            pass
    target = Path(location.root, location.relative)
    if on_host and not target.resolve().is_relative_to(location.root.resolve()):
        raise ToolError(f"{location} goes through a link that leads outside {location.mount}.")


def _filters(location: Location, glob: str) -> tuple[str, list[str]]:
    """Ignore rules and options that select the files matching `glob`.

    ripgrep's own --glob would bring back ignored files. Rules yield to .gitignore, and a file type keeps out
    what a .gitignore's `!` lines let in.
    """
    excluding = glob.startswith("!")
    glob = glob.removeprefix("!").removeprefix(str(location) + "/")
    if not glob:
        return "", []
    glob += "**" if glob.endswith("/") else ""
    name = glob.rpartition("/")[2]
    if "/" in glob:
        folder = re.sub(r"([][*?{}\\])", r"\\\1", location.relative)
        glob = str(PurePosixPath("/", folder, glob.lstrip("/")))
    if excluding:
        return "", [f"--glob=!{glob}"]
    is_type = ":" not in name and name.count("{") == name.count("}")
    return f"*\n!*/\n!{glob}", [f"--type-add=wanted:{name}", "--type=wanted"] if is_type else []


def _own_ignore_files(location: Location) -> list[str]:
    """On the host, the folders above the workspace are the server's, and their rules must not count."""
    parents = reversed(PurePosixPath(location.relative).parents)
    return ["--no-ignore-parent", *(f"--ignore-file={parent / '.gitignore'}" for parent in parents)]
