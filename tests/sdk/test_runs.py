"""Prompts and their outcomes, on both transports."""

import asyncio
import io
from datetime import date

import pytest
from PIL import Image
from pydantic import BaseModel

from delphi_agent import (
    BadRequest,
    ClientTool,
    Conflict,
    ModelError,
    RateLimited,
    RunAborted,
    RunFailed,
    TooLarge,
    ToolContext,
    ToolError,
    allow,
    call,
    deny,
    say,
    tool,
    tool_result,
)
from delphi_agent.llm.scripted import fail, think
from tests.support.clients import Gate, results, write


async def test_a_prompt_gives_text_and_usage(delphi):
    session = await delphi.create_session("acme", project="shop", name="sorting")
    assert await session.last_assistant_text() is None
    result = await session.prompt("héllo ✓")
    assert (result.status, result.text) == ("COMPLETED", "Echo: héllo ✓")
    assert await session.last_assistant_text() == result.text
    [run] = await session.runs()
    assert (run.id, run.usage) == (result.run_id, result.usage)
    assert result.usage.output_tokens == 4
    info = await session.info()
    assert (info.name, info.project_key, info.user_id) == ("sorting", "shop", "default")


async def test_events_are_typed_and_in_order(session, model):
    model.scripts["go"] = [think("Hm.") + write("a.txt"), say("Done.")]
    run = session.stream("go")
    events = [event async for event in run]
    assert [event.name for event in events] == [
        *("run_started", "message_start", "message_end"),
        *("message_start", "thinking_delta", "message_end", "tool_started", "tool_completed"),
        *("message_start", "message_delta", "message_end", "run_completed"),
    ]
    assert (events[7].data.tool_name, events[7].data.files) == ("write", ["a.txt"])
    assert {(e.run_id, e.session_id, e.tenant) for e in events} == {(run.id, session.id, "acme")}
    assert (await run.result()).text == "Done."
    assert [event async for event in session.run(run.id, after=events[6].id)] == events[7:]
    assert (await session.run(run.id, after=events[-1].id).result()).text == "Done."


async def test_leaving_a_loop_early_loses_nothing(session, model):
    gate = model.scripts.setdefault("go", [Gate()])[0]
    run, seen = session.stream("go"), []
    async for event in run:
        seen.append(event)
        break
    gate.open.set()
    seen += [event async for event in run]
    assert seen == [event async for event in session.run(run.id)]
    assert seen[-1].data.final_text == "Released."


async def test_a_failure_is_raised_however_the_run_is_read(session, model):
    model.scripts["go"] = [fail(ModelError("no credit"))]
    with pytest.raises(RunFailed, match=r"MODEL_ERROR: .*no credit") as raised:
        await session.prompt("go")
    assert raised.value.run_id == (await session.runs())[0].id
    run, seen = session.stream("go"), []

    async def read():
        async for event in run:
            seen.append(event)

    with pytest.raises(RunFailed):
        await read()
    assert seen[-1].name == "run_failed"
    with pytest.raises(RunFailed, match="no credit"):
        await session.run(run.id, after=seen[-1].id).result()
    model.scripts["go"] = ["Paid."]
    assert (await session.continue_()).text == "Paid."


async def test_queue_modes_steer_and_abort(session, model):
    gate = model.scripts.setdefault("slow", [Gate()])[0]
    first = await session.start("slow")
    await gate.reached.wait()
    with pytest.raises(Conflict) as busy:
        await session.prompt("now")
    assert busy.value.code == "session_busy"
    dropped = await session.prompt("never", queue="DROP")
    assert (dropped.status, dropped.run_id) == ("DROPPED", None)
    assert (await (await session.start("one", queue="STEER")).result()).status == "STEERED"
    await session.steer("two")
    regretted = await session.prompt("three", queue="STEER")
    assert [await session.withdraw_steer(regretted.steer_id) for _ in range(2)] == [True, False]
    with pytest.raises(BadRequest, match="steerId"):
        await session.withdraw_steer(None)
    withdrawn = await session.start("withdrawn", queue="FOLLOWUP")
    later = await session.start("later", queue="FOLLOWUP")
    assert (await later.info()).status == "QUEUED"
    assert await withdrawn.abort()
    gate.open.set()
    assert (await later.info(wait=10)).final_text == "Echo: later"
    assert (await first.result()).text == "Echo: two"
    with pytest.raises(RunAborted):
        await withdrawn.result()
    assert [e.text for e in await session.entries() if e.role == "user"] == ["slow", "one", "two", "later"]
    assert not await session.abort()
    assert not await first.abort()


