import os
from pathlib import Path

import pytest

from delphi_agent.errors import ConfigError
from delphi_agent.sandbox import choose
from delphi_agent.sandbox.base import SandboxError, SandboxSpec
from delphi_agent.sandbox.cgroups import own_cgroups
from delphi_agent.sandbox.choose import choose_backend, diagnose
from delphi_agent.settings.schema import Settings
from tests.support.sandboxes import LIMITS, settings_for


@pytest.fixture
def no_docker(tmp_path):
    return {"DOCKER_HOST": f"unix://{tmp_path}/absent"}


@pytest.fixture
def broken_bwrap(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


async def test_bubblewrap_comes_first():
    assert (await choose_backend(Settings())).name == "bubblewrap"


async def test_docker_comes_next(broken_bwrap, request):
    settings = settings_for("docker", request).model_copy(update={"sandbox": None})
    assert (await choose_backend(settings)).name == "docker"


async def test_the_host_is_never_chosen_unasked(broken_bwrap, no_docker):
    assert await choose_backend(Settings(environ=no_docker)) is None
    with pytest.raises(ConfigError, match=r"PI_SANDBOX=bubblewrap.*No permissions"):
        await choose_backend(Settings(sandbox="bubblewrap"))
    with pytest.raises(ConfigError, match="PI_SANDBOX=docker"):
        await choose_backend(Settings(sandbox="docker", environ=no_docker))
    findings = await diagnose(Settings(environ=no_docker))
    assert [finding[:2] for finding in findings] == [("bubblewrap", False), ("docker", False)]
    assert "AppArmor" in findings[0][2]


async def test_rlimits_are_not_enough_for_tenants_unless_asked_for(monkeypatch, no_docker):
    monkeypatch.setattr(choose, "own_cgroups", lambda: None)
    assert (await choose_backend(Settings(environ=no_docker))).name == "bubblewrap"
    assert await choose_backend(Settings(auth="keys", environ=no_docker)) is None
    assert (await choose_backend(Settings(auth="keys", sandbox="bubblewrap"))).name == "bubblewrap"


async def test_docker_pulls_nothing_and_names_what_is_missing(request, tmp_path):
    backend = await choose_backend(settings_for("docker", request))
    with pytest.raises(SandboxError, match="no image 'absent-image'"):
        await backend.start(SandboxSpec(tmp_path, LIMITS, image="absent-image"))
    with pytest.raises(SandboxError, match="absent-network"):
        await backend.start(SandboxSpec(tmp_path, LIMITS, network="absent-network"))


async def test_a_server_that_lives_under_usr_is_hidden(tmp_path, monkeypatch):
    folder = Path("/usr/share/doc")
    assert any(folder.iterdir())
    monkeypatch.chdir(folder)
    backend = await choose_backend(Settings(sandbox="bubblewrap", data_dir=Path("/usr/bin/tac")))
    tmp_path.chmod(0o755)
    sandbox, chunks = await backend.start(SandboxSpec(tmp_path, LIMITS)), []
    await sandbox.run(["bash", "-c", f"ls -A {folder}; test -s /usr/bin/tac || echo hidden"], chunks.append)
    await sandbox.close()
    assert chunks == [b"hidden\n"]


def test_cgroups_v2_files(tmp_path, monkeypatch):
    """On plain folders: this shows what is written where, not that a kernel obeys it."""
    own = tmp_path / "mount" / "delphi.service"
    own.mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/delphi.service\n")
    (tmp_path / "mountinfo").write_text(
        f"1 2 0:3 / {own.parent} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
    )
    (own / "cgroup.type").write_text("domain\n")
    (own / "cgroup.controllers").write_text("cpu io memory pids\n")
    monkeypatch.setattr("time.sleep", lambda seconds: None)

    (own / "cgroup.procs").write_text(f"1\n{os.getpid()}\n")
    assert own_cgroups(tmp_path) is None

    (own / "cgroup.procs").write_text(f"{os.getpid()}\n")
    child = own_cgroups(tmp_path).child(LIMITS).folders["cpu"]
    assert (own / "delphi-server" / "cgroup.procs").read_text() == "0"
    assert (own / "cgroup.subtree_control").read_text() == "+cpu +memory +pids"
    assert child.parent == own
    written = {path.name: path.read_text() for path in child.iterdir()}
    assert written == {"cpu.max": "100000 100000", "memory.max": str(LIMITS.memory), "pids.max": "48"}
