"""The workspace's AGENTS.md, read from its snapshot so that a run need not restore the files for it."""

from contextlib import suppress

from delphi_agent.catalog.catalog import CONTEXT_FILES
from delphi_agent.errors import BadRequest, NotFound
from delphi_agent.workspace.workspaces import Workspaces

MAX_BYTES = 64 << 10


async def workspace_instructions(workspaces: Workspaces, key: str, snapshot: str | None, window: int) -> str:
    limit = min(MAX_BYTES, window // 2)  # an eighth of the window, since nothing can compact it
    for name in CONTEXT_FILES if snapshot else ():
        with suppress(NotFound, BadRequest):
            _, chunks = await workspaces.read(key, snapshot, name)
            content = b""
            async for chunk in chunks:
                content += chunk
                if len(content) > limit:
                    content = content[:limit] + b"\n[Cut here. Read the file for the rest.]"
                    break
            text = content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").strip()
            return f"Instructions from {name} in the workspace:\n\n{text}" if text else ""
    return ""
