"""Every setting and its default. `Settings` holds the variables, and `Settings.pi` the settings file."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from delphi_agent.llm.models import Model, Section

Access = Literal["allow", "ask", "deny"]


class Quota(Section):
    max_concurrent_sessions: int = 50
    daily_token_limit: int = 100_000_000
    max_turns: PositiveInt = 200
    max_subagents: int = 100
    cpu_quota: PositiveInt = 100_000  # microseconds per 100 ms
    memory_limit: int = 1 << 30  # bytes; written as 1g
    pids_limit: PositiveInt = 256
    workspace_limit: int = 2 << 30
    rpm: int = 600
    deny_tools: list[str] = Field(default_factory=list)  # names, globs or categories
    share_sessions: bool = False


class McpServer(Section):
    url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    command: str | None = None
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    timeout_seconds: float = 60


class AgentSandbox(Section):
    image: str | None = None
    network: str = "none"
    cpu_quota: PositiveInt | None = None
    memory_limit: int | None = None
    pids_limit: PositiveInt | None = None


class AgentLimits(Section):
    max_tokens: PositiveInt | None = None  # per run, subagents and summaries included
    max_turns: PositiveInt | None = None


Overridable = Literal["systemPrompt", "provider", "modelId", "tools", "outputSchema"]


class AgentSettings(Section):
    description: str = ""
    system_prompt: str | None = None
    provider: str | None = None
    model_id: str | None = None
    fallback_model_id: str | None = None
    tenants: list[str] | None = None  # default: all
    overridable: list[Overridable] = Field(default_factory=list)
    tools: dict[str, Access] | None = None  # by name or glob; unlisted tools are denied. Default: allow all
    mcp_servers: dict[str, McpServer] = Field(default_factory=dict)
    sandbox: AgentSandbox = Field(default_factory=AgentSandbox)
    limits: AgentLimits = Field(default_factory=AgentLimits)


class Defaults(Section):
    provider: str | None = None
    model_id: str | None = None
    agent: str | None = None  # for a new session that names none


class FileSettings(Section):
    models: list[Model] = Field(default_factory=list)
    defaults: Defaults = Field(default_factory=Defaults)
    api_keys: list[str] = Field(default_factory=list)
    agents: dict[str, AgentSettings] = Field(default_factory=dict)


class Settings(BaseModel):
    host: str = "127.0.0.1"
    port: int = 8080
    data_dir: Path = Path(".delphi")
    workspaces_root: Path = Path(".delphi/workspaces")
    mongodb_uri: str | None = None
    redis_url: str | None = None
    redis_prefix: str = "delphi"
    bucket: str | None = None  # an S3 bucket or a file:// URL
    s3_endpoint: str | None = None
    s3_access_key: str | None = None
    s3_secret_key: str | None = None
    s3_path_style: bool = False
    s3_region: str | None = None
    sandbox: Literal["bubblewrap", "docker", "none"] | None = None
    sandbox_image: str = "delphi-sandbox"
    node_id: str | None = None
    lease_ttl_ms: int = 10_000
    run_max_ttl_ms: int = 1_800_000
    lock_ttl_ms: int = 30_000
    drain_timeout_seconds: float = 1800
    abort_grace_seconds: float = 10
    skills_dirs: list[Path] = [Path("skills")]
    prompts_dirs: list[Path] = [Path("prompts")]
    resources_dirs: list[Path] = [Path("resources")]
    builtin_tools: bool = True
    strict_orchestrator: bool = False
    auth: Literal["gateway", "keys", "jwt"] | None = None
    cors_origins: list[str] = []
    pi: FileSettings = Field(default_factory=FileSettings)
    environ: dict[str, Any] = Field(default_factory=dict, repr=False)  # the environment over .env

    def quota(self, tenant: str) -> Quota:
        return Quota()
