"""What one tenant's commands can take from a node, and from its other tenants."""

import asyncio
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from delphi_agent.agent.tools import ToolError
from delphi_agent.sandbox import choose, command, pool
from delphi_agent.sandbox.base import SandboxError
from delphi_agent.settings.schema import Settings
from delphi_agent.tools.capture import Capture
from tests.sandbox.crowd import ROOMY, crowd, small_node
from tests.support import servers
from tests.support.api import Session
from tests.support.sandboxes import MB, settings_for, until
from tests.support.servers import ROOT

BUBBLEWRAP = Settings(sandbox="bubblewrap")
STOPPED = "The sandbox was stopped: the server is short of memory for commands"


def fill(megabytes, name="a"):
    return f"head -c {megabytes}M /dev/zero >/tmp/{name}"


def holding(megabytes):
    """One large process, which the kernel would choose before the small ones that fill /tmp."""
    wait = "while not os.path.exists('go'): time.sleep(0.02)"
    code = f"import os, time\nx = b'x' * {megabytes * MB}\nopen('up', 'w')\n{wait}\nprint('fine')"
    return f'python3 -c "{code}"'


async def test_greedy_tenants_lose_their_sandboxes_and_a_quiet_one_does_not(tmp_path):
    async with crowd(tmp_path, BUBBLEWRAP, small_node(1500 * MB)) as (new_run, shared):
        quiet = new_run("quiet")
        folder, waiting = await quiet.workspace.path(), quiet.bash(holding(20))
        await until((folder / "up").exists)
        results = await asyncio.gather(*(new_run(f"greedy-{n}").bash(fill(450)) for n in range(5)))
        (folder / "go").touch()
        assert await waiting == "fine"
        stopped = [result for result in results if result != "(no output)"]
        assert len(stopped) >= 3
        assert all(STOPPED in result for result in stopped)
    assert (shared.memory.used, shared.memory.held) == (0, {})


@pytest.mark.parametrize("way", ["cgroups", "rlimits", "docker"])
async def test_the_largest_sandbox_is_stopped_and_its_next_command_says_why(
    way, tmp_path, request, monkeypatch
):
    def refuse():
        raise SandboxError("No cgroups.")

    if way == "rlimits":
        monkeypatch.setattr(choose, "require_cgroups", refuse)
    settings = settings_for("docker", request) if way == "docker" else BUBBLEWRAP
    async with crowd(tmp_path, settings) as (new_run, shared):
        large, small = new_run("acme"), new_run("acme")
        folder = await small.workspace.path()
        growing = small.bash(f": >up; until [ -e go ]; do sleep 0.05; done; {fill(82)}")
        await until((folder / "up").exists)
        assert await large.bash(f"{fill(130)}; echo kept >note") == "(no output)"
        first = await large.environment.sandbox()
        await until(lambda: shared.memory.used > 130 * MB)
        (folder / "go").touch()
        assert await growing == "(no output)"
        await until(lambda: not first.alive)
        assert (await large.bash("cat note; ls /tmp")).startswith(f"kept\n\n[{STOPPED}")
        assert await small.bash("ls /tmp") == "a"


async def test_the_page_cache_does_not_count(tmp_path):
    async with crowd(tmp_path, BUBBLEWRAP) as (new_run, shared):
        run = new_run("acme")
        assert await run.bash(f"head -c 100M /dev/zero >file; {fill(20)}") == "(no output)"
        await until(lambda: shared.memory.used > 20 * MB)
        assert shared.memory.used < 60 * MB


async def test_a_tenant_past_its_share_waits_and_others_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "TELL_SECONDS", 0)
    async with crowd(tmp_path, BUBBLEWRAP) as (new_run, shared):
        large, small = new_run("acme"), new_run("acme")
        await small.bash("true")
        await large.bash(fill(160))
        await until(lambda: shared.memory.room("acme") < 0)
        with monkeypatch.context() as patch:
            patch.setattr(pool, "WAIT_SECONDS", 0.05)
            with pytest.raises(
                ToolError, match=r"did not run.*full share of the server's memory for commands"
            ):
                await new_run("acme").bash("true")
        waiting = [small.bash("echo old"), new_run("acme").bash("echo new")]
        await until(lambda: shared.memory.waiting == 2 and small.updates)
        assert "Waiting for a turn" in small.updates[0]
        assert await new_run("quiet").bash("echo fine") == "fine"
        await large.bash("rm /tmp/a")
        assert await asyncio.gather(*waiting) == ["old", "new"]


async def test_the_kernel_holds_a_tenant_to_its_part_without_the_watcher(tmp_path, monkeypatch):
    monkeypatch.setattr(pool.Pool, "_relieve", lambda self: None)
    async with crowd(tmp_path, BUBBLEWRAP) as (new_run, shared):
        run = new_run("acme")
        result = await run.bash("python3 -c 'b\"x\" * (240 << 20)'")
        assert "A process was killed: the server is short of memory" in result
        name = "memory.limit_in_bytes" if shared.cgroups.version == 1 else "memory.max"
        limit = shared.cgroups.folders["memory"] / name
        assert int(limit.read_text()) == 256 * MB
        assert int(await run.bash("cat /proc/1/oom_score_adj")) >= 500


