"""Input at its limits. The loop guard fails each of these tests if it holds up the server's event loop."""

import pytest

from tests.support.agents import waiting
from tests.support.api import Session, Stream
from tests.support.servers import running_delphi


@pytest.fixture(scope="module")
def node(tmp_path_factory, model_process):
    home = tmp_path_factory.mktemp("large")
    (home / "prompts").mkdir()
    (home / "prompts/first.md").write_text("Say $1")
    env = {"PI_PROMPTS_DIRS": str(home / "prompts")}
    with running_delphi(home, model_process, env=env) as server:
        yield server


@pytest.fixture
def session(node):
    return Session(node)


def calls(name, arguments):
    return {"tools": [{"name": name, "args": each} for each in arguments]}


def test_calls_against_references_that_multiply(session):
    levels = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    schema = {"$ref": "#/$defs/d0", "$defs": {**levels, "d40": {"required": ["n"]}}}
    tools = [{"name": "f", "inputSchema": schema}]
    assert len(waiting(session.run(calls("f", [{"n": n} for n in range(12)]), tools=tools))) == 12
    refused = Session(session.node).run(calls("f", [{}] * 12), tools=tools)
    assert ["takes too long" in result["result"] for result in refused.results] == [True] * 12


def test_many_calls_of_many_tools_with_large_schemas(session):
    properties = {f"p{n}": {"type": "string", "description": "d" * 80} for n in range(200)}
    tools = [
        {"name": f"t{n}", "inputSchema": {"title": str(n), "properties": properties}} for n in range(128)
    ]
    step = {"tools": [{"name": f"t{n % 128}", "args": {"p1": "a"}} for n in range(2400)]}
    assert len(waiting(session.run(step, tools=tools))) == 2400


def test_stopping_thousands_of_calls(session):
    run = session.start(calls("ls", [{}] * 2400))
    run.until("tool_completed")
    session.command("abort")
    assert (run.finish().last["status"], len(run.results)) == ("ABORTED", 2400)


def test_a_reply_of_very_many_json_values(session):
    many = "[" + "[]," * 450_000 + "[]]"
    [result] = session.run({"tools": [{"name": "ls", "raw": f'{{"x": {many}}}'}]}).results
    assert "over the limit of 100,000 JSON values" in result["result"]
    typed = Session(session.node).run(*[{"text": many[:400_000]}] * 3, outputSchema={"type": "array"})
    assert "over the limit of 100,000 JSON values" in typed.last["message"]


def test_a_template_with_very_many_arguments(session):
    Stream(session.post(prompt="/first hello" + " a" * 1_500_000)).finish()
    assert session.messages()[0]["text"] == "Say hello"
