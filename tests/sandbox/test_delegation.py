"""cgroups v2 on plain folders. This shows what is written where, not that a kernel obeys it."""

import errno
import os

import pytest

from delphi_agent.sandbox import delegation
from delphi_agent.sandbox.base import SandboxError
from delphi_agent.sandbox.cgroups import Cgroups, own_cgroups, require_cgroups
from delphi_agent.sandbox.remedies import mend_bubblewrap
from tests.support.sandboxes import LIMITS, MB

ALL = "cpu io memory pids"


class Host:
    def __init__(self, folder, monkeypatch):
        self.proc, self.mount, self._patch = folder, folder / "mount", monkeypatch
        self.mount.mkdir()
        (self.mount / "cgroup.controllers").write_text(ALL)
        (folder / "mountinfo").write_text(f"1 2 0:3 / {self.mount} rw shared:4 - cgroup2 cgroup2 rw\n")
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        monkeypatch.setattr(delegation, "SYSTEMD", folder / "systemd")
        monkeypatch.setattr(delegation, "RUNTIME", folder / "run")

    def group(self, name, controllers=ALL, others=()):
        group = self.mount / name
        group.mkdir(parents=True, exist_ok=True)
        (group / "cgroup.type").write_text("domain\n")
        (group / "cgroup.controllers").write_text(controllers)
        (group / "cgroup.procs").write_text("".join(f"{pid}\n" for pid in (*others, os.getpid())))
        (self.proc / "cgroup").write_text(f"0::/{name}\n")
        return group

    def systemd(self, busctl="exit 1"):
        (self.proc / "systemd").mkdir()
        (self.proc / "busctl").write_text(f"#!/bin/bash\n{busctl}\n")
        (self.proc / "busctl").chmod(0o755)
        self._patch.setenv("PATH", f"{self.proc}:{os.environ['PATH']}")


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


def files_of(cgroups):
    return {path.name: path.read_text() for path in cgroups.folders["cpu"].iterdir() if path.is_file()}


def test_in_a_container_its_init_moves_to_the_leaf_too_and_later_processes_find_the_same(host):
    own = host.group("", others=[1])
    assert own_cgroups(host.proc).folders["memory"] == own
    assert (own / "delphi-server/cgroup.procs").read_text().split() == ["1", str(os.getpid())]
    assert (own / "cgroup.subtree_control").read_text() == "+cpu +memory +pids"
    (host.proc / "cgroup").write_text("0::/delphi-server\n")
    assert own_cgroups(host.proc).folders["memory"] == own


def test_the_limits_of_a_pool_and_of_a_sandbox(host):
    host.group("delphi.service")
    pool = require_cgroups(host.proc).below("pool")
    pool.make_parent(900 * MB, 1 << 40, cpu_weight=50)
    assert files_of(pool) == {
        "cgroup.subtree_control": "+cpu +memory +pids",
        "cpu.weight": "50",
        "memory.max": str(900 * MB),
        "pids.max": "4194304",
    }
    assert files_of(pool.child(LIMITS)) == {
        "cpu.max": "100000 100000",
        "memory.max": str(256 * MB),
        "pids.max": "48",
    }


def test_what_counts_as_used(tmp_path):
    (tmp_path / "memory.current").write_text("1000\n")
    (tmp_path / "memory.stat").write_text(
        "anon 100\nshmem 200\ninactive_file 300\nactive_file 250\nslab_reclaimable 50\n"
    )
    (tmp_path / "memory.events").write_text("oom 0\noom_kill 2\n")
    group = Cgroups(2, {"memory": tmp_path})
    assert (group.memory_used(), group.memory_of_programs()) == (400, 300)
    assert (group.memory_kills(), group.reached_own_limit()) == (2, False)


