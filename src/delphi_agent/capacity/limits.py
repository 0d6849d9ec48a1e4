"""The real limits of this process: the host's, or the tighter ones of a container or a systemd unit."""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc/self")


class HostLimits(NamedTuple):
    memory: int
    descriptors: int
    tasks: int  # processes and threads together


def read_limits(proc: Path = PROC) -> HostLimits:
    groups = own_cgroup_folders(proc)
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = [
        *_limits_above(groups.get("memory"), "memory.limit_in_bytes"),
        *_limits_above(groups.get(""), "memory.max"),
        *_limits_above(groups.get(""), "memory.high"),
    ]
    tasks = [*_limits_above(groups.get("pids"), "pids.max"), *_limits_above(groups.get(""), "pids.max")]
    return HostLimits(
        memory=min([installed, *memory]),
        descriptors=_soft_limit(resource.RLIMIT_NOFILE),
        tasks=min([_soft_limit(resource.RLIMIT_NPROC), *tasks]),
    )


def own_cgroup_folders(proc: Path = PROC) -> dict[str, Path]:
    """This process's group by controller, where "" stands for version 2. Empty if there are no cgroups."""
    if not (proc / "cgroup").exists():
        return {}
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


def _limits_above(group: Path | None, name: str) -> Iterator[int]:
    """The limits of a group and of the groups that enclose it."""
    for folder in (group, *group.parents) if group else ():
        with suppress(OSError, ValueError):  # no such file, or "max"
            yield int((folder / name).read_text())


def _soft_limit(kind: int) -> int:
    limit = resource.getrlimit(kind)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit
