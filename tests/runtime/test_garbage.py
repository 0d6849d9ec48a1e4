"""An ended run is freed at once. What waits for the garbage collector stalls every stream in the end."""

import gc
from functools import reduce
from operator import add

import pytest

from delphi_agent.llm.errors import ModelError
from delphi_agent.llm.scripted import call, fail
from delphi_agent.runtime.run.agents import RunAgents
from delphi_agent.runtime.run.host import SessionHost
from delphi_agent.runtime.run.tool_runner import ToolRunner
from delphi_agent.runtime.sessions.lease import SessionLease
from tests.support.coordination import until
from tests.support.rig import read_all

PARTS = RunAgents, SessionHost, ToolRunner, SessionLease


def parts_of_runs():
    return {id(each): type(each) for each in gc.get_objects() if type(each) in PARTS}


async def with_tools_and_a_subagent(rig):
    rig.replies += [call("ls"), call("subagent_spawn", role="CODER", task="look", mode="sync"), call("ls")]
    assert (await rig.send(prompt="go"))[-1][0] == "run_completed"


async def with_calls_that_fail(rig):
    rig.replies += [call("read", path="missing") + call("ls", path=7) + call("unknown")]
    assert (await rig.send(prompt="go"))[-1][0] == "run_completed"


async def with_a_model_that_fails(rig):
    rig.replies += [call("ls"), fail(ModelError("No credit."))]
    assert (await rig.send(prompt="go"))[-1][1]["failureType"] == "MODEL_ERROR"


async def aborted_in_a_reply(rig):
    gate = rig.hold()
    stream = await rig.start(prompt="go")
    await gate.reached.wait()
    await rig.command("abort")
    assert (await read_all(stream))[-1][1]["failureType"] == "ABORTED"


async def aborted_among_many_calls(rig):
    rig.replies += [reduce(add, [call("ls")] * 300)]
    stream = await rig.start(prompt="go")
    while "tool_completed" not in [event.name for event in await stream.read()]:
        pass
    await rig.command("abort")
    assert (await read_all(stream))[-1][1]["failureType"] == "ABORTED"


@pytest.mark.parametrize(
    "run",
    [
        with_tools_and_a_subagent,
        with_calls_that_fail,
        with_a_model_that_fails,
        aborted_in_a_reply,
        aborted_among_many_calls,
    ],
)
async def test_an_ended_run_leaves_no_reference_cycle(rig, run):
    gc.collect()
    before = parts_of_runs()
    gc.disable()
    try:
        await run(rig)
        await until(lambda: not rig.node.background.jobs)
        assert not [kind for key, kind in parts_of_runs().items() if key not in before]
    finally:
        gc.enable()
