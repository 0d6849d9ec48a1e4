"""CPU, memory and process limits, in control groups beneath the server's own.

    <the server's group>/<pool>/<tenant>/<sandbox>

The pool holds all sandboxes of a host's workers, and the server stays outside it.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from delphi_agent.capacity.limits import PROC, own_cgroup_folders
from delphi_agent.sandbox.base import Limits, SandboxError
from delphi_agent.sandbox.delegation import CONTROLLERS, delegated, enable_controllers, explain
from delphi_agent.sandbox.leftovers import is_abandoned, new_name

MOST_TASKS = 1 << 22  # that the kernel accepts as a limit


@dataclass(frozen=True)
class Cgroups:
    """A folder for each controller. In version 2 they are all the same folder."""

    version: int
    folders: dict[str, Path]

    @property
    def name(self) -> str:
        return self.folders["memory"].name

    def below(self, name: str) -> "Cgroups":
        return Cgroups(self.version, {key: folder / name for key, folder in self.folders.items()})

    def children(self) -> Iterator["Cgroups"]:
        with suppress(OSError), os.scandir(self.folders["memory"]) as entries:
            yield from [self.below(entry.name) for entry in entries if entry.is_dir()]

    def make_parent(self, memory: int, tasks: int, cpu_weight: int = 100) -> None:
        """Makes this a group for other groups, or renews it. The server's CPU weight is 100."""
        self._make(memory, tasks)
        if self.version == 1:
            self._write("cpu.shares", cpu_weight * 1024 // 100)
        else:
            self._write("cpu.weight", cpu_weight)
            enable_controllers(self.folders["memory"])

    def child(self, limits: Limits) -> "Cgroups":
        """A new group for one sandbox."""
        child = self.below(new_name())
        try:
            child._make(limits.memory, limits.pids)
            child.limit_cpu(limits.cpu_quota)
        except OSError:
            child.remove()
            raise
        return child

    def limit_cpu(self, quota: int) -> None:
        """In microseconds per 100 ms."""
        quota = max(quota, 1000)  # the least that the kernel accepts
        if self.version == 1:
            self._write("cpu.cfs_quota_us", min(quota, self._cpu_ceiling() or quota))
        else:
            self._write("cpu.max", f"{quota} 100000")

    def entrances(self) -> list[str]:
        """The files to which a process writes 0 to join.

        `tasks` moves one thread, which spares the kernel a global lock that takes many milliseconds.
        """
        name = "tasks" if self.version == 1 else "cgroup.procs"
        return [str(folder / name) for folder in set(self.folders.values())]

    def processes(self) -> list[int]:
        return [int(pid) for pid in self._read("cgroup.procs").split()]

    def memory_used(self, at_least: int = 0) -> int:
        """Processes, files in a tmpfs and the kernel's own structures, without the page cache."""
        charged = int(self._read("memory.usage_in_bytes" if self.version == 1 else "memory.current") or 0)
        if charged <= at_least:
            return at_least  # this spares most sandboxes the slower read
        stat = self._read("memory.stat")
        caches = ("active_file", "inactive_file", "slab_reclaimable")
        return max(charged - sum(count_in(stat, name) for name in caches), at_least)

    def memory_of_programs(self) -> int:
        """Processes and files in a tmpfs, in all groups beneath this one."""
        stat = self._read("memory.stat")
        names = ("total_rss", "total_shmem") if self.version == 1 else ("anon", "shmem")
        return sum(count_in(stat, name) for name in names)

    def memory_kills(self) -> int:
        return count_in(
            self._read("memory.oom_control" if self.version == 1 else "memory.events"), "oom_kill"
        )

    def reached_own_limit(self) -> bool:
        """False if it was the limit of an enclosing group that made the kernel kill."""
        if self.version == 2:
            return count_in(self._read("memory.events"), "oom") > 0
        peak, limit = (int(self._read(f"memory.{name}_in_bytes") or 0) for name in ("max_usage", "limit"))
        return peak >= limit * 0.95

    def remove(self) -> None:
        """Waits a little for processes that are dying. What stays is left for a later sweep."""
        for folder in set(self.folders.values()):
            for pause in (0.001, 0.01, 0.1, 1):
                with suppress(OSError):
                    folder.rmdir()
                if not folder.exists():
                    break
                time.sleep(pause)

    def remove_unused(self, keep_self: bool = False) -> None:
        """Removes from a pool the groups of dead nodes' sandboxes, and then the groups that are empty."""
        for pool in set(self.folders.values()):
            with suppress(OSError):  # another worker was faster
                unused = [group for group in pool.glob("*/delphi-*") if is_abandoned(group.name)]
                for group in [*unused, *pool.glob("tenant-*"), *([] if keep_self else [pool])]:
                    with suppress(OSError):
                        group.rmdir()

    def sweep(self) -> None:
        """Removes the pools of dead servers."""
        for name in {pool.name for folder in self.folders.values() for pool in folder.glob("delphi-*")}:
            if is_abandoned(name):
                self.below(name).remove_unused()

    def _make(self, memory: int, tasks: int) -> None:
        for folder in set(self.folders.values()):
            folder.mkdir(exist_ok=True)
        self._write("pids.max", min(tasks, MOST_TASKS))
        self._write("memory.limit_in_bytes" if self.version == 1 else "memory.max", memory)
        swap = ("memory.memsw.limit_in_bytes", memory) if self.version == 1 else ("memory.swap.max", 0)
        if (self.folders["memory"] / swap[0]).exists():
            self._write(*swap)

    def _cpu_ceiling(self) -> int | None:
        """Version 1 refuses a quota above that of an enclosing group."""
        for folder in self.folders["cpu"].parents:
            with suppress(FileNotFoundError):
                if (quota := int((folder / "cpu.cfs_quota_us").read_text())) > 0:
                    return quota * 100_000 // int((folder / "cpu.cfs_period_us").read_text())
        return None

    def _read(self, name: str) -> str:
        """Empty if the group is gone. These files are the kernel's, so reading waits for no disk."""
        with suppress(OSError), open(f"{self.folders['memory']}/{name}", "rb", 0) as file:
            return file.read().decode()
        return ""

    def _write(self, name: str, value: int | str) -> None:
        with open(f"{self.folders[name.partition('.')[0]]}/{name}", "wb", 0) as file:
            file.write(str(value).encode())


def count_in(counters: str, name: str) -> int:
    """The number after `name`, in the text of a file such as memory.stat."""
    match = re.search(rf"^{name} (\d+)", counters, re.MULTILINE)
    return int(match[1]) if match else 0


def require_cgroups(proc: Path = PROC) -> Cgroups:
    """The groups beneath which this process can make limited ones. Raises with the cause and its mend."""
    folders = own_cgroup_folders(proc)
    try:
        if all(controller in folders for controller in CONTROLLERS):
            cgroups = Cgroups(1, {controller: folders[controller] for controller in CONTROLLERS})
        else:
            cgroups = Cgroups(2, dict.fromkeys(CONTROLLERS, delegated(proc)))
        cgroups.child(Limits(cpu_quota=1000, memory=1 << 26, pids=8, disk=0)).remove()
    except OSError as error:
        raise SandboxError(explain(error, proc)) from error
    return cgroups


def own_cgroups(proc: Path = PROC) -> Cgroups | None:
    """As `require_cgroups`, but None if there are none. Processes that start afterwards find the same."""
    with suppress(SandboxError):
        return require_cgroups(proc)
    return None
