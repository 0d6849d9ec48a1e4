import json
import os
import shutil
from pathlib import Path

import pytest

from delphi_agent.errors import ConfigError
from delphi_agent.sandbox import bubblewrap, choose
from delphi_agent.sandbox.base import SandboxError, SandboxSpec
from delphi_agent.sandbox.choose import choose_backend
from delphi_agent.sandbox.programs import output_of, ripgrep
from delphi_agent.settings.schema import Settings
from delphi_agent.tools.bash import BASH
from tests.support.sandboxes import LIMITS, settings_for, tool_context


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


def with_agent(settings, **sandbox):
    pi = type(settings.pi).model_validate({"agents": {"plain": {}, "crm": {"sandbox": sandbox}}})
    return settings.model_copy(update={"pi": pi})


@pytest.mark.parametrize(
    ("kind", "key", "value", "cause"),
    [
        ("bubblewrap", "image", "acme/pandas", "cannot honour"),
        ("bubblewrap", "network", "backend", "cannot honour"),
        ("bubblewrap", "pids-limit", 1, "No command can run"),
        ("none", "image", "acme/pandas", "cannot honour"),
        ("none", "memory-limit", "1g", "cannot honour"),
        ("docker", "image", "absent-image", "no image 'absent-image'"),
        ("docker", "network", "absent-network", "absent-network not found"),
        ("docker", "pids-limit", 1, "No command can run"),
    ],
)
async def test_a_setting_that_cannot_be_honoured_stops_the_start(settings, key, value, cause):
    with pytest.raises(ConfigError, match=f"pi.agents.crm.sandbox.{key}") as caught:
        await choose_backend(with_agent(settings, **{key: value}))
    assert cause in str(caught.value)


async def test_an_agent_that_needs_docker_gets_it_or_stops_the_start(request, no_docker):
    settings = settings_for("docker", request).model_copy(update={"sandbox": None})
    assert (await choose_backend(with_agent(settings, image=settings.sandbox_image))).name == "docker"
    assert (await choose_backend(with_agent(settings, network="none"))).name == "bubblewrap"
    with pytest.raises(ConfigError, match=r"crm\.sandbox\.image needs Docker.*Cannot connect"):
        await choose_backend(with_agent(Settings(environ=no_docker), image="any"))


@pytest.mark.parametrize("place", ["defaults", "overrides.acme"])
@pytest.mark.parametrize(
    ("kind", "key", "value", "cause"),
    [
        ("bubblewrap", "pids-limit", 1, "No command can run"),
        ("none", "memory-limit", "100m", "cannot honour"),
        ("none", "pids-limit", 100, "cannot honour"),
        ("none", "cpu-quota", 50_000, "cannot honour"),
    ],
)
async def test_a_quota_that_cannot_be_honoured_stops_the_start(place, kind, key, value, cause):
    quota = {"defaults": {key: value}} if place == "defaults" else {"overrides": {"acme": {key: value}}}
    with pytest.raises(ConfigError, match=f"{cause}.* pi.quota.{place}.{key}"):
        await choose_backend(Settings(sandbox=kind, pi={"quota": quota}))


async def test_the_servers_image_stops_the_start_if_docker_is_ruled_out(caplog):
    assert (await choose_backend(Settings(sandbox_image="mine"))).name == "bubblewrap"
    assert "PI_SANDBOX_IMAGE has no effect, since the sandbox is bubblewrap" in caplog.text
    for name in ("bubblewrap", "none"):
        with pytest.raises(ConfigError, match=f"PI_SANDBOX={name} cannot honour PI_SANDBOX_IMAGE"):
            await choose_backend(Settings(sandbox=name, sandbox_image="mine"))


async def test_a_default_that_is_spelled_out_only_warns(caplog):
    await choose_backend(Settings(sandbox="none"))
    assert "no effect" not in caplog.text
    await choose_backend(Settings(sandbox="none", pi={"quota": {"defaults": {"memory-limit": "1g"}}}))
    assert "pi.quota.defaults.memory-limit has no effect, since the sandbox is none" in caplog.text
    await choose_backend(Settings(sandbox="bubblewrap", sandbox_image="delphi-sandbox"))
    assert "PI_SANDBOX_IMAGE has no effect, since the sandbox is bubblewrap" in caplog.text


async def test_docker_keeps_the_operators_proxies_out_and_uses_its_context(docker, tmp_path, monkeypatch):
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.setenv("HTTPS_PROXY", proxy := "http://operator:hunter2@127.0.0.1:9")
    proxies = dict.fromkeys(["httpProxy", "httpsProxy", "ftpProxy", "allProxy", "noProxy"], proxy)
    (tmp_path / "config.json").write_text(json.dumps({"proxies": {"default": proxies}}))
    for words in (["create", "own", f"--docker=host={docker['DOCKER_HOST']}"], ["use", "own"]):
        await output_of([shutil.which("docker"), f"--config={tmp_path}", "context", *words], {}, 30)
    environ = {"DOCKER_CONFIG": str(tmp_path)}
    settings = Settings(sandbox="docker", sandbox_image=docker["PI_SANDBOX_IMAGE"], environ=environ)
    async with tool_context(tmp_path, settings) as context:
        text = (await BASH.run({"command": "env | grep -ci proxy; cat /proc/*/environ"}, context)).text
    assert text.startswith("0\n")
    assert "HOSTNAME=sandbox" in text
    assert "hunter2" not in text


async def test_mountinfo_does_not_show_where_the_server_is_installed(tmp_path, monkeypatch):
    (tmp_path / "secret-project").mkdir()
    installed = Path(shutil.copy(ripgrep(), tmp_path / "secret-project"))
    monkeypatch.setattr(bubblewrap, "ripgrep", lambda: installed)
    async with tool_context(tmp_path, Settings(sandbox="bubblewrap")) as context:
        text = (await BASH.run({"command": "rg /proc/self/mountinfo -e ."}, context)).text
    assert "/workspace" in text
    assert "secret-project" not in text
