"""Delphi Agent: a multi-tenant server for LLM agents.

The public names are imported on first use, so that a program pays only for the parts that it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_EXPORTS = {
    "agent.tools": ["Output", "ToolError"],
    "app": ["create_app"],
    "errors": [
        "BadRequest",
        "ConfigError",
        "Conflict",
        "DelphiError",
        "Forbidden",
        "Gone",
        "NotFound",
        "RateLimited",
        "TooLarge",
        "Unauthorized",
        "Unavailable",
    ],
    "llm.errors": ["ModelError"],
    "llm.provider": ["Provider"],
    "llm.scripted": ["ScriptedModel", "call", "fail", "say", "think"],
    "sdk.answers": ["allow", "deny", "tool_result"],
    "sdk.client": ["Delphi"],
    "protocol.events": ["Event"],
    "sdk.results": ["Result", "RunAborted", "RunFailed"],
    "sdk.run": ["Run"],
    "sdk.session": ["Session"],
    "sdk.tenant": ["Tenant"],
    "settings.load": ["load_settings"],
    "settings.schema": ["Settings"],
    "protocol.runs": ["ClientTool", "PendingInput"],
    "tenancy.identity": ["Caller"],
    "tools.context": ["ToolContext"],
    "tools.functions": ["tool"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if TYPE_CHECKING:
    from delphi_agent.agent.tools import Output as Output
    from delphi_agent.agent.tools import ToolError as ToolError
    from delphi_agent.app import create_app as create_app
    from delphi_agent.errors import BadRequest as BadRequest
    from delphi_agent.errors import ConfigError as ConfigError
    from delphi_agent.errors import Conflict as Conflict
    from delphi_agent.errors import DelphiError as DelphiError
    from delphi_agent.errors import Forbidden as Forbidden
    from delphi_agent.errors import Gone as Gone
    from delphi_agent.errors import NotFound as NotFound
    from delphi_agent.errors import RateLimited as RateLimited
    from delphi_agent.errors import TooLarge as TooLarge
    from delphi_agent.errors import Unauthorized as Unauthorized
    from delphi_agent.errors import Unavailable as Unavailable
    from delphi_agent.llm.errors import ModelError as ModelError
    from delphi_agent.llm.provider import Provider as Provider
    from delphi_agent.llm.scripted import ScriptedModel as ScriptedModel
    from delphi_agent.llm.scripted import call as call
    from delphi_agent.llm.scripted import fail as fail
    from delphi_agent.llm.scripted import say as say
    from delphi_agent.llm.scripted import think as think
    from delphi_agent.protocol.events import Event as Event
    from delphi_agent.protocol.runs import ClientTool as ClientTool
    from delphi_agent.protocol.runs import PendingInput as PendingInput
    from delphi_agent.sdk.answers import allow as allow
    from delphi_agent.sdk.answers import deny as deny
    from delphi_agent.sdk.answers import tool_result as tool_result
    from delphi_agent.sdk.client import Delphi as Delphi
    from delphi_agent.sdk.results import Result as Result
    from delphi_agent.sdk.results import RunAborted as RunAborted
    from delphi_agent.sdk.results import RunFailed as RunFailed
    from delphi_agent.sdk.run import Run as Run
    from delphi_agent.sdk.session import Session as Session
    from delphi_agent.sdk.tenant import Tenant as Tenant
    from delphi_agent.settings.load import load_settings as load_settings
    from delphi_agent.settings.schema import Settings as Settings
    from delphi_agent.tenancy.identity import Caller as Caller
    from delphi_agent.tools.context import ToolContext as ToolContext
    from delphi_agent.tools.functions import tool as tool
else:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)

    def __dir__():
        return __all__