def test_from_a_shell_it_asks_systemd_for_a_scope_and_keeps_its_limits(host):
    session = host.group("session-1.scope", "memory pids", others=[77])
    (session / "memory.max").write_text(str(300 * MB))
    host.group("template")
    (host.proc / "cgroup").write_text("0::/session-1.scope\n")
    host.systemd(
        f'cd {host.proc}; echo "$*" >asked; mv mount/template mount/$8; echo 0::/$8 >new; mv new cgroup'
    )
    assert require_cgroups(host.proc).name.startswith(f"delphi-{os.getpid()}-")
    asked = (host.proc / "asked").read_text()
    assert f"PIDs au 1 {os.getpid()} Delegate b true" in asked
    assert f"MemoryMax t {300 * MB}" in asked
    assert not (session / "delphi-server").exists()


@pytest.mark.parametrize(
    ("group", "uid", "said"),
    [
        ("delphi.service", 0, r"lacks controllers: cpu.*systemctl edit delphi.service.*Delegate=yes"),
        ("user@7.service/app.slice/a.service", 7, r"systemctl --user edit a.service"),
        ("session-1.scope", 7, r"\(No bus\).*loginctl enable-linger 7"),
        ("user@7.service/a.slice", 7, r"lacks controllers: cpu.*Delegate=cpu memory pids"),
    ],
)
def test_under_systemd_a_refusal_gives_the_cause_and_a_command(host, monkeypatch, group, uid, said):
    host.group(group, "memory pids", others=[77])
    host.systemd("echo No bus >&2; exit 1")
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    with pytest.raises(SandboxError, match=said):
        require_cgroups(host.proc)
    assert own_cgroups(host.proc) is None


def test_after_su_it_asks_the_systemd_of_the_new_user(host, monkeypatch):
    host.group("session-1.scope", "memory pids", others=[77])
    host.systemd('echo "$1 $DBUS_SESSION_BUS_ADDRESS" >&2; exit 1')
    monkeypatch.setattr(os, "geteuid", lambda: 7)
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", "unix:path=/run/user/0/bus")
    with pytest.raises(SandboxError, match=f"--user unix:path={host.proc}/run/7/bus"):
        require_cgroups(host.proc)


def test_a_session_without_a_bus_is_not_told_to_linger(host, monkeypatch):
    host.group("session-1.scope", "memory pids", others=[77])
    host.systemd()
    (host.proc / "run/7/systemd").mkdir(parents=True)
    monkeypatch.setattr(os, "geteuid", lambda: 7)
    with pytest.raises(SandboxError, match=r"has no D-Bus.*apt install dbus-user-session"):
        require_cgroups(host.proc)


def test_a_unit_cannot_get_a_controller_that_the_systemd_of_its_user_lacks(host, monkeypatch):
    host.group("user@7.service", "memory pids")
    host.group("user@7.service/app.slice/a.service", "memory pids")
    host.systemd()
    monkeypatch.setattr(os, "geteuid", lambda: 7)
    with pytest.raises(SandboxError, match=r"Delegate=cpu memory pids.*systemctl --user daemon-reexec"):
        require_cgroups(host.proc)


def test_other_causes(host):
    host.group("a", "cpu pids")
    (host.mount / "cgroup.controllers").write_text("cpu pids")
    with pytest.raises(SandboxError, match="cgroup_enable=memory"):
        require_cgroups(host.proc)
    (host.mount / "cgroup.controllers").write_text(ALL)
    host.group("a")
    assert "read-only. Start the container" in delegation.explain(OSError(errno.EROFS, ""), host.proc)
    assert "chown" in delegation.explain(OSError(errno.EACCES, ""), host.proc)


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("sys/kernel/apparmor_restrict_unprivileged_userns", "1", "apparmor_parser -r"),
        ("sys/user/max_user_namespaces", "0", "sysctl -w user.max_user_namespaces"),
        ("self/status", "CapEff:\t00000000a80425fb\nSeccomp:\t2", "seccomp profile"),
        ("self/attr/current", "docker-default (enforce)", "profile docker-default"),
    ],
)
def test_why_bubblewrap_may_not_make_namespaces(tmp_path, monkeypatch, file, text, said):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text)
    assert said in mend_bubblewrap("bwrap: setting up uid map: Permission denied", tmp_path)
    assert mend_bubblewrap("No space left on device", tmp_path) == ""
