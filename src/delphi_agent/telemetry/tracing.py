"""Spans for runs, model calls and tool calls, in OpenTelemetry's GenAI conventions.

They hold ids, names and counts, and no text: not even an error's, which may quote a prompt.
While tracing is off, OpenTelemetry is not imported.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from delphi_agent.errors import ConfigError
from delphi_agent.llm.messages import AssistantMessage
from delphi_agent.llm.models import Model

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Span, Tracer

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_FINISH_REASONS = {"toolUse": "tool_call"}

_tracer: "Tracer | None" = None
_own_provider: "TracerProvider | None" = None


class _Outcome:
    def __init__(self, span: "Span | None" = None) -> None:
        self._span = span
        self.recording = span is not None

    def fail(self, error_type: str) -> None:
        if self._span:
            from opentelemetry.trace import StatusCode

            self._span.set_attribute("error.type", error_type)
            self._span.set_status(StatusCode.ERROR)


class RunSpan(_Outcome):
    """A run that ends badly without raising calls `fail` with its failure type."""


class ModelSpan(_Outcome):
    def finish(self, message: AssistantMessage) -> None:
        if not self._span:
            return
        reason, usage = message.stop_reason, message.usage
        self._span.set_attributes(
            {
                "gen_ai.response.finish_reasons": [_FINISH_REASONS.get(reason, reason)],
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
                "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
            }
        )
        if message.model:
            self._span.set_attribute("gen_ai.response.model", message.model)
        if reason == "error":
            self.fail("model_error")


class ToolSpan(_Outcome):
    def finish(self, is_error: bool) -> None:
        if is_error:
            self.fail("tool_error")


S = TypeVar("S", bound=_Outcome)

_NO_RUN_SPAN = nullcontext(RunSpan())
_NO_MODEL_SPAN = nullcontext(ModelSpan())
_NO_TOOL_SPAN = nullcontext(ToolSpan())


def configure() -> None:
    """Turns tracing on if a host application has installed a provider, or an OTLP endpoint is set."""
    global _tracer, _own_provider
    if _tracer:
        return
    provider = _host_provider()
    if not provider and any(map(os.environ.get, _ENDPOINTS)):
        provider = _own_provider = _exporting_provider()
    if provider:
        _tracer = provider.get_tracer("delphi_agent")


def shutdown() -> None:
    """Sends the spans that wait, which blocks, and turns tracing off. A host's provider is left running."""
    global _tracer, _own_provider
    provider, _tracer, _own_provider = _own_provider, None, None
    if provider:
        provider.shutdown()


def run_span(agent: str | None, session_id: str, run_id: str, tenant: str) -> AbstractContextManager[RunSpan]:
    if not _tracer:
        return _NO_RUN_SPAN
    attributes = {"gen_ai.conversation.id": session_id, "delphi.run.id": run_id, "delphi.tenant": tenant}
    if agent:
        attributes["gen_ai.agent.name"] = agent
    return _span(_tracer, RunSpan, "invoke_agent", agent, attributes)


def model_span(model: Model) -> AbstractContextManager[ModelSpan]:
    if not _tracer:
        return _NO_MODEL_SPAN
    attributes = {"gen_ai.provider.name": model.provider, "gen_ai.request.model": model.id}
    return _span(_tracer, ModelSpan, "chat", model.id, attributes)


def tool_span(name: str, call_id: str) -> AbstractContextManager[ToolSpan]:
    if not _tracer:
        return _NO_TOOL_SPAN
    attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
    return _span(_tracer, ToolSpan, "execute_tool", name, attributes)


@contextmanager
def _span(
    tracer: "Tracer", kind: type[S], operation: str, subject: str | None, attributes: dict[str, str]
) -> Iterator[S]:
    from opentelemetry.trace import SpanKind

    with tracer.start_as_current_span(
        f"{operation} {subject}" if subject else operation,
        kind=SpanKind.CLIENT if kind is ModelSpan else SpanKind.INTERNAL,
        attributes={"gen_ai.operation.name": operation, **attributes},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        outcome = kind(span)
        try:
            yield outcome
        except Exception as error:
            outcome.fail(type(error).__name__)
            raise


def _host_provider() -> Any:
    trace = sys.modules.get("opentelemetry.trace")  # a host that traces has imported it
    if not trace:
        return None
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider) else provider


def _exporting_provider() -> "TracerProvider":
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError as error:
        raise ConfigError(
            "An OTLP endpoint is set, but tracing needs the `otel` extra: pip install 'delphi-agent[otel]'"
        ) from error
    resource = Resource.create({"service.name": "delphi-agent"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider
