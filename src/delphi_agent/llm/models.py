"""A model as the operator describes it."""

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveInt

from delphi_agent.llm.messages import Usage


class Section(BaseModel):
    """A part of the settings file: its keys are kebab-case, and an unknown one is an error."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        extra="forbid",
        defer_build=True,
    )


class Prices(Section):
    """Per million tokens. A cache price that is left out is the input price."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cache_read: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None

    def cost(self, usage: Usage) -> float:
        fresh = usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens
        return (
            fresh * self.input
            + usage.output_tokens * self.output
            + usage.cache_read_tokens * (self.input if self.cache_read is None else self.cache_read)
            + usage.cache_write_tokens * (self.input if self.cache_write is None else self.cache_write)
        ) / 1e6


class Model(Section):
    id: str
    provider: str
    api: str
    name: str = ""
    base_url: str = ""
    api_key_env: str | None = None  # default: <PROVIDER>_API_KEY; "" or "none" for a server that needs no key
    context_window: PositiveInt = 128_000
    max_tokens: PositiveInt = 8192
    images: bool = False
    prices: Prices | None = None
