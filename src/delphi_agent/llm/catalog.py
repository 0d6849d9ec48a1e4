"""The models that a server offers."""

from collections.abc import Sequence

from delphi_agent.errors import BadRequest, ConfigError
from delphi_agent.llm.models import Model

_DEEPSEEK = Model(
    id="deepseek-v4-pro",
    name="DeepSeek V4 Pro",
    provider="deepseek",
    api="anthropic-messages",
    base_url="https://api.deepseek.com/anthropic",
    context_window=1_048_576,
    max_tokens=262_144,
)
_CLAUDE = Model(
    id="claude-sonnet-5-5",
    name="Claude Sonnet 5.5",
    provider="anthropic",
    api="anthropic-messages",
    base_url="https://api.anthropic.com",
    context_window=1_000_000,
    max_tokens=64_000,
    images=True,
    thinking="adaptive",
)
_GPT = Model(
    id="gpt-5.6-terra",
    name="GPT-5.6 Terra",
    provider="openai",
    api="openai-completions",
    base_url="https://api.openai.com/v1",
    context_window=900_000,  # its million, less room for the output
    max_tokens=64_000,
    images=True,
    effort="none",  # with any other, Chat Completions refuses tools
)

# None has prices: those change, and a wrong cost is worse than none.
BUILTIN_MODELS = [
    _DEEPSEEK,
    _DEEPSEEK.model_copy(update={"id": "deepseek-flash", "name": "DeepSeek Flash", "images": True}),
    _CLAUDE,
    _CLAUDE.model_copy(update={"id": "claude-opus-5-5", "name": "Claude Opus 5.5"}),
    _GPT,
    _GPT.model_copy(update={"id": "gpt-5.6-sol", "name": "GPT-5.6 Sol"}),
]


class ModelCatalog:
    def __init__(
        self, models: Sequence[Model], default_provider: str | None = None, default_id: str | None = None
    ) -> None:
        self.models = list(models)
        if not self.models:
            raise ConfigError("pi.models lists no model.")
        self._names = [f"{model.provider}/{model.id}" for model in self.models]
        if twice := next((name for name in self._names if self._names.count(name) > 1), None):
            raise ConfigError(f"pi.models lists {twice} twice.")
        self.default = self.models[0]
        try:
            self.default = self.find(default_provider, default_id)
        except BadRequest as error:
            raise ConfigError(f"pi.defaults: {error}") from None

    def find(self, provider: str | None, model_id: str | None) -> Model:
        """The model that fits what is given. Of several, the default provider's wins, then the first."""
        fitting = [
            model
            for model in (self.default, *self.models)
            if (not provider or model.provider == provider) and (not model_id or model.id == model_id)
        ]
        if not fitting:
            wanted = f"{provider or '*'}/{model_id or '*'}"[:200]
            raise BadRequest(f"There is no model {wanted}. Available: {', '.join(self._names)}.")
        return next((model for model in fitting if model.provider == self.default.provider), fitting[0])
