import asyncio
import json
import os
import signal
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

from delphi_agent.sandbox.base import SandboxSpec
from delphi_agent.sandbox.choose import choose_backend
from tests.support.sandboxes import LIMITS, is_running, unique_sleep, until

NODE = """
import asyncio, json, pathlib, sys
from delphi_agent.sandbox.base import Limits, SandboxSpec
from delphi_agent.sandbox.choose import choose_backend
from delphi_agent.settings.schema import Settings

async def main(settings, workspace, command):
    backend = await choose_backend(Settings(**json.loads(settings)))
    sandbox = await backend.start(SandboxSpec(pathlib.Path(workspace), Limits(100_000, 1 << 28, 32, 1 << 20)))
    await sandbox.run(["bash", "-c", command + " &"], print)
    print("started", flush=True)
    await asyncio.sleep(60)

asyncio.run(main(*sys.argv[1:]))
"""


@asynccontextmanager
async def node_running(command, settings, workspace):
    """Another process with `command` in the background of a sandbox. It gets kill -9 at the end."""
    workspace.chmod(0o755)
    chosen = {name: getattr(settings, name) for name in ("sandbox", "sandbox_image", "environ")}
    arguments = json.dumps(chosen), workspace, command
    node = await asyncio.create_subprocess_exec(sys.executable, "-c", NODE, *arguments, stdout=-1)
    try:
        assert await node.stdout.readline() == b"started\n"
        await until(lambda: is_running(command))
        yield node
    finally:
        node.kill()
        await node.wait()


def leftovers(backend, pid):
    cgroups = backend.pool.cgroups
    folders = [
        Path(tempfile.gettempdir()),
        *(pool.parent for pool in (cgroups.folders.values() if cgroups else [])),
    ]
    return [path for folder in folders for path in folder.glob(f"delphi-*-{pid}-*")]


@pytest.mark.parametrize("kind", ["bubblewrap", "docker", "none"])
async def test_commands_die_with_their_node_and_the_rest_is_swept(settings, tmp_path):
    backend, sleep = await choose_backend(settings), unique_sleep()
    async with node_running(sleep, settings, tmp_path) as node:
        await backend.sweep()
        assert is_running(sleep)
        assert leftovers(backend, node.pid)
    await until(lambda: not is_running(sleep))
    async with asyncio.timeout(20):
        while leftovers(backend, node.pid):
            await backend.sweep()


@pytest.mark.parametrize("kind", ["bubblewrap"])
async def test_a_stuck_sandbox_dies_with_its_node_too(settings, tmp_path):
    sleep = unique_sleep()
    async with node_running(sleep, settings, tmp_path) as node:
        [bwrap] = psutil.Process(node.pid).children()
        keeper = next(child for child in bwrap.children(recursive=True) if child.name() == "bash")
        os.kill(keeper.pid, signal.SIGSTOP)
    try:
        await until(lambda: not is_running(sleep))
    finally:
        if keeper.is_running():
            keeper.kill()


@pytest.mark.parametrize("kind", ["docker"])
async def test_sweep_removes_a_stuck_container_of_a_dead_node_only(settings, tmp_path):
    backend, sleep = await choose_backend(settings), unique_sleep()
    async with node_running(sleep, settings, tmp_path) as node:
        listing = "ps", "--all", "--format={{.Names}}", f"--filter=name=-{node.pid}-"
        [name] = (await backend.docker(*listing)).split()
        await backend.docker("pause", name)
    mine = await backend.start(SandboxSpec(tmp_path, LIMITS))
    try:
        await backend.sweep()
        assert await backend.docker(*listing) == ""
        assert await mine.run(["true"], print) == 0
    finally:
        await mine.close()
