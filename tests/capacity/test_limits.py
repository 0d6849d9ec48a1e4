"""A node learns its real limits, in a container too."""

import os
import subprocess
import sys

import pytest

from delphi_agent.capacity.limits import HostLimits, read_limits
from delphi_agent.capacity.plan import MB, Capacity, measure_capacity


def fake_proc(root, groups, mounts, files):
    (root / "proc").mkdir()
    (root / "proc/cgroup").write_text(groups)
    lines = [f"1 0 0:1 {top} {root / at} rw - {kind} none {options}" for top, at, kind, options in mounts]
    (root / "proc/mountinfo").write_text("\n".join(lines))
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")
    return root / "proc"


def test_version_2_takes_the_tightest_of_the_enclosing_groups(tmp_path):
    files = {
        "v2/pod/memory.max": 900 * MB,
        "v2/pod/app/memory.max": "max",
        "v2/pod/app/memory.high": 950 * MB,
        "v2/pod/pids.max": "max",
        "v2/pod/app/pids.max": 300,
    }
    limits = read_limits(fake_proc(tmp_path, "0::/pod/app", [("/", "v2", "cgroup2", "rw")], files))
    assert (limits.memory, limits.tasks) == (900 * MB, 300)


def test_version_1_in_a_container_that_sees_only_its_own_group(tmp_path):
    mounts = [("/docker/1", "memory", "cgroup", "rw,memory")]
    proc = fake_proc(tmp_path, "4:memory:/docker/1", mounts, {"memory/memory.limit_in_bytes": 512 * MB})
    assert read_limits(proc).memory == 512 * MB


def test_without_cgroups_the_memory_is_the_hosts(tmp_path):
    assert read_limits(tmp_path).memory == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_the_descriptors_are_those_of_the_process():
    code = "from delphi_agent.capacity.limits import read_limits; print(read_limits().descriptors)"
    assert subprocess.check_output(["prlimit", "--nofile=300", sys.executable, "-c", code]) == b"300\n"


def test_the_operator_can_lower_the_memory_but_not_raise_it():
    assert measure_capacity(600 * MB).limits.memory == 600 * MB
    assert measure_capacity(1 << 60).limits.memory == read_limits().memory


@pytest.mark.parametrize(("megabytes", "workers"), [(512, 1), (1500, 1), (2048, 4), (65_536, 8)])
def test_the_budgets_fit_into_the_memory(megabytes, workers):
    capacity = Capacity(HostLimits(megabytes * MB, 4096, 4096), workers)
    each = capacity.memory.size + capacity.conversations.size + 2 * capacity.cache_bytes + 128 * MB
    assert capacity.sandbox_memory + workers * each < megabytes * MB
