"""Gets the server a version 2 cgroup that it may divide, or says why there is none."""

import errno
import os
import secrets
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from delphi_agent.capacity.limits import own_cgroup_folders, read_limits
from delphi_agent.sandbox.base import SandboxError

CONTROLLERS = ("cpu", "memory", "pids")
SERVER_GROUP = "delphi-server"
SYSTEMD = Path("/run/systemd/system")  # exists if systemd runs this machine
RUNTIME = Path("/run/user")  # has a folder for each user whose own systemd runs
SYSTEMD_SECONDS = 10

MEND_CONTAINER = (
    "Start the container with `docker run --privileged --cgroupns=private`, or use PI_SANDBOX=docker."
)
# A new login would not do: the user's systemd outlives it while another session is open, or if it lingers.
MEND_USER = (
    "Let systemd delegate to users: `sudo mkdir -p /etc/systemd/system/user@.service.d && "
    "printf '[Service]\\nDelegate=cpu memory pids\\n' | "
    "sudo tee /etc/systemd/system/user@.service.d/delegate.conf && sudo systemctl daemon-reload && "
    "XDG_RUNTIME_DIR=/run/user/$(id -u) systemctl --user daemon-reexec`."
)


def delegated(proc: Path) -> Path:
    """Version 2 limits a group's children only if it holds no process, so its processes move to a leaf."""
    folder = own_cgroup_folders(proc).get("")
    if not folder:
        raise SandboxError(
            "No cgroup file system is mounted. Mount one: `mount -t cgroup2 none /sys/fs/cgroup`."
        )
    if folder.name == SERVER_GROUP:  # a worker, or `delphi doctor` beside a server
        folder = folder.parent
    elif folder.suffix == ".scope" and SYSTEMD.exists() and not _is_ours_alone(folder):
        # This is a login session or a terminal. Its group is systemd's, and the shell lives in it.
        try:
            folder = _enter_new_scope(proc)
        except SandboxError:
            if _missing(folder) or not os.access(folder, os.W_OK):
                raise
    if missing := _missing(folder):
        raise SandboxError(
            f"The cgroup {folder} lacks controllers: {', '.join(missing)}. {_mend(folder, proc)}"
        )
    for tries_left in reversed(range(5)):
        if (folder / "cgroup.type").exists():  # only the root has none, and it may hold processes
            _move_to_leaf(folder)
        try:
            enable_controllers(folder)
            break
        except OSError as error:
            if error.errno != errno.EBUSY or not tries_left:  # EBUSY: a process was born meanwhile
                raise
    return folder


def enable_controllers(folder: Path) -> None:
    with open(folder / "cgroup.subtree_control", "wb", 0) as file:
        file.write(" ".join(f"+{name}" for name in CONTROLLERS).encode())


def explain(error: OSError, proc: Path) -> str:
    """Why a group could not be made, and how to mend that."""
    folders = own_cgroup_folders(proc)
    folder = folders.get("memory") or folders.get("", Path("/sys/fs/cgroup"))
    if error.errno == errno.EROFS:
        mend = "Set ProtectControlGroups=no in the server's unit." if SYSTEMD.exists() else MEND_CONTAINER
        return f"The cgroup file system is mounted read-only. {mend}"
    if error.errno == errno.EBUSY:
        return f"The cgroup {folder} holds processes that cannot be moved. {_mend(folder, proc)}"
    if isinstance(error, PermissionError):
        return f"The cgroup {folder} is not delegated to user {os.geteuid()}. {_mend(folder, proc)}"
    return f"No cgroup could be made in {folder}: {error.strerror}. {_mend(folder, proc)}"


