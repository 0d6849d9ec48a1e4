"""The bubblewrap back end: Linux namespaces over the host's own /usr."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from delphi_agent.sandbox import scripts
from delphi_agent.sandbox.base import NOBODY, WORKSPACE, Sandbox, SandboxError, SandboxSpec, refuse_network
from delphi_agent.sandbox.cgroups import Cgroups
from delphi_agent.sandbox.leftovers import sweep_scratch
from delphi_agent.sandbox.programs import SYSTEM_PATH, ripgrep, spawn
from delphi_agent.sandbox.shell import ShellSandbox

BIN = "/run/delphi/bin"
SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Of the host's /etc, only what installed programs need in order to start.
SHARED_ETC = ("alternatives", "ld.so.cache", "fonts", "matplotlibrc", "java-*", "R")
OWN_ETC = {
    "passwd": f"nobody:x:{NOBODY}:{NOBODY}::/tmp:/bin/bash\n",
    "group": f"nogroup:x:{NOBODY}:\n",
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}
JOIN_CGROUPS = 'while [ "$1" != -- ]; do echo 0 >"$1" || exit; shift; done; shift; exec "$@"'


class BubblewrapBackend:
    name = "bubblewrap"

    def __init__(self, cgroups: Cgroups | None, private: Sequence[Path] = ()) -> None:
        """Without `cgroups`, limits are rlimits. `private` are the server's files and folders."""
        program = shutil.which("bwrap")
        if not program:
            raise SandboxError("bwrap is not installed. Install it: apt install bubblewrap.")
        self.program = program
        self.cgroups = cgroups
        self.private = sorted({path.resolve() for path in private})
        self.owner = (NOBODY, NOBODY) if os.geteuid() == 0 else None
        self.system = _system_options()

    async def start(self, spec: SandboxSpec) -> Sandbox:
        refuse_network(spec, self.name)
        return await BubblewrapSandbox(spec, self).open()

    async def sweep(self) -> None:
        await asyncio.to_thread(sweep_scratch)
        if self.cgroups:
            await asyncio.to_thread(self.cgroups.sweep)


class BubblewrapSandbox(ShellSandbox):
    def __init__(self, spec: SandboxSpec, backend: BubblewrapBackend) -> None:
        super().__init__(spec)
        self._backend = backend
        self._cgroups: Cgroups | None = None
        self._keeper: int | None = None
        if not backend.cgroups:
            # These hold per process. CPU is a total: the tenant's share of half an hour.
            limits = spec.limits
            seconds = max(1, limits.cpu_quota * 1800 // 100_000)
            self.setup = f"ulimit -d {limits.memory // 1024} -u {limits.pids} -t {seconds}"

    def launch(self) -> subprocess.Popen[bytes]:
        info_reader, info_writer = os.pipe()
        with open(info_reader, "rb") as info, ExitStack() as undo:
            with ExitStack() as descriptors:
                descriptors.callback(os.close, info_writer)
                argv = [self._backend.program, "--info-fd", str(info_writer), *self._backend.system]
                keep = [info_writer]
                for name, text in OWN_ETC.items():
                    keep.append(os.memfd_create(name))
                    descriptors.callback(os.close, keep[-1])
                    os.pwrite(keep[-1], text.encode(), 0)
                    argv += ["--perms", "0644", "--file", str(keep[-1]), f"/etc/{name}"]
                argv += [*_hide(self._backend.private), *self._own_folders(), *self._as_nobody()]
                if self._backend.cgroups:
                    self._cgroups = self._backend.cgroups.child(self.spec.limits)
                    undo.callback(self._cgroups.remove)
                    argv = ["/bin/sh", "-c", JOIN_CGROUPS, "sh", *self._cgroups.entrances(), "--", *argv]
                process = spawn([*argv, *scripts.keeper()], {}, keep)
            undo.pop_all()
            self._keeper = json.loads(info.read() or "{}").get("child-pid")
        return process

    def end(self) -> None:
        # The kernel lets process 1 of a namespace be reaped only after all the others, and bwrap waits for it.
        if self._keeper and self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._keeper, signal.SIGKILL)
        self.process.wait()
        if self._cgroups:
            self._cgroups.remove()

    async def memory_kills(self, status: int) -> int:
        return self._cgroups.memory_kills() if self._cgroups else 0

    def _own_folders(self) -> list[str]:
        limits = self.spec.limits
        options = ["--bind", str(self.spec.workspace), WORKSPACE, "--chdir", "/"]
        for inside, size in (("/tmp", limits.tmp), ("/dev/shm", limits.tmp // 2)):
            options += ["--perms", "1777", "--size", str(size), "--tmpfs", inside]
        mounts = {**self.spec.mounts, self.pipes: self.scratch.path, f"{BIN}/rg": ripgrep()}
        for inside, source in mounts.items():
            options += ["--dir", os.path.dirname(inside), "--ro-bind-try", str(source), inside]
        return [*options, "--remount-ro", "/dev", "--remount-ro", "/"]

    def _as_nobody(self) -> list[str]:
        user = str(NOBODY)
        if not self._backend.owner:
            return ["--unshare-user", "--disable-userns", "--uid", user, "--gid", user, "--"]
        # In a user namespace made by root, the sandbox's user would be the real root. So change the real user.
        return [
            *("--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--"),
            *("setpriv", "--reuid", user, "--regid", user, "--clear-groups", "--inh-caps=-all"),
            *("--pdeathsig", "keep", "--"),
        ]


def _system_options() -> list[str]:
    options = [
        *("--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
        *("--as-pid-1", "--die-with-parent", "--new-session", "--hostname", "sandbox"),
        *("--proc", "/proc", "--dev", "/dev", "--dir", "/etc"),
    ]
    for folder in SYSTEM_FOLDERS:
        if os.path.islink(folder):
            options += ["--symlink", os.readlink(folder), folder]
        elif os.path.isdir(folder):
            options += ["--ro-bind", folder, folder]
    shared = [str(path) for pattern in SHARED_ETC for path in Path("/etc").glob(pattern)]
    path = f"{SYSTEM_PATH}:{BIN}"
    if not shutil.which("python3", path=SYSTEM_PATH):
        # The host's only Python is the server's, from pyenv or uv. Its packages, in a venv, stay outside.
        options += ["--dir", os.path.dirname(sys.base_prefix)]
        shared.append(sys.base_prefix)
        path += f":{sys.base_prefix}/bin"
    for source in shared:
        options += ["--ro-bind-try", source, source]
    return [*options, "--setenv", "PATH", path]


def _hide(private: Sequence[Path]) -> list[str]:
    """Covers those of the server's files that lie in a system folder, such as /usr/src/app. `private` is sorted."""
    needed = [
        Path(folder) for folder in (*SYSTEM_PATH.split(":"), "/usr/lib", "/usr/share", "/usr/local/lib")
    ]
    covered: list[Path] = []
    options = []
    for path in private:
        visible = any(map(path.is_relative_to, SYSTEM_FOLDERS)) and not any(map(path.is_relative_to, covered))
        if not visible or any(folder.is_relative_to(path) for folder in needed):
            continue
        if path.is_dir():
            covered.append(path)
            options += ["--tmpfs", str(path), "--remount-ro", str(path)]
        elif path.exists():
            options += ["--ro-bind", "/dev/null", str(path)]
    return options
