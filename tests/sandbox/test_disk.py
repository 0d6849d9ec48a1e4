"""Commands on a disk that is too small for them."""

import asyncio
import os
import shutil
import subprocess
from dataclasses import replace

import pytest

from delphi_agent.settings.schema import Settings
from delphi_agent.workspace.working_copy import WorkspaceFull
from tests.sandbox.crowd import ROOMY, crowd, small_node
from tests.support.api import Session, bash
from tests.support.sandboxes import MB

SHORT = "The server's disk is short, and this tenant has its full share"
BUBBLEWRAP = Settings(sandbox="bubblewrap")
GREEDY = {
    "one file": "cat /dev/zero >a",
    "many files": "for n in {1..999}; do head -c 4M /dev/zero >$n || exit; done",
    "fallocate": "for n in {1..99}; do fallocate -l 20M $n || exit; done",
}


@pytest.fixture
def disk(tmp_path):
    if os.geteuid():
        pytest.skip("mounting needs root")
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("way", GREEDY)
async def test_a_tenant_that_writes_without_end_leaves_room_for_others(way, disk):
    async with crowd(disk, BUBBLEWRAP, small_node(4096 * MB)) as (new_run, _):
        quiet, runs = new_run("quiet"), [new_run("greedy") for _ in range(10)]
        results = await asyncio.gather(*(run.bash(GREEDY[way]) for run in runs))
        assert shutil.disk_usage(disk).free > 0
        assert [result for result in results if SHORT not in result] == []

        # The runtime undoes a call whose snapshot is refused.
        snapshots = await asyncio.gather(
            *(run.environment.snapshot() for run in runs), return_exceptions=True
        )
        assert any(isinstance(found, WorkspaceFull) and SHORT in str(found) for found in snapshots)
        assert await quiet.bash("head -c 100K /dev/zero >small; sleep 0.3; wc -c <small") == "102400"
        assert (await quiet.environment.snapshot()).id


async def test_a_file_cannot_be_larger_than_the_room(disk):
    async with crowd(disk, BUBBLEWRAP) as (new_run, _):
        assert 250 * MB < int(await new_run("acme").bash("ulimit -f")) * 1024 <= 300 * MB


async def test_fallocate_works_by_writing(tmp_path):
    async with crowd(tmp_path, BUBBLEWRAP) as (new_run, _):
        run = new_run("acme")
        assert "No space left" in await new_run("acme", replace(ROOMY, memory=64 * MB)).bash(
            "fallocate -l 40M /tmp/a"
        )
        assert "not supported" in await run.bash("/usr/bin/fallocate -l 1M a")
        assert (
            await run.bash("fallocate -l 1M a && du -k a && fallocate -p -l 1M a && du -k a")
            == "1024\ta\n0\ta"
        )


@pytest.mark.parametrize("kind", ["bubblewrap", "docker"])
async def test_files_that_are_deleted_but_open_count(settings, tmp_path):
    async with crowd(tmp_path, settings) as (new_run, _):
        hide = 'for n in 3 4 5; do eval "exec $n>a"; rm a; head -c 1M /dev/zero >&$n; done; sleep 20'
        assert "disk limit of 2 MB" in await new_run("acme", replace(ROOMY, disk=2 * MB)).bash(hide)


def test_a_call_that_takes_too_much_of_the_disk_is_undone(disk, launch):
    session = Session(launch(PI_WORKSPACES_ROOT=str(disk)))
    run = session.run(bash("echo kept >note"), bash(GREEDY["many files"]), bash("ls"))
    assert SHORT in run.results[1]["result"]
    assert run.results[1]["result"].endswith("The changes of this call were undone.")
    assert run.results[2]["result"] == "note\n"
