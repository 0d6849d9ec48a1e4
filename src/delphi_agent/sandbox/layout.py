"""The files that a bubblewrap sandbox sees, as options for `bwrap`."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from delphi_agent.sandbox.base import BIN, NOBODY, WORKSPACE, SandboxSpec
from delphi_agent.sandbox.programs import SYSTEM_PATH

SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
NEEDED_FOLDERS = (*SYSTEM_PATH.split(":"), "/usr/lib", "/usr/lib64", "/usr/share", "/usr/local/lib")
# Of the host's /etc, only what installed programs need in order to start.
SHARED_ETC = ("alternatives", "ld.so.cache", "fonts", "matplotlibrc", "java-*", "R")
# The system call is off (see seccomp.py). With --posix the command writes instead, but reports no full disk.
FALLOCATE = """#!/bin/bash
/usr/bin/fallocate "$@" 2>/dev/null && exit
/usr/bin/fallocate --posix "$@" || exit
[ "$(stat -fc %a -- "${!#}" 2>/dev/null)" != 0 ] || { echo "fallocate: No space left on device" >&2; exit 1; }
"""
OWN_FILES = {
    "/etc/passwd": f"nobody:x:{NOBODY}:{NOBODY}::/tmp:/bin/bash\n",
    "/etc/group": f"nogroup:x:{NOBODY}:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    f"{BIN}/fallocate": FALLOCATE,
}


def system() -> list[str]:
    """The host's programs, read-only."""
    options = ["--proc", "/proc", "--dev", "/dev", "--dir", "/etc", "--dir", BIN]
    for folder in SYSTEM_FOLDERS:
        if os.path.islink(folder):
            options += ["--symlink", os.readlink(folder), folder]
        elif os.path.isdir(folder):
            options += ["--ro-bind", folder, folder]
    shared = [str(path) for pattern in SHARED_ETC for path in Path("/etc").glob(pattern)]
    path = f"{BIN}:{SYSTEM_PATH}"
    if not shutil.which("python3", path=SYSTEM_PATH):
        # The host's only Python is the server's, from pyenv or uv. Its packages, in a venv, stay outside.
        shared.append(sys.base_prefix)
        path += f":{sys.base_prefix}/bin"
    return [*options, *_read_only({source: Path(source) for source in shared}), "--setenv", "PATH", path]


def exposed(private: Sequence[Path]) -> list[Path]:
    """Those of the server's files that lie in a system folder, such as /usr/src/app, and can be covered."""
    found: list[Path] = []
    for path in sorted(path.resolve() for path in private):
        visible = any(map(path.is_relative_to, SYSTEM_FOLDERS)) and not any(map(path.is_relative_to, found))
        if visible and not any(Path(folder).is_relative_to(path) for folder in NEEDED_FOLDERS):
            found.append(path)
    return found


def hide(paths: Sequence[Path]) -> list[str]:
    options = []
    for path in paths:
        if path.is_dir():
            options += ["--tmpfs", str(path), "--remount-ro", str(path)]
        elif path.exists():
            options += ["--ro-bind", "/dev/null", str(path)]
    return options


def own_folders(spec: SandboxSpec, extra: Mapping[str, Path]) -> list[str]:
    """What belongs to one run. These come last, since they seal the rest."""
    options = ["--bind", str(spec.workspace), WORKSPACE, "--chdir", "/"]
    for inside, size in (("/tmp", spec.limits.tmp), ("/dev/shm", spec.limits.tmp // 2)):
        options += ["--perms", "1777", "--size", str(size), "--tmpfs", inside]
    return [*options, *_read_only({**spec.mounts, **extra}), "--remount-ro", "/dev", "--remount-ro", "/"]


def _read_only(mounts: Mapping[str, Path]) -> list[str]:
    options = []
    for inside, source in mounts.items():
        # Without --dir, the folders on the way could be closed to the sandbox's user.
        options += ["--dir", os.path.dirname(inside), "--ro-bind-try", str(source), inside]
    return options
