"""What a session runs as: its agent, model and system prompt, from the settings and its own choices."""

from dataclasses import dataclass

from delphi_agent.errors import BadRequest
from delphi_agent.llm.catalog import ModelCatalog
from delphi_agent.llm.models import Model
from delphi_agent.protocol.requests import NewSession
from delphi_agent.settings.schema import AgentSettings, Settings
from delphi_agent.store.records import Options, RunInput

DEFAULT_SYSTEM_PROMPT = (
    "You are a capable assistant. Your files are in /workspace, where relative paths start, and they are "
    "kept between messages. Use your tools to do the work and to check it, rather than describing what could "
    "be done. Be concise, and say plainly when something failed."
)
_PLAIN = AgentSettings(overridable=["systemPrompt", "provider", "modelId", "tools", "outputSchema"])


@dataclass(frozen=True)
class ResolvedAgent:
    name: str | None
    agent: AgentSettings
    model: Model
    fallback: Model | None
    system_prompt: str


def agents_of(settings: Settings, tenant: str) -> dict[str, AgentSettings]:
    return {name: a for name, a in settings.pi.agents.items() if a.tenants is None or tenant in a.tenants}


def resolve(settings: Settings, models: ModelCatalog, tenant: str, options: Options) -> ResolvedAgent:
    name, agent = options.agent or settings.pi.defaults.agent, _PLAIN
    if name:
        known = agents_of(settings, tenant)
        if name not in known:
            raise BadRequest(f"There is no agent {name!r}. The agents are: {', '.join(known) or 'none'}.")
        agent = known[name]
    # A choice made before the session took this agent must not outrank it.
    if (options.provider or options.model_id) and {"provider", "modelId"} & set(agent.overridable):
        model = models.find(options.provider, options.model_id)
    else:
        model = models.find(agent.provider, agent.model_id)
    own_prompt = options.system_prompt if "systemPrompt" in agent.overridable else None
    fallback = models.find(None, agent.fallback_model_id) if agent.fallback_model_id else None
    return ResolvedAgent(
        name, agent, model, fallback, own_prompt or agent.system_prompt or DEFAULT_SYSTEM_PROMPT
    )


def options_of(request: NewSession) -> Options:
    return Options(
        name=request.name,
        agent=request.agent,
        system_prompt=request.system_prompt,
        provider=request.provider,
        model_id=request.model_id,
    )


def merge(old: Options, new: Options) -> Options:
    changes = {key: value for key, value in vars(new).items() if value is not None}
    if new.provider or new.model_id:  # the two name one model
        changes |= {"provider": new.provider, "model_id": new.model_id}
    return old.model_copy(update=changes) if changes else old


def check_overrides(profile: ResolvedAgent, input: RunInput) -> None:
    allowed = set(profile.agent.overridable)
    given = {
        "systemPrompt": input.options.system_prompt,
        "provider": None if "modelId" in allowed else input.options.provider,
        "modelId": input.options.model_id,
        "tools": input.tools or None,
        "outputSchema": input.output_schema,
    }
    for key, value in given.items():
        if value is not None and key not in allowed:
            raise BadRequest(f"The agent {profile.name} does not let a request set {key}.")