WORKER = """
import asyncio, pathlib, sys
from delphi_agent.settings.schema import Settings
from tests.sandbox.crowd import ROOMY, crowd, small_node

async def main(folder, command):
    node = small_node(768 << 20, workers=2)
    async with crowd(pathlib.Path(folder), Settings(sandbox="bubblewrap"), node) as (new_run, _):
        run = new_run("acme")
        print(repr(await run.bash(command)), flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main(*sys.argv[1:]))
"""


def test_workers_share_one_pool(tmp_path):
    def worker(name, code):
        argv = [sys.executable, "-c", WORKER, tmp_path / name, code]
        return subprocess.Popen(argv, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    with worker("one", f"{fill(80)}; echo full") as one:
        assert one.stdout.readline() == "'full'\n"
        with worker("two", f"{fill(132)}; sleep 20") as two:
            assert STOPPED in two.stdout.readline()


async def test_200_small_sandboxes_of_one_tenant_fit_in_2_gb(tmp_path):
    async with crowd(tmp_path, BUBBLEWRAP, small_node(2048 * MB)) as (new_run, shared):
        runs = [new_run("acme") for _ in range(200)]
        assert await asyncio.gather(*(run.bash("echo a >/tmp/a") for run in runs)) == ["(no output)"] * 200
        await shared._survey(shared.cgroups)
        assert await asyncio.gather(*(run.bash("cat /tmp/a") for run in runs)) == ["a"] * 200
        await asyncio.gather(*(run.close() for run in runs))


async def test_a_sandbox_waits_for_descriptors(tmp_path):
    node = small_node(descriptors=100)
    async with crowd(tmp_path, BUBBLEWRAP, node) as (new_run, _):
        first = new_run("acme")
        await first.bash("true")
        second = new_run("acme").bash("echo second")
        await until(lambda: node.sandboxes.waiting)
        await first.close()
        assert await second == "second"
    assert node.sandboxes.used == 0


@pytest.mark.parametrize("kind", ["bubblewrap", "docker", "none"])
async def test_commands_hold_few_descriptors_and_background_processes_live_on(settings, tmp_path):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    async with crowd(tmp_path, settings, small_node(4096 * MB)) as (new_run, _):
        run = new_run("acme", replace(ROOMY, pids=256))
        await run.bash("true")
        (await run.environment.sandbox()).silence = 0.01
        folder, before = await run.workspace.path(), descriptors()
        for n in range(12):
            await run.bash(f"(until [ -e go ]; do sleep 0.3; done; seq 30000 && touch done{n}) &")
        assert descriptors() - before <= 5
        (folder / "go").touch()
        await until(lambda: len(list(folder.glob("done*"))) == 12)

        calls = [run.bash("echo >>started; until [ -e end ]; do sleep 0.1; done") for _ in range(8)]
        await until(lambda: (folder / "started").exists() and (folder / "started").stat().st_size >= 4)
        assert descriptors() - before <= 12
        (folder / "end").touch()
        await asyncio.gather(*calls)


async def test_endless_output_takes_turns_and_bounded_room(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "READ_SECONDS", 0.005)
    chunks, add = [], Capture.add
    monkeypatch.setattr(Capture, "add", lambda self, chunk: (chunks.append(len(chunk)), add(self, chunk)))
    async with crowd(tmp_path, BUBBLEWRAP) as (new_run, shared):
        shared.outputs.size = 2 * MB
        runs, began = [new_run("greedy") for _ in range(10)], time.monotonic()
        results = await asyncio.gather(*(run.bash("seq 200000") for run in runs))
        unpaced = len(runs) * (command.READS_AT_START + command.READS_AT_END)
        assert len(chunks) - unpaced <= (time.monotonic() - began) / command.READ_SECONDS
        assert all("200000\n\n[This is the end of 200000 lines" in result for result in results)
        saved = [file.stat().st_size for run in runs for file in run.environment.outputs.path.iterdir()]
        assert 0 < sum(saved) == shared.outputs.used <= 1.5 * MB
        assert "Full output: /outputs/" in await new_run("quiet").bash("seq 3000")
    assert shared.outputs.used == 0


async def test_older_outputs_give_way_only_to_one_that_is_saved(tmp_path):
    async with crowd(tmp_path, BUBBLEWRAP) as (new_run, shared):
        shared.outputs.size, run = MB, new_run("acme")
        assert "The first " in await run.bash("seq 200000")
        [first] = run.environment.outputs.path.iterdir()
        await run.bash("printf %45000s")
        assert shared.outputs.used == first.stat().st_size
        assert "Full output" in await run.bash("seq 50000")
        assert not first.exists()


def test_a_sandbox_goes_before_a_server_whose_own_score_is_high(launch, monkeypatch):
    monkeypatch.setattr(servers, "DELPHI", ["choom", "-n", "900", "--", *servers.DELPHI])
    assert Session(launch()).shell("cat /proc/{1,self}/oom_score_adj").split() == ["1000", "1000"]


async def test_the_reason_for_a_stop_outlasts_questions_to_the_dead_sandbox(tmp_path):
    async with crowd(tmp_path, BUBBLEWRAP) as (new_run, _):
        run = new_run("acme")
        await run.bash("sleep 20 &>/dev/null &")
        sandbox = await run.environment.sandbox()
        sandbox.place.stop("The reason.")
        assert await sandbox.busy()
        assert await run.bash("true") == "[The reason.]"