async def test_abort_and_interrupt(session, model):
    for stop in (session.abort, lambda: session.prompt("instead", queue="INTERRUPT")):
        model.scripts["slow"] = [gate := Gate()]
        waiting = asyncio.create_task(session.prompt("slow"))
        await gate.reached.wait()
        assert await stop()
        with pytest.raises(RunAborted):
            await waiting
    assert await session.last_assistant_text() == "Echo: instead"


async def test_an_idempotency_key_gives_the_same_run(session):
    first, second = [await session.prompt("hi", idempotency_key="order-1") for _ in range(2)]
    assert first == second
    assert len(await session.runs()) == 1
    with pytest.raises(Conflict, match="another body"):
        await session.prompt("other", idempotency_key="order-1")


async def test_refusals_are_typed(open_delphi):
    quota = {"overrides": {"slow": {"rpm": 1}, "poor": {"daily-token-limit": 0}}}
    delphi = await open_delphi(pi={"quota": quota})
    session = delphi.tenant("slow").session("main")
    with pytest.raises(BadRequest, match="blank"):
        await session.prompt(" ")
    with pytest.raises(TooLarge):
        await session.prompt("x" * (5 << 20))
    with pytest.raises(TypeError, match="no option 'modle'"):
        await session.prompt("hi", modle="x")
    await session.prompt("hi")
    with pytest.raises(RateLimited) as limited:
        await session.prompt("hi")
    assert limited.value.retry_after > 30
    with pytest.raises(RateLimited) as limited:
        await delphi.tenant("poor").session("main").prompt("hi")
    assert limited.value.code == "daily_tokens"


class Line(BaseModel):
    day: date
    amount: float


class Report(BaseModel):
    lines: list[Line]


async def test_structured_output(session, model):
    model.scripts["go"] = [write("a"), '{"lines": [{"day": "2027-01-31", "amount": 2.5}]}']
    result = await session.prompt("go", output=Report)
    assert result.output == Report(lines=[Line(day=date(2027, 1, 31), amount=2.5)])
    model.scripts["list"] = ["[1, 2]"]
    assert (await session.prompt("list", output=list[int])).output == [1, 2]
    assert (await session.prompt("list", output_schema={"type": "array"})).output == [1, 2]
    with pytest.raises(RunFailed, match="OUTPUT_INVALID"):
        await session.prompt("prose", output=Report)


async def test_attachments(session, model, tmp_path):
    Image.new("RGB", (4, 4)).save(picture := io.BytesIO(), "PNG")
    (tmp_path / "local.png").write_bytes(picture.getvalue())
    await session.files.write("stored.png", picture.getvalue())
    await session.prompt("look", attachments=["stored.png", tmp_path / "local.png", picture.getvalue()])
    assert [block.media_type for block in model.requests[-1].messages[-1].content[1:]] == ["image/png"] * 3
    with pytest.raises(BadRequest, match=r"attachments\.0"):
        await session.prompt("look", attachments=[b"not an image"])


