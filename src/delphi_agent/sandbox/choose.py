"""Picks the back end that works on this host."""

import asyncio
import os
import tempfile
from pathlib import Path

from delphi_agent.capacity.plan import Capacity
from delphi_agent.errors import ConfigError
from delphi_agent.sandbox.base import Backend, Limits, SandboxError, SandboxSpec
from delphi_agent.sandbox.bubblewrap import BubblewrapBackend
from delphi_agent.sandbox.cgroups import own_cgroups
from delphi_agent.sandbox.docker import DockerBackend
from delphi_agent.sandbox.host import HostBackend
from delphi_agent.sandbox.leftovers import Scratch
from delphi_agent.settings.schema import Settings

TRIAL_LIMITS = Limits(cpu_quota=100_000, memory=1 << 27, pids=32, disk=1 << 20)
MEND_BUBBLEWRAP = (
    "It needs bubblewrap 0.7 or later and the right to make namespaces, which containers and Ubuntu's "
    "AppArmor (kernel.apparmor_restrict_unprivileged_userns) may withhold."
)
MEND_CGROUPS = (
    "Run the server as root or in a systemd unit with Delegate=yes, or set PI_SANDBOX=bubblewrap to accept "
    "per-process limits."
)


async def choose_backend(settings: Settings, capacity: Capacity | None = None) -> Backend | None:
    """The back end that PI_SANDBOX names, or else the first that works. None means no commands."""
    if settings.sandbox == "none":
        return HostBackend()
    for name, attempt in CANDIDATES.items():
        if settings.sandbox in (name, None):
            try:
                backend, _ = await attempt(settings)
            except SandboxError as error:
                if settings.sandbox:
                    raise ConfigError(f"PI_SANDBOX={name} does not work here. {error}") from error
            else:
                return backend
    return None


async def diagnose(settings: Settings) -> list[tuple[str, bool, str]]:
    """For each back end: its name, whether it works, and a detail or how to mend it."""
    findings = []
    for name, attempt in CANDIDATES.items():
        try:
            findings.append((name, True, (await attempt(settings))[1]))
        except SandboxError as error:
            findings.append((name, False, str(error)))
    if settings.sandbox == "none":
        findings.append(("none", True, "commands run on this host, with nothing to confine them"))
    return findings


async def _bubblewrap(settings: Settings) -> tuple[Backend, str]:
    backend = BubblewrapBackend(await asyncio.to_thread(own_cgroups), _server_files(settings))
    workspace = Scratch()
    try:
        sandbox = await backend.start(SandboxSpec(workspace.path, TRIAL_LIMITS))
        await sandbox.close()
    except SandboxError as error:
        raise SandboxError(f"{str(error).rstrip('.')}. {MEND_BUBBLEWRAP}") from error
    finally:
        workspace.remove()
    if backend.cgroups:
        return backend, f"limits through cgroups v{backend.cgroups.version}"
    if settings.auth and settings.sandbox != "bubblewrap":
        raise SandboxError(f"Without cgroups one tenant's commands could starve another's. {MEND_CGROUPS}")
    return backend, "limits per process (rlimits), since this process may not make cgroups"


async def _docker(settings: Settings) -> tuple[Backend, str]:
    variables = {name: value for name, value in settings.environ.items() if name.startswith("DOCKER_")}
    backend = DockerBackend(settings.sandbox_image, {**os.environ, **variables})
    await backend.check(backend.image)
    return backend, f"image {backend.image}"


def _server_files(settings: Settings) -> list[Path]:
    named = [
        ".env",
        "delphi.yaml",
        settings.environ.get("PI_CONFIG"),
        os.path.expanduser("~"),
        settings.snapshot_dir,
    ]
    return [
        *(Path.cwd(), Path(tempfile.gettempdir()), settings.data_dir, settings.workspaces_root),
        *(*settings.skills_dirs, *settings.prompts_dirs, *settings.resources_dirs),
        *(Path(name) for name in named if name),
    ]


CANDIDATES = {"bubblewrap": _bubblewrap, "docker": _docker}
