"""One suite for every back end."""

import asyncio
import os
import socket
import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from delphi_agent.capacity.disk import Disk
from delphi_agent.sandbox.base import Backend, Sandbox, SandboxError, SandboxSpec
from delphi_agent.sandbox.choose import choose_backend
from tests.support.sandboxes import LIMITS, MB, is_running, unique_sleep, until

confined = pytest.mark.parametrize("kind", ["bubblewrap", "bubblewrap as a user", "docker"])


@dataclass
class Box:
    backend: Backend
    sandbox: Sandbox
    workspace: Path

    async def run(self, command, env=None):
        chunks = []
        status = await self.sandbox.run(["bash", "-c", command], chunks.append, env)
        return status, b"".join(chunks).decode()

    async def text(self, command):
        return (await self.run(command))[1].strip()

    @property
    def has_cgroups(self):
        return self.backend.name == "docker" or bool(self.backend.pool.cgroups)

    async def require_own_processes(self):
        """Goes before anything that would do harm outside a process namespace."""
        inside = await self.text("readlink /proc/self/ns/pid")
        assert inside.startswith("pid:[")
        assert inside != os.readlink("/proc/self/ns/pid")


@asynccontextmanager
async def opened(settings, **limits):
    backend = await choose_backend(settings)
    with tempfile.TemporaryDirectory() as folder:
        workspace, skills = Path(folder, 'work, "space"'), Path(folder, "skills")
        workspace.mkdir()
        skills.mkdir()
        (skills / "note").write_text("a skill")
        if backend.owner:
            os.chown(workspace, *backend.owner)
        share = (await asyncio.to_thread(Disk, "disk", workspace)).share()
        spec = SandboxSpec(workspace, replace(LIMITS, **limits), {"/skills": skills}, disk_share=share)
        sandbox = await backend.start(spec)
        try:
            yield Box(backend, sandbox, workspace)
        finally:
            await sandbox.close()