async def test_approvals_by_hand(delphi, model):
    model.scripts["go"] = [write("a") + write("b"), write("c"), results]
    session = await delphi.create_session("acme", agent="careful")
    waiting = await session.prompt("go")
    a, b = waiting.pending_inputs
    assert (waiting.status, a.kind, a.args["path"]) == ("WAITING", "approval", "a")
    with pytest.raises(Conflict, match="WAITING"):
        _ = waiting.output
    elsewhere = delphi.tenant("acme").session(session.id)
    assert await elsewhere.pending_inputs() == [a, b]
    assert (await elsewhere.respond(allow(a))).pending_inputs == [b]
    [c] = (await elsewhere.respond(deny(b, "Not b."))).pending_inputs
    assert c.args["path"] == "c"
    assert "Not b." in (await session.respond(allow(c))).text
    assert [file.path for file in await session.files.list()] == ["a", "c"]
    assert await session.pending_inputs() == []
    with pytest.raises(Conflict, match="No call is waiting"):
        await session.respond(allow(c))


async def test_an_approval_handler_keeps_one_stream_going(session, model):
    model.scripts["go"] = [write("a") + write("b"), write("c"), "Done."]
    asked = []

    async def approve(request):
        asked.append(request.args["path"])
        return {"a": True, "b": False, "c": deny(request, "No.")}[request.args["path"]]

    run = session.stream("go", agent="careful", approve=approve)
    events = [event async for event in run]
    assert [event.data.is_error for event in events if event.name == "tool_completed"] == [False, True, True]
    assert [event async for event in session.run(run.id, approve=approve)] == events
    assert asked == ["a", "b", "c"]


async def test_a_broken_handler_allows_nothing_and_the_run_can_go_on(session, model):
    model.scripts["go"] = [write("a"), "Done."]
    with pytest.raises(TypeError, match="must return a bool"):
        await session.prompt("go", agent="careful", approve=lambda request: "no")
    assert await session.files.list() == []
    assert (await session.respond(*map(allow, await session.pending_inputs()))).text == "Done."


async def test_client_tools(session, model):
    @tool
    def locate(item: str, context: ToolContext) -> dict:
        """Finds an item."""
        if item == "gone":
            raise ToolError("Lost.")
        return {"item": item, "for": context.tenant}

    model.scripts["go"] = [call("locate", item="pen") + call("locate", item="gone") + call("pick"), results]
    run = session.stream("go", tools=[locate, ClientTool(name="pick")])
    [pick] = (await run.result()).pending_inputs
    await run.respond(tool_result(pick, Line(day=date(2027, 1, 1), amount=1)))
    assert (await run.result()).text == (
        '{"item":"pen","for":"acme"} | Lost. | {"day":"2027-01-01","amount":1.0}'
    )
    assert [entry.is_error for entry in await session.entries() if entry.role == "tool"] == [
        False,
        True,
        False,
    ]


async def test_server_tools_know_the_caller(open_delphi, model):
    @tool
    async def whoami(context: ToolContext) -> str:
        """Says who calls."""
        return f"{context.tenant} {context.user} {context.session_id}"

    model.scripts["go"] = [call("whoami"), results]
    delphi = await open_delphi(tools=[whoami])
    session = await delphi.create_session("acme", user="用户@example.com", id="main")
    assert (await session.prompt("go")).text == "acme 用户@example.com main"


async def test_a_custom_provider(open_delphi):
    class Shouter:
        async def stream(self, request, reply):
            reply.text(f"{request.model.id}: {request.messages[-1].text.upper()}")

    models = [{"id": id, "provider": "own", "api": "shout"} for id in ("small", "large")]
    delphi = await open_delphi(providers={"shout": Shouter()}, pi={"models": models})
    session = await delphi.create_session("acme")
    assert (await session.prompt("hi")).text == "small: HI"
    assert (await session.prompt("hi", model="large")).text == "large: HI"


async def test_more_streams_than_a_usual_connection_pool_holds(open_delphi, model):
    delphi = await open_delphi(pi={"quota": {"defaults": {"max-concurrent-sessions": 200}}})
    everyone = asyncio.Barrier(110)

    async def together(request):
        return str(await everyone.wait())

    model.scripts["go"] = [together]
    done = await asyncio.gather(*(delphi.tenant("acme").session(f"s{n}").prompt("go") for n in range(110)))
    assert sorted(int(result.text) for result in done) == list(range(110))
