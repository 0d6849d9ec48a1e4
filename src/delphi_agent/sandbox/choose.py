"""Picks the back end that works on this host, and that can do what the settings ask for."""

import asyncio
import json
import logging
import os
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from delphi_agent.capacity.plan import Capacity, measure_capacity
from delphi_agent.errors import ConfigError
from delphi_agent.sandbox.base import Backend, Limits, SandboxError, SandboxSpec, in_megabytes
from delphi_agent.sandbox.bubblewrap import BubblewrapBackend
from delphi_agent.sandbox.cgroups import require_cgroups
from delphi_agent.sandbox.docker import DockerBackend
from delphi_agent.sandbox.host import HostBackend
from delphi_agent.sandbox.leftovers import Scratch
from delphi_agent.sandbox.pool import Pool
from delphi_agent.sandbox.programs import output_of
from delphi_agent.sandbox.remedies import mend_bubblewrap
from delphi_agent.settings.schema import Quota, Settings

log = logging.getLogger(__name__)

TRIAL_LIMITS = Limits(cpu_quota=100_000, memory=1 << 27, pids=32, disk=1 << 20)
DEFAULT_IMAGE = Settings.model_fields["sandbox_image"].default
DOCKER_KEYS = ("image", "network")
LIMIT_KEYS = ("cpu_quota", "memory_limit", "pids_limit")
CANNOT_HONOUR = {"bubblewrap": DOCKER_KEYS, "docker": (), "none": (*DOCKER_KEYS, *LIMIT_KEYS)}


class _Setting(NamedTuple):
    """Something that the operator has set for sandboxes: in an agent, in a quota, or by PI_SANDBOX_IMAGE."""

    name: str  # as the operator writes it
    key: str
    value: str | int
    optional: bool = False  # a back end that cannot honour it only warns


@dataclass
class Choice:
    backend: Backend | None = None
    detail: str = ""
    warnings: list[str] = field(default_factory=list)  # what limits the back end that was chosen
    passed_over: list[str] = field(default_factory=list)  # why each earlier one does not work


async def choose_backend(settings: Settings, capacity: Capacity | None = None) -> Backend | None:
    """The back end that PI_SANDBOX names, or else the first that works. None means no commands."""
    choice = await choose(
        settings, capacity or await asyncio.to_thread(measure_capacity, settings.memory_limit)
    )
    for line in [*choice.passed_over, *choice.warnings]:
        log.warning("Sandbox: %s", line)
    return choice.backend


async def choose(settings: Settings, capacity: Capacity) -> Choice:
    """Raises ConfigError if the settings ask for what this host cannot do."""
    needs_docker = _asked_for(settings, DOCKER_KEYS)
    names: list[str] = [settings.sandbox] if settings.sandbox else ["bubblewrap", "docker"]
    passed_over = []
    for name in ["docker"] if needs_docker and not settings.sandbox else names:
        if ignored := _asked_for(settings, CANNOT_HONOUR[name]):
            raise ConfigError(
                f"PI_SANDBOX={name} cannot honour {', '.join(ignored)}. "
                "Unset PI_SANDBOX, or remove the setting."
            )
        try:
            choice = await ATTEMPTS[name](settings, capacity)
        except SandboxError as error:
            if settings.sandbox:
                raise ConfigError(f"PI_SANDBOX={name} does not work here. {error}") from error
            if needs_docker:
                raise ConfigError(
                    f"{needs_docker[0]} needs Docker, which does not work here. {error}"
                ) from error
            passed_over.append(f"{name}: {error}")
        else:
            assert choice.backend
            await _try_settings(settings, choice.backend)
            unused = [
                f"{setting.name} has no effect, since the sandbox is {name}."
                for setting in _given(settings, CANNOT_HONOUR[name])
            ]
            return replace(choice, warnings=[*choice.warnings, *unused], passed_over=passed_over)
    return Choice(passed_over=passed_over)


async def _bubblewrap(settings: Settings, capacity: Capacity) -> Choice:
    try:
        cgroups, no_cgroups = await asyncio.to_thread(require_cgroups), ""
    except SandboxError as error:
        cgroups, no_cgroups = None, str(error)
    pool = await asyncio.to_thread(Pool, capacity, cgroups)
    backend = await asyncio.to_thread(lambda: BubblewrapBackend(pool, _server_files(settings)))
    try:
        await _try(backend)
    except SandboxError as error:
        mend = await asyncio.to_thread(mend_bubblewrap, str(error))
        raise SandboxError(f"{str(error).rstrip('.')}. {mend}".strip()) from error
    await backend.sweep()
    if cgroups:
        return Choice(backend, f"limits through cgroups v{cgroups.version}", _unreachable(settings, pool))
    if settings.auth and settings.sandbox != "bubblewrap":
        raise SandboxError(
            f"With PI_AUTH it needs cgroups, or one tenant's commands could starve another's. {no_cgroups} "
            "Or set PI_SANDBOX=bubblewrap to accept limits per process."
        )
    return Choice(backend, "limits per process (rlimits)", [f"bubblewrap has no cgroups. {no_cgroups}"])


