"""CPU, memory and process limits, in control groups beneath the server's own."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from delphi_agent.sandbox.base import Limits
from delphi_agent.sandbox.leftovers import is_abandoned, new_name

CONTROLLERS = ("cpu", "memory", "pids")
SERVER_GROUP = "delphi-server"


@dataclass(frozen=True)
class Cgroups:
    """A folder for each controller. In version 2 they are all the same folder."""

    version: int
    folders: dict[str, Path]

    def child(self, limits: Limits) -> "Cgroups":
        name = new_name()
        child = Cgroups(self.version, {key: folder / name for key, folder in self.folders.items()})
        try:
            for folder in set(child.folders.values()):
                folder.mkdir()
            child._limit(limits)
        except OSError:
            child.remove()
            raise
        return child

    def entrances(self) -> list[str]:
        """The files to which a process writes 0 to join.

        `tasks` moves one thread, which spares the kernel a global lock that takes many milliseconds.
        """
        name = "tasks" if self.version == 1 else "cgroup.procs"
        return [str(folder / name) for folder in set(self.folders.values())]

    def memory_kills(self) -> int:
        name = "memory.oom_control" if self.version == 1 else "memory.events"
        return count_memory_kills((self.folders["memory"] / name).read_text())

    def remove(self) -> None:
        """Waits a little for processes that are dying. What stays is left for a later sweep."""
        for folder in set(self.folders.values()):
            for pause in (0.001, 0.01, 0.1, 1):
                with suppress(OSError):
                    folder.rmdir()
                if not folder.exists():
                    break
                time.sleep(pause)

    def sweep(self) -> None:
        for folder in set(self.folders.values()):
            for child in folder.glob("delphi-*"):
                if is_abandoned(child.name):
                    with suppress(OSError):
                        child.rmdir()

    def _limit(self, limits: Limits) -> None:
        quota = max(limits.cpu_quota, 1000)  # the least that the kernel accepts
        self._write("pids.max", limits.pids)
        if self.version == 1:
            self._write("cpu.cfs_quota_us", min(quota, self._cpu_ceiling() or quota))
            self._write("memory.limit_in_bytes", limits.memory)
            swap = "memory.memsw.limit_in_bytes", limits.memory
        else:
            self._write("cpu.max", f"{quota} 100000")
            self._write("memory.max", limits.memory)
            swap = "memory.swap.max", 0
        if (self.folders["memory"] / swap[0]).exists():
            self._write(*swap)

    def _cpu_ceiling(self) -> int | None:
        """Version 1 refuses a quota above that of an enclosing group."""
        for folder in self.folders["cpu"].parents:
            with suppress(FileNotFoundError):
                if (quota := int((folder / "cpu.cfs_quota_us").read_text())) > 0:
                    return quota * 100_000 // int((folder / "cpu.cfs_period_us").read_text())
        return None

    def _write(self, name: str, value: int | str) -> None:
        (self.folders[name.partition(".")[0]] / name).write_text(str(value))


def count_memory_kills(events: str) -> int:
    match = re.search(r"^oom_kill (\d+)", events, re.MULTILINE)
    return int(match[1]) if match else 0


def own_cgroups(proc: Path = Path("/proc/self")) -> Cgroups | None:
    """The groups beneath which this process can make limited ones, if there are any."""
    try:
        folders = _own_folders(proc)
        if all(controller in folders for controller in CONTROLLERS):
            cgroups = Cgroups(1, {controller: folders[controller] for controller in CONTROLLERS})
        elif "" in folders:
            cgroups = Cgroups(2, dict.fromkeys(CONTROLLERS, _delegate(folders[""])))
        else:
            return None
        cgroups.child(Limits(cpu_quota=1000, memory=1 << 26, pids=8, disk=0)).remove()
    except OSError:
        return None
    return cgroups


def _own_folders(proc: Path) -> dict[str, Path]:
    """This process's group by controller, where "" stands for version 2."""
    groups = {}
    for line in (proc / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), Path(path)))
    folders = {}
    for line in (proc / "mountinfo").read_text().splitlines():
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        for controller in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, []):
            if controller in groups and groups[controller].is_relative_to(root):
                folders[controller] = mount_point / groups[controller].relative_to(root)
    return folders


def _delegate(folder: Path) -> Path:
    """Version 2 limits a group's children only if it holds no process, so the server moves to a leaf."""
    if folder.name == SERVER_GROUP:
        return folder.parent
    if not set(CONTROLLERS) <= set((folder / "cgroup.controllers").read_text().split()):
        raise PermissionError(f"{folder} lacks a controller")
    if (folder / "cgroup.type").exists():  # only the root has none, and it may hold processes
        if (folder / "cgroup.procs").read_text().split() != [str(os.getpid())]:
            raise PermissionError(f"{folder} is shared with other processes")
        (folder / SERVER_GROUP).mkdir(exist_ok=True)
        (folder / SERVER_GROUP / "cgroup.procs").write_text("0")
    (folder / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in CONTROLLERS))
    return folder