def _mend(folder: Path, proc: Path) -> str:
    if "memory" in own_cgroup_folders(proc):
        return (
            "This host has cgroups v1, which need root and the cpu, memory and pids controllers. "
            "Run `sudo delphi serve`, or boot with systemd.unified_cgroup_hierarchy=1."
        )
    groups = [parent for parent in (folder, *folder.parents) if (parent / "cgroup.controllers").exists()]
    if groups and not (groups[-1] / "cgroup.type").exists() and (missing := _missing(groups[-1])):
        options = " ".join(f"cgroup_enable={name}" for name in missing)
        return f"The kernel has them switched off. Boot it with `{options}`."
    if not SYSTEMD.exists():
        if _missing(folder):
            return (
                "Enable them in the enclosing group, on the host if this is a container: "
                "`echo +cpu +memory +pids > <that group>/cgroup.subtree_control`."
            )
        return f"Run the server as root, or hand it the group: `sudo chown -R {os.geteuid()} {folder}`."
    if any(_missing(parent) for parent in groups if parent.match("user@*.service")):
        return MEND_USER  # no setting of a unit gets it what its user's systemd lacks
    if folder.suffix == ".service":
        user = "--user " * ("/user@" in str(folder))
        return f"Run `systemctl {user}edit {folder.name}`, add Delegate=yes under [Service], and restart it."
    return MEND_USER if os.geteuid() else "Start it with `systemd-run --scope -p Delegate=yes delphi serve`."


def _missing(folder: Path) -> list[str]:
    present = (folder / "cgroup.controllers").read_text().split()
    return [name for name in CONTROLLERS if name not in present]


def _is_ours_alone(folder: Path) -> bool:
    alone = (folder / "cgroup.procs").read_text().split() == [str(os.getpid())]
    return alone and not _missing(folder) and os.access(folder, os.W_OK)


def _move_to_leaf(folder: Path) -> None:
    """The others, such as a container's init, stay within the group and so under its limits."""
    (folder / SERVER_GROUP).mkdir(exist_ok=True)
    for pid in (folder / "cgroup.procs").read_text().split():
        with suppress(ProcessLookupError), open(folder / SERVER_GROUP / "cgroup.procs", "ab", 0) as file:
            file.write(f"{pid}\n".encode())


def _enter_new_scope(proc: Path) -> Path:
    """Does for this process what `systemd-run --scope -p Delegate=yes` does for a new one."""
    unit, limits = f"delphi-{os.getpid()}-{secrets.token_hex(4)}.scope", read_limits(proc)
    properties = [
        f"PIDs au 1 {os.getpid()}",
        "Delegate b true",
        "CollectMode s inactive-or-failed",
        f"MemoryMax t {limits.memory}",  # it must not escape the limits of the group that it leaves
        f"TasksMax t {limits.tasks}",
    ]
    call = (
        "call org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager "
        f"StartTransientUnit ssa(sv)a(sa(sv)) {unit} fail {len(properties)} {' '.join(properties)} 0"
    )
    uid, environ = os.geteuid(), dict(os.environ)
    argv = [shutil.which("busctl") or "busctl", "--user" if uid else "--system", *call.split()]
    if uid:  # after `su` or `sudo`, the environment names no bus, or another user's
        environ["DBUS_SESSION_BUS_ADDRESS"] = f"unix:path={RUNTIME}/{uid}/bus"
    try:
        done = subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=SYSTEMD_SECONDS)
        complaint = done.stderr.strip() if done.returncode else ""
    except (OSError, subprocess.TimeoutExpired) as error:
        complaint = str(error)
    deadline = time.monotonic() + SYSTEMD_SECONDS
    while not complaint and time.monotonic() < deadline:
        if (folder := own_cgroup_folders(proc)[""]).name == unit:
            return folder
        time.sleep(0.01)
    raise SandboxError(
        f"systemd delegated no cgroup to this process ({complaint or 'it was not moved'}). "
        f"{_mend_scope(uid)}, or install deploy/delphi.service."
    )


def _mend_scope(uid: int) -> str:
    if not uid:
        return "Start the server with `systemd-run --scope -p Delegate=yes delphi serve`"
    runtime = RUNTIME / str(uid)
    if not os.path.exists(runtime / "systemd"):
        return f"User {uid} has no systemd session. Run `sudo loginctl enable-linger {uid}`"
    if not os.path.exists(runtime / "bus"):
        return (
            f"The systemd session of user {uid} has no D-Bus. Run `sudo apt install dbus-user-session && "
            f"export XDG_RUNTIME_DIR={runtime} && systemctl --user daemon-reload && "
            "systemctl --user start dbus`"
        )
    return "Start the server with `systemd-run --user --scope -p Delegate=yes delphi serve`"
