import os
from pathlib import Path

import pytest

from delphi_agent.errors import ConfigError
from delphi_agent.sandbox import choose
from delphi_agent.sandbox.base import SandboxError, SandboxSpec
from delphi_agent.sandbox.choose import choose_backend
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


async def test_the_host_is_never_chosen_unasked(broken_bwrap, no_docker, caplog):
    assert await choose_backend(Settings(environ=no_docker)) is None
    with pytest.raises(ConfigError, match=r"PI_SANDBOX=bubblewrap.*No permissions"):
        await choose_backend(Settings(sandbox="bubblewrap"))
    with pytest.raises(ConfigError, match="PI_SANDBOX=docker"):
        await choose_backend(Settings(sandbox="docker", environ=no_docker))
    assert "bubblewrap: The sandbox did not start: bwrap: No permissions" in caplog.text
    assert "docker: Cannot connect" in caplog.text


async def test_rlimits_are_not_enough_for_tenants_unless_asked_for(monkeypatch, no_docker, caplog):
    def refuse():
        raise SandboxError("The true cause.")

    monkeypatch.setattr(choose, "require_cgroups", refuse)
    assert (await choose_backend(Settings(environ=no_docker))).name == "bubblewrap"
    assert await choose_backend(Settings(auth="keys", environ=no_docker)) is None
    assert "starve another's. The true cause." in caplog.text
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