async def test_commands(settings, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", "hunter2")
    odd = "a 'b' \"c\" $(d) `e` \\ \n 中文"
    async with opened(settings) as box:
        assert await box.run("echo 1; echo 2 >&2; echo 3 >/dev/stderr; exit 7") == (7, "1\n2\n3\n")
        assert await box.run("kill -TERM $$") == (143, "")
        assert await box.run("cat; yes | head -1") == (0, "y\n")
        assert await box.run('printf %s "$ODD"', {"ODD": odd}) == (0, odd)
        assert "hunter2" not in await box.text("env")
        assert await box.run("python3 -c \"open('made', 'w').write('中')\"") == (0, "")
        assert (box.workspace / "made").read_text() == "中"
        assert await box.text("rg --files") == "made"
        assert await box.text("seq 200000") == "\n".join(map(str, range(1, 200001)))

        chunks = []
        assert await box.sandbox.run(["cat", "/skills/note"], chunks.append) == 0
        assert await box.sandbox.run(["no-such-program"], chunks.append) == 127
        assert chunks[0] == b"a skill"
        assert b"no-such-program: not found" in b"".join(chunks)
        with pytest.raises(SandboxError, match="NUL"):
            await box.run("echo \0")

        await box.run("chmod 0 .")
        assert await box.text("ls") == "made"


async def test_commands_run_side_by_side(settings):
    async with opened(settings) as box:
        await box.run("mkfifo pipe")
        assert await asyncio.gather(box.text("cat pipe"), box.text("echo hi >pipe; echo sent")) == [
            "hi",
            "sent",
        ]


async def test_cancelling_kills_the_group_and_spares_earlier_ones(settings):
    earlier, child = unique_sleep(), unique_sleep()
    async with opened(settings) as box:
        assert await box.text(f"{earlier} & echo started") == "started"
        running = asyncio.create_task(box.run(f"trap '' TERM; {child} & wait"))
        await until(lambda: is_running(child))
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await until(lambda: not is_running(child))
        assert is_running(earlier)

        for delay in (0, 0.001, 0.003):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(box.run(child), delay)
        assert not is_running(child)
        assert await box.text("echo fine") == "fine"
    await until(lambda: not is_running(earlier))


async def test_cancelling_kills_the_groups_that_a_command_made(settings):
    earlier, child, grandchild = unique_sleep(), unique_sleep(), unique_sleep()
    async with opened(settings) as box:
        await box.run(f"{earlier} &")
        running = asyncio.create_task(box.run(f"timeout 60 bash -c 'setsid {grandchild} & {child}' | tail"))
        await until(lambda: is_running(child) and is_running(grandchild))
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await until(lambda: not is_running(child) and not is_running(grandchild))
        assert is_running(earlier)


async def test_a_call_spares_the_many_processes_of_one_that_is_under_way(settings):
    async with opened(settings, pids=128) as box:
        crowd = "for n in {1..110}; do sleep 30 & done; : >up; until [ -e go ]; do sleep 0.05; done; echo ok"
        running = asyncio.create_task(box.run(crowd))
        await until((box.workspace / "up").exists)
        assert await box.sandbox.run(["true"], print, read_only=True) == 0
        (box.workspace / "go").touch()
        assert await running == (0, "ok\n")


async def test_it_is_busy_while_anything_runs(settings):
    async with opened(settings) as box:
        assert not await box.sandbox.busy()
        await box.run("until [ -e go ]; do sleep 0.05; done >/dev/null 2>&1 &")
        assert await box.sandbox.busy()
        (box.workspace / "go").touch()
        async with asyncio.timeout(20):
            while await box.sandbox.busy():
                await asyncio.sleep(0.02)


async def test_a_background_process_can_write_on_after_its_call(settings):
    async with opened(settings) as box:
        waiter = "until [ -e go ]; do sleep 0.05; done; seq 100000 && touch done"
        assert await box.text(f"({waiter}) & echo left") == "left"
        (box.workspace / "go").touch()
        await until((box.workspace / "done").exists)


async def test_closing_ends_running_commands_and_leaves_nothing(settings):
    sleep = unique_sleep()
    await choose_backend(settings)
    folders = set(Path(tempfile.gettempdir()).glob(f"delphi-*-{os.getpid()}-*"))
    descriptors = len(os.listdir("/proc/self/fd"))
    async with opened(settings) as box:
        running = asyncio.create_task(box.run(sleep))
        await until(lambda: is_running(sleep))
        await box.sandbox.close()
        assert (await running)[0] == 137
        assert not box.sandbox.alive
        with pytest.raises(SandboxError, match="has stopped"):
            await box.run("true")
    await until(lambda: not is_running(sleep) and len(os.listdir("/proc/self/fd")) <= descriptors)
    assert set(Path(tempfile.gettempdir()).glob(f"delphi-*-{os.getpid()}-*")) <= folders
    if cgroups := box.backend.pool.cgroups:
        assert not list(cgroups.folders["memory"].glob(f"*/delphi-*-{os.getpid()}-*"))


async def test_disk_limit(settings):
    async with opened(settings, disk=2 * MB) as box:
        status, output = await box.run("head -c 5000000 /dev/zero >big")
        assert (status, (box.workspace / "big").stat().st_size) == (153, 2 * MB)
        assert "disk limit of 2 MB" in output
        assert await box.run("rm big") == (0, "")

        status, output = await box.run("for n in {1..3000}; do : >empty$n; done; sleep 30")
        assert status == 137
        assert "disk limit of 2 MB" in output
        assert await box.run("rm empty*") == (0, "")


async def test_disk_limit_holds_in_the_background(settings):
    sleep = unique_sleep()
    async with opened(settings, disk=2 * MB) as box:
        fill = "until [ -e go ]; do sleep 0.05; done; for n in 1 2 3; do head -c 1000000 /dev/zero >$n; done"
        await box.run(f"({sleep} & {fill}) >/dev/null 2>&1 &")
        await until(lambda: is_running(sleep))
        (box.workspace / "go").touch()
        await until(lambda: not is_running(sleep))
        searched = []
        await box.sandbox.run(["true"], searched.append, read_only=True)
        assert searched == []
        assert "disk limit" in await box.text("true")


@confined
async def test_confinement(settings):
    with socket.create_server(("127.0.0.1", 0)) as server, tempfile.NamedTemporaryFile() as secret:
        os.chmod(secret.name, 0o644)
        async with opened(settings) as box:
            assert await box.text("id -u") != "0"
            assert await box.text("pwd") == "/workspace"
            assert (
                await box.text("grep -hE '^Cap(Prm|Eff|Amb)' /proc/{1,self}/status | cut -f2 | sort -u")
                == "0" * 16
            )
            for folder in ("/", "/usr", "/etc", "/skills"):
                assert "Read-only file system" in await box.text(f"touch {folder}/x")
            assert await box.text(f"ls {secret.name} {__file__} 2>/dev/null") == ""
            assert "root:" not in await box.text("cat /etc/shadow")
            assert "Connection refused" in await box.text(f": >/dev/tcp/127.0.0.1/{server.getsockname()[1]}")
            assert await box.text("tail -n +3 /proc/net/dev | cut -d: -f1 | grep -cE 'eth|en'") == "0"
            assert "not permitted" in await box.text("unshare --user true")

            await box.run("touch mine")
            assert (box.workspace / "mine").stat().st_uid != 0


@confined
async def test_tmp_is_private_bounded_and_lasts_for_the_run(settings):
    async with opened(settings, disk=4 * MB) as box, opened(settings) as other:
        await box.run("echo kept >/tmp/note")
        assert (await box.text("cat /tmp/note"), await other.text("ls /tmp")) == ("kept", "")
        assert "No space left" in await box.text("for n in 1 2; do head -c 3000000 /dev/zero >/tmp/$n; done")


@confined
async def test_memory_limit(settings):
    async with opened(settings, memory=64 * MB) as box:
        status, output = await box.run("python3 -c 'b\"x\" * 2**28'")
        assert status != 0
        assert ("memory limit is 64 MB" if box.has_cgroups else "MemoryError") in output
        assert await box.run("echo fine") == (0, "fine\n")


@confined
async def test_cpu_limit(settings):
    async with opened(settings, cpu_quota=30_000) as box:
        if not box.has_cgroups:
            assert await box.text("ulimit -t") == "540"
            return
        spin = (
            "import time\nend, used = time.time() + 1, time.process_time()\n"
            "while time.time() < end: pass\nprint(time.process_time() - used)"
        )
        assert float(await box.text(f"python3 -c '{spin}'")) < 0.45


@confined
async def test_killing_everything_inside_spares_the_sandbox(settings):
    sleep = unique_sleep()
    async with opened(settings) as box:
        await box.require_own_processes()
        await box.run(f"echo kept >/tmp/note; setsid {sleep} >/dev/null 2>&1 &")
        await until(lambda: is_running(sleep))
        await box.run("kill -9 -1; kill -9 1; kill -STOP 1")
        await until(lambda: not is_running(sleep))
        assert await box.text("cat /tmp/note") == "kept"


@confined
async def test_process_limit_and_room_for_the_next_command(settings):
    fill = """
import os, time
for count in range(100):
    try:
        if not os.fork():
            os.close(1), os.close(2), time.sleep(30), os._exit(0)
    except OSError:
        break
print(count)
"""
    async with opened(settings) as box:
        await box.require_own_processes()
        assert 35 < int(await box.text(f"echo kept >/tmp/note; python3 -c '{fill}'")) < LIMITS.pids
        output = await box.text("cat /tmp/note")
        assert output == "kept\n\n[Background processes were killed: they had reached the limit of 48.]"

        # A fork bomb that could not pass 255 processes even without the limit.
        await box.run(
            "f() { [ $1 = 0 ] || { f $(($1 - 1)) & f $(($1 - 1)) & }; sleep 20; }; f 7 &>/dev/null &"
        )
        await asyncio.sleep(0.5)
        assert (await box.text("cat /tmp/note | cat")).startswith("kept")


@confined
async def test_nothing_runs_once_closed(settings):
    sleep = unique_sleep()
    async with opened(settings) as box:
        await box.run(f"setsid nohup {sleep} >/dev/null 2>&1 &")
        await until(lambda: is_running(sleep))
    assert not is_running(sleep)


@pytest.mark.parametrize("kind", ["bubblewrap", "none"])
async def test_only_docker_has_networks(settings, tmp_path):
    with pytest.raises(SandboxError, match=r"'crm'.*PI_SANDBOX=docker"):
        await (await choose_backend(settings)).start(SandboxSpec(tmp_path, LIMITS, network="crm"))
