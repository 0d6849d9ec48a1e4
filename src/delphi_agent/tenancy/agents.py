"""What a session runs as: an agent's settings, combined with the session's own choices."""

from dataclasses import dataclass

from delphi_agent.errors import BadRequest
from delphi_agent.llm.catalog import ModelCatalog
from delphi_agent.llm.models import Model
from delphi_agent.settings.schema import AgentSettings
from delphi_agent.store.records import Options, RunInput

DEFAULT_SYSTEM_PROMPT = (
    "You are a capable assistant. Your files are in /workspace, where relative paths start, and they are "
    "kept between messages. Use your tools to do the work and to check it, rather than describing what could "
    "be done. Be concise, and say plainly when something failed."
)
# For sessions that run as no named agent.
PLAIN_AGENT = AgentSettings(overridable=["systemPrompt", "provider", "modelId", "tools", "outputSchema"])


@dataclass(frozen=True)
class ResolvedAgent:
    """An agent whose model and system prompt have been decided for one session."""

    name: str | None
    settings: AgentSettings
    model: Model
    fallback: Model | None
    system_prompt: str

    def check_overrides(self, input: RunInput) -> None:
        """Refuses a request that sets something which this agent does not let requests set."""
        allowed = set(self.settings.overridable)
        given = {
            "systemPrompt": input.options.system_prompt,
            "provider": None if "modelId" in allowed else input.options.provider,
            "modelId": input.options.model_id,
            "tools": input.tools or None,
            "outputSchema": input.output_schema,
        }
        for key, value in given.items():
            if value is not None and key not in allowed:
                raise BadRequest(f"The agent {self.name} does not let a request set {key}.")


def resolve(name: str | None, agent: AgentSettings, models: ModelCatalog, options: Options) -> ResolvedAgent:
    # The session may have made its choices under an earlier agent, so they count only if this one allows it.
    if (options.provider or options.model_id) and {"provider", "modelId"} & set(agent.overridable):
        model = models.find(options.provider, options.model_id)
    else:
        model = models.find(agent.provider, agent.model_id)
    own_prompt = options.system_prompt if "systemPrompt" in agent.overridable else None
    system_prompt = own_prompt or agent.system_prompt or DEFAULT_SYSTEM_PROMPT
    fallback = models.find(None, agent.fallback_model_id) if agent.fallback_model_id else None
    return ResolvedAgent(name, agent, model, fallback, system_prompt)
