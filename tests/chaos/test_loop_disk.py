"""The disk's faults are real, and none outlives the trial."""

import os
import subprocess
import sys

import pytest

from tests.support.api import eventually, pool
from tests.support.loop_disk import LoopDisk
from tests.support.servers import ROOT

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="mounting a disk needs root")

FREEZER = """
import pathlib, sys
from tests.support.loop_disk import LoopDisk
with LoopDisk(pathlib.Path(sys.argv[1]), 16 << 20) as disk:
    print(flush=True)
    disk.freeze(2)
"""


def test_a_filled_disk_takes_no_byte_until_it_is_freed(tmp_path):
    with LoopDisk(tmp_path / "disk", 16 << 20) as disk:
        disk.fill()
        with pytest.raises(OSError, match="No space"):
            (disk.path / "a").write_text("a")
        disk.free()
        (disk.path / "a").write_text("a")
    assert not disk.path.is_mount()


def test_a_frozen_disk_is_thawed_and_unmounted_when_its_user_is_killed(tmp_path):
    path, writes = tmp_path / "disk", []

    def a_write_hangs():
        if writes and not writes[-1].done():
            return True
        writes.append(pool.submit((path / "a").write_text, "a"))

    with subprocess.Popen([sys.executable, "-c", FREEZER, path], cwd=ROOT, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        eventually(a_write_hangs)
        user.kill()
    assert writes[-1].result(30) == 1
    eventually(lambda: not path.is_mount())