async def _docker(settings: Settings, capacity: Capacity) -> Choice:
    program = await asyncio.to_thread(shutil.which, "docker")
    if not program:
        raise SandboxError("Docker is not installed.")
    variables = {name: value for name, value in settings.environ.items() if name.startswith("DOCKER_")}
    environ = {**os.environ, **variables}
    daemon = json.loads(await output_of([program, "info", "--format={{json .}}"], environ, timeout=10))
    if errors := daemon.get("ServerErrors"):
        raise SandboxError(" ".join(errors))
    pool = Pool(capacity, memory=daemon.get("MemTotal", 0) * 3 // 4)
    backend = DockerBackend(program, settings.sandbox_image, environ, pool)
    await _try(backend)
    warnings = _unreachable(settings, pool)
    # Docker drops a limit that its kernel cannot enforce, and starts the container all the same.
    features = dict(zip(LIMIT_KEYS, ("CpuCfsQuota", "MemoryLimit", "PidsLimit"), strict=True))
    if dropped := tuple(key for key in LIMIT_KEYS if daemon.get(features[key]) is False):
        problem = (
            f"The Docker daemon cannot enforce {', '.join(dropped).replace('_', '-')}, since it lacks cgroup "
            "controllers. `docker info` says which."
        )
        if asked := _asked_for(settings, dropped):
            raise ConfigError(f"{asked[0]} cannot be honoured. {problem}")
        if settings.auth and not settings.sandbox:
            raise SandboxError(f"{problem} Set PI_SANDBOX=docker to accept that.")
        warnings.append(problem)
    return Choice(backend, f"image {backend.image}", warnings)


async def _none(settings: Settings, capacity: Capacity) -> Choice:
    return Choice(HostBackend(Pool(capacity)), "commands run on this host, with nothing to confine them")


async def _try(backend: Backend, key: str = "", value: str | int = "") -> None:
    """Starts a sandbox. Given a setting, it starts it with that, and runs a command."""
    workspace = await asyncio.to_thread(Scratch)
    spec = SandboxSpec(workspace.path, TRIAL_LIMITS)
    if isinstance(value, int):
        spec = replace(spec, limits=replace(TRIAL_LIMITS, **{key.removesuffix("_limit"): value}))
    elif key:
        spec = replace(spec, image=value) if key == "image" else replace(spec, network=value)
    try:
        sandbox = await backend.start(spec)
        try:
            if key and (status := await sandbox.run(["true"], lambda _: None)):
                raise SandboxError(f"The command `true` ended with status {status}.")
        finally:
            await sandbox.close()
    finally:
        await asyncio.to_thread(workspace.remove)


async def _try_settings(settings: Settings, backend: Backend) -> None:
    """Tries each image and network, and each limit that is lower than those that are known to work."""
    known = {"memory_limit": TRIAL_LIMITS.memory, "pids_limit": TRIAL_LIMITS.pids}
    tried = set()
    for name, key, value, optional in _given(settings, (*DOCKER_KEYS, *known)):
        if not optional and (key, value) not in tried and (isinstance(value, str) or value < known[key]):
            tried.add((key, value))
            try:
                await _try(backend, key, value)
            except SandboxError as error:
                raise ConfigError(f"No command can run with {name} = {value}. {error}") from error


def _unreachable(settings: Settings, pool: Pool) -> list[str]:
    """A limit is only a ceiling, so one that this node cannot reach does not stop the start."""
    return [
        f"{setting.name} is more than the {in_megabytes(pool.memory.whole)} of all sandboxes here."
        for setting in _given(settings, ("memory_limit",))
        if not setting.optional and int(setting.value) > pool.memory.whole
    ]


def _given(settings: Settings, keys: tuple[str, ...]) -> list[_Setting]:
    """Every place where one of these keys is set.

    A value that only spells out the default is optional, so that a copy of a sample file works everywhere.
    """
    found = []
    for agent_name, agent in settings.pi.agents.items():
        for key in keys:
            if (value := getattr(agent.sandbox, key)) and (key, value) != ("network", "none"):
                found.append(_Setting(f"pi.agents.{agent_name}.sandbox.{key.replace('_', '-')}", key, value))
    overrides = {f"overrides.{tenant}": quota for tenant, quota in settings.pi.quota.overrides.items()}
    for place, quota in {"defaults": settings.pi.quota.defaults, **overrides}.items():
        for key in keys:
            if key in quota.model_fields_set:
                name, value = f"pi.quota.{place}.{key.replace('_', '-')}", getattr(quota, key)
                found.append(_Setting(name, key, value, value == Quota.model_fields[key].default))
    if "image" in keys and "sandbox_image" in settings.model_fields_set:
        # While PI_SANDBOX is unset, the image is for the case that only Docker works.
        optional = not settings.sandbox or settings.sandbox_image == DEFAULT_IMAGE
        found.append(_Setting("PI_SANDBOX_IMAGE", "image", settings.sandbox_image, optional))
    return found


def _asked_for(settings: Settings, keys: tuple[str, ...]) -> list[str]:
    """The names of the settings that stop the start unless they are honoured."""
    return [setting.name for setting in _given(settings, keys) if not setting.optional]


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


ATTEMPTS = {"bubblewrap": _bubblewrap, "docker": _docker, "none": _none}
