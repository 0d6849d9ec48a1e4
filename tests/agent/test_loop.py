"""The loop as a library: tools, steering, follow-ups and abort, with no server."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from delphi_agent.agent import loop
from delphi_agent.agent.host import Host
from delphi_agent.agent.tools import Interrupted, Output, Tool, ToolError
from delphi_agent.agent.turn import Agent, Stop
from delphi_agent.llm.errors import ModelError
from delphi_agent.llm.messages import UserMessage
from delphi_agent.llm.scripted import ScriptedModel, Step, call, fail, say


def tool(name, run, **more):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    return Tool(name, name, schema, run, **more)


class Scene:
    """A conversation that stands at one prompt, and a model that gives these replies in turn."""

    def __init__(self, *replies, tools=(), **agent):
        left = list(replies)
        self.model = ScriptedModel(lambda request: left.pop(0))
        self.events, self.ran = [], []
        self.host = Host([tool("note", self.note), *tools], lambda *event: self.events.append(event))
        self.host.context.apply(UserMessage.of("go"))
        self.agent = Agent(self.model.model, self.model, **agent)

    async def note(self, args, context):
        self.ran.append(args.get("n"))
        return Output("noted")

    async def run(self):
        return await loop.run(self.agent, self.host)

    @property
    def roles(self):
        return [message.role for message in self.host.context.messages]

    @property
    def results(self):
        return [(m.text, m.is_error) for m in self.host.context.messages if m.role == "tool"]

    def ids(self, name):
        return [data["toolCallId"] for event, data in self.events if event == name]


async def test_calls_are_answered_until_a_reply_has_none():
    scene = Scene(call("note", n="1") + call("note", n=2), call("note", n=None), "done")
    assert (await scene.run()).text == "done"
    assert scene.ran == [1, 2, None]
    assert [len(request.messages) for request in scene.model.requests] == [1, 4, 6]
    assert [name for name, _ in scene.events[:6]] == [
        *("message_start", "message_end"),
        *("tool_started", "tool_completed") * 2,
    ]
    assert (await scene.run()).text == "done"
    assert len(scene.model.requests) == 3


async def test_a_failing_call_spares_its_siblings():
    async def refuse(args, context):
        raise ToolError("not today")

    async def crash(args, context):
        raise KeyError("oops")

    broken = Step(calls=(("note", '{"n": 4'),))
    reply = call("refuse") + call("crash") + call("absent") + call("note", n="x") + broken + call("note", n=5)
    scene = Scene(
        reply, "done", tools=[tool("refuse", refuse, parallel=True), tool("crash", crash, parallel=True)]
    )
    await scene.run()
    causes = ["not today", "oops", "absent", "integer", '{"n": 4', "noted"]
    assert [(cause in text, failed) for cause, (text, failed) in zip(causes, scene.results, strict=True)] == [
        *[(True, True)] * 5,
        (True, False),
    ]
    assert scene.ran == [5]


async def test_a_cancellation_inside_a_tool_fails_only_its_call():
    async def await_cancelled(args, context):
        inner = asyncio.get_running_loop().create_future()
        inner.cancel()
        await inner

    scene = Scene(call("flaky") + call("note", n=1), "done", tools=[tool("flaky", await_cancelled)])
    task = asyncio.create_task(scene.run())
    await asyncio.wait([task])
    assert not task.cancelled()
    assert [failed for _, failed in scene.results] == [True, False]


async def test_a_reply_that_is_cut_off_runs_none_of_its_calls():
    scene = Scene(call("note", n=1) + call("note", n=2) + Step(cut_off=True), call("note", n=3), "done")
    await scene.run()
    assert (scene.results[:2], scene.ran) == ([(loop.CUT_OFF, True)] * 2, [3])
    assert scene.ids("tool_started") == scene.ids("tool_completed")


async def test_parallel_calls_overlap_and_the_others_keep_their_place():
    order, second_done = [], asyncio.Event()

    async def look(args, context):
        if args["n"] == 1:
            await second_done.wait()
        second_done.set()
        order.append(args["n"])
        return Output(str(args["n"]))

    reply = call("look", n=1) + call("look", n=2) + call("change", n=3) + call("look", n=4)
    scene = Scene(reply, "done", tools=[tool("look", look, parallel=True), tool("change", look)])
    await scene.run()
    assert (order, [text for text, _ in scene.results]) == ([2, 1, 3, 4], ["1", "2", "3", "4"])


async def test_only_so_many_calls_run_at_once():
    at_work, counts = set(), []

    async def look(args, context):
        at_work.add(args["n"])
        await asyncio.sleep(0)
        counts.append(len(at_work))
        at_work.remove(args["n"])
        return Output("")

    reply = sum((call("look", n=n) for n in range(50)), Step())
    await Scene(reply, "done", tools=[tool("look", look, parallel=True)]).run()
    assert (max(counts), len(counts)) == (loop.SIDE_BY_SIDE, 50)


async def test_steering_waits_for_the_batch_and_a_follow_up_for_the_end():
    async def interject(args, context):
        scene.host.follow_ups.extend(map(UserMessage.of, ["later", "last"]))
        scene.host.steering.append(UserMessage.of("steer"))
        return Output("first")

    replies = call("interject") + call("note"), "steered", "followed", "done"
    scene = Scene(*replies, tools=[tool("interject", interject)])
    await scene.run()
    assert [message.text for message in scene.host.context.messages] == [
        *("go", "", "first", "noted", "steer", "steered"),
        *("later", "followed", "last", "done"),
    ]


async def test_a_failed_reply_runs_no_call_and_takes_no_follow_up():
    scene = Scene(say("half") + call("note") + fail(ModelError("refused")), "again", "followed")
    scene.host.follow_ups.append(UserMessage.of("later"))
    with pytest.raises(Stop, match="refused") as stop:
        await scene.run()
    assert (stop.value.failure_type, scene.ran, len(scene.host.follow_ups)) == ("MODEL_ERROR", [], 1)
    assert (await scene.run()).text == "followed"
    assert [message.text for message in scene.model.requests[1].messages] == ["go"]


@pytest.mark.parametrize("parallel", [False, True])
async def test_an_abort_stops_the_tools_and_answers_every_call(parallel):
    begun, stopped = asyncio.Event(), []

    async def hang(args, context):
        begun.set()
        try:
            await asyncio.Future()
        except asyncio.CancelledError as abort:
            stopped.append(args["n"])
            raise abort from Interrupted("so far")

    scene = Scene(
        call("hang", n=1) + call("hang", n=2) + call("note"), tools=[tool("hang", hang, parallel=parallel)]
    )
    scene.host.follow_ups.append(UserMessage.of("later"))
    task = asyncio.create_task(scene.run())
    await begun.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (stopped, scene.ran) == ([1, 2] if parallel else [1], [])
    assert [failed for _, failed in scene.results] == [True] * 3
    assert "so far" in scene.results[0][0]
    assert scene.ids("tool_started") == scene.ids("tool_completed")
    assert (len(scene.model.requests), len(scene.host.follow_ups)) == (1, 1)


async def test_an_abort_keeps_the_result_of_a_sibling_that_had_finished():
    done = asyncio.Event()

    async def look(args, context):
        if args["n"] == 1:
            await asyncio.Future()
        asyncio.get_running_loop().call_soon(done.set)
        return Output("found")

    scene = Scene(call("look", n=1) + call("look", n=2), tools=[tool("look", look, parallel=True)])
    task = asyncio.create_task(scene.run())
    await done.wait()
    task.cancel()
    await asyncio.wait([task])
    assert scene.results[1] == ("found", False)


async def test_it_starts_from_the_calls_that_are_still_open():
    scene = Scene(call("note", n=1) + call("note", n=2), "lost", "done")
    await scene.run()
    del scene.host.context.messages[3:]
    assert (await scene.run()).text == "done"
    assert scene.ran == [1, 2, 2]


async def test_the_turn_limit_leaves_no_call_open():
    assert (await Scene(call("note"), "done", max_turns=2).run()).text == "done"
    scene = Scene(call("note"), call("note"), max_turns=2)
    with pytest.raises(Stop) as stop:
        await scene.run()
    assert (stop.value.failure_type, scene.roles[-1]) == ("TURN_LIMIT", "tool")


async def test_the_guard_is_held_around_calls_that_run_side_by_side():
    both_began, log = asyncio.Barrier(2), []

    async def look(args, context):
        await both_began.wait()
        return Output("seen")

    scene = Scene(call("look", n=1) + call("look", n=2), "done", tools=[tool("look", look, parallel=True)])

    @asynccontextmanager
    async def guard(call):
        log.append(("enter", call.arguments["n"], len(scene.results)))
        yield
        log.append(("leave", call.arguments["n"], len(scene.results)))

    scene.host.guard = guard
    await scene.run()
    assert log == [("enter", 1, 0), ("enter", 2, 0), ("leave", 1, 1), ("leave", 2, 2)]


async def test_a_guard_that_lets_one_call_in_at_a_time_does_not_block_the_others_for_ever():
    async def look(args, context):
        await asyncio.sleep(0)
        return Output(str(args["n"]))

    calls = sum((call("look", n=n) for n in range(1, 40)), call("look", n=0))
    scene, lock = Scene(calls, "done", tools=[tool("look", look, parallel=True)]), asyncio.Lock()
    scene.host.guard = lambda call: lock
    await scene.run()
    assert scene.results == [(str(n), False) for n in range(40)]


async def test_calls_that_change_files_never_overlap():
    log = []

    async def change(args, context):
        log.append("begin")
        await asyncio.sleep(0)
        log.append("end")
        return Output("changed")

    changing = tool("change", change, parallel=True, changes_files=True)
    await Scene(call("change") + call("change"), "done", tools=[changing]).run()
    assert log == ["begin", "end"] * 2


async def test_a_reply_with_very_many_calls_has_few_tasks_and_an_abort_answers_them_all():
    tasks = []

    async def look(args, context):
        tasks.append(len(asyncio.all_tasks()))
        if args["n"] == 200:
            running.cancel()
        return Output("seen")

    reply = sum((call("look", n=n) for n in range(400)), Step())
    scene = Scene(reply, tools=[tool("look", look, parallel=True)])
    running = asyncio.create_task(scene.run())
    await asyncio.wait([running])
    assert max(tasks) < 3 * loop.MOST_UNRECORDED
    assert scene.ids("tool_completed") == [each.id for each in scene.host.context.messages[1].calls]
    assert scene.results[:200] == [("seen", False)] * 200
    assert scene.results[-1] == ("Not finished: the run was stopped.", True)
