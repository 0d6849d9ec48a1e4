import subprocess
import sys

import pytest

from delphi_agent.agent.tools import Output
from delphi_agent.llm.demo import demo_model
from delphi_agent.llm.errors import ModelError
from delphi_agent.llm.messages import UserMessage
from delphi_agent.llm.provider import Request, ToolSpec
from delphi_agent.llm.reply import Reply
from delphi_agent.llm.scripted import ScriptedModel, call, fail, say, think


async def converse(scripted, messages, run=lambda call: Output("ok"), tools=("write", "edit", "bash")):
    """Adds a prompt and plays until a reply has no calls."""
    messages.append(UserMessage.of("go"))
    specs = [ToolSpec(name, "", {}) for name in tools]
    while True:
        reply = Reply(scripted.model, lambda *delta: None)
        await scripted.stream(Request(scripted.model, "", list(messages), specs, 100), reply)
        messages.append(message := reply.message())
        if not message.calls:
            return message
        messages += [run(made).answering(made) for made in message.calls]


async def test_a_list_starts_again_at_each_prompt():
    scripted = ScriptedModel([think("hm") + say("Looking.") + call("ls", name="a") + call("ls"), "Done."])
    messages = []
    for _ in range(2):
        assert (await converse(scripted, messages)).text == "Done."
    assert [block.type for block in messages[6].content] == ["thinking", "text", "toolCall", "toolCall"]
    assert messages[6].calls[0].arguments == {"name": "a"}
    assert [len(request.messages) for request in scripted.requests] == [1, 4, 6, 9]
    assert messages[-1].usage.input_tokens > messages[1].usage.input_tokens > 0


async def test_a_function_sees_the_request():
    async def echo(request):
        return request.messages[-1].text.upper()

    assert (await converse(ScriptedModel(echo), [])).text == "GO"
    with pytest.raises(ModelError, match="busy"):
        await converse(ScriptedModel(lambda request: fail(ModelError("busy", "retry"))), [])


async def test_pacing_streams_word_by_word():
    scripted, deltas = ScriptedModel([" one two\n"], pace=0.001, context_window=900), []
    reply = Reply(scripted.model, lambda name, delta: deltas.append(delta))
    await scripted.stream(Request(scripted.model, "", [UserMessage.of("go")], [], 9), reply)
    assert deltas == [" ", "one ", "two\n"]
    assert scripted.model.context_window == 900


async def test_the_demo_mends_a_real_program_twice(tmp_path):
    def run(made):
        path = tmp_path / "median.py"
        if made.name == "bash":
            done = subprocess.run([sys.executable, path], capture_output=True, text=True)
            return Output(done.stdout + done.stderr, is_error=done.returncode != 0)
        if made.name == "write":
            path.write_text(made.arguments["content"])
        for edit in made.arguments.get("edits", ()):
            assert path.read_text().count(edit["oldText"]) == 1
            path.write_text(path.read_text().replace(edit["oldText"], edit["newText"]))
        return Output("ok")

    demo, messages = demo_model(pace=0), []
    for _ in range(2):
        assert "all checks passed" in (await converse(demo, messages, run)).text
    assert "scripted demo" in messages[1].text
    assert [m.is_error for m in messages if m.role == "tool"] == [False, True, False, False] * 2
    assert demo.requests == []


async def test_the_demo_is_honest_when_it_cannot_go_on():
    def run(made):
        return Output("python3: not found", is_error=made.name == "bash")

    assert "python3: not found" in (await converse(demo_model(pace=0), [], run)).text
    assert "not offered here: bash." in (await converse(demo_model(pace=0), [], tools=["write", "edit"])).text
