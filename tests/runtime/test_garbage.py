"""An ended run is freed at once. What waits for the garbage collector stalls every stream in the end."""

import gc

from delphi_agent.llm.scripted import call
from delphi_agent.runtime.run.agents import RunAgents
from delphi_agent.runtime.run.tool_runner import ToolRunner
from delphi_agent.runtime.sessions.lease import SessionLease
from tests.support.coordination import until


def parts_of_runs():
    return {id(each) for each in gc.get_objects() if type(each) in (RunAgents, ToolRunner, SessionLease)}


async def test_a_run_with_tools_and_a_subagent_leaves_no_reference_cycle(rig):
    gc.collect()
    before = parts_of_runs()
    gc.disable()
    try:
        rig.replies += [
            call("ls"),
            call("subagent_spawn", role="CODER", task="look", mode="sync"),
            call("ls"),
        ]
        assert (await rig.send(prompt="go"))[-1][0] == "run_completed"
        await until(lambda: not rig.node.background.jobs)
        assert parts_of_runs() <= before
    finally:
        gc.enable()
