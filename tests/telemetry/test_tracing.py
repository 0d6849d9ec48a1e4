import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from delphi_agent.errors import ConfigError
from delphi_agent.telemetry import tracing

RUN = """
from contextlib import suppress
from delphi_agent.llm.messages import AssistantMessage, Text, Usage
from delphi_agent.llm.models import Model
from delphi_agent.telemetry import tracing

tracing.configure()
with tracing.run_span("analyst", "session-1", "run-1", "acme"):
    with tracing.model_span(Model(id="m-1", provider="deepseek", api="a")) as span:
        usage = Usage(input_tokens=9, output_tokens=2, cache_read_tokens=4)
        span.finish(AssistantMessage(content=[Text(text="private")], usage=usage, stop_reason="toolUse"))
    with tracing.tool_span("bash", "call-1") as span:
        span.finish(is_error=True)
    with suppress(ValueError), tracing.tool_span("read", "call-2"):
        raise ValueError("private")
tracing.shutdown()
"""


def run(code, **variables):
    """In a process of its own, since OpenTelemetry's provider can be set only once."""
    env = {"PATH": os.environ["PATH"], **variables}
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def plain(value):
    found = getattr(value, value.WhichOneof("value"))
    return list(map(plain, found.values)) if value.HasField("array_value") else found


def attributes(item):
    return {pair.key: plain(pair.value) for pair in item.attributes}


@pytest.mark.parametrize(
    ("variables", "path", "service"),
    [
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "{}"}, "/v1/traces", "delphi-agent"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "{}/own", "OTEL_SERVICE_NAME": "shop"}, "/own", "shop"),
    ],
)
def test_spans_reach_a_receiver(receiver, variables, path, service):
    url = f"http://127.0.0.1:{receiver.server_port}"
    run(RUN, **{name: value.format(url) for name, value in variables.items()})
    [(posted_to, body)] = receiver.posts
    [batch] = ExportTraceServiceRequest.FromString(body).resource_spans
    spans = model, refused, raised, agent = batch.scope_spans[0].spans
    assert (posted_to, attributes(batch.resource)["service.name"]) == (path, service)
    assert b"private" not in body
    assert [(span.name, span.status.code, span.parent_span_id) for span in spans] == [
        ("chat m-1", 0, agent.span_id),
        ("execute_tool bash", 2, agent.span_id),
        ("execute_tool read", 2, agent.span_id),
        ("invoke_agent analyst", 0, b""),
    ]
    assert attributes(model) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "deepseek",
        "gen_ai.request.model": "m-1",
        "gen_ai.response.finish_reasons": ["tool_call"],
        "gen_ai.usage.input_tokens": 9,
        "gen_ai.usage.output_tokens": 2,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "gen_ai.usage.cache_creation.input_tokens": 0,
    }
    assert attributes(agent)["gen_ai.conversation.id"] == "session-1"
    assert attributes(refused)["gen_ai.tool.call.id"] == "call-1"
    assert attributes(raised)["error.type"] == "ValueError"


def test_a_hosts_provider_is_used_and_left_running():
    host = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
"""
    after = """
trace.get_tracer("host").start_span("later").end()
print([span.name for span in exporter.get_finished_spans()][-2:])
"""
    assert run(host + RUN + after) == "['invoke_agent analyst', 'later']"


def test_nothing_is_imported_while_tracing_is_off():
    assert run(RUN + "import sys; print('opentelemetry' in sys.modules)") == "False"


def test_an_endpoint_without_the_extra_names_it(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{receiver.server_port}")
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.trace_exporter", None)
    with pytest.raises(ConfigError, match="`otel` extra"):
        tracing.configure()
