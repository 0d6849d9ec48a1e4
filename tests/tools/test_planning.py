import pytest

from delphi_agent.agent.tools import ToolError
from delphi_agent.tools.planning import TASK_PLANNING
from tests.support.toolbench import open_bench


@pytest.fixture
async def bench(tmp_path):
    async with open_bench(tmp_path) as opened:
        yield opened


async def test_the_plan_is_restated_and_pinned(bench):
    steps = [{"title": "Read", "status": "DONE"}, {"title": "Fix", "status": "In-Progress"}, "Test"]
    output = await bench.call(TASK_PLANNING, task="Mend it", steps=steps)
    assert output.text == "Plan: Mend it\n1. [completed] Read\n2. [in_progress] Fix\n3. [pending] Test"
    assert output.pin == "plan"
    assert output.details["plan"]["task"] == "Mend it"
    assert output.details["plan"]["steps"][1] == {"title": "Fix", "status": "in_progress"}


@pytest.mark.parametrize("steps", ['[{"title": "Read", "status": "to do"}]', {"title": "Read"}, "Read"])
async def test_misshapen_steps_are_accepted(bench, steps):
    assert await bench.text(TASK_PLANNING, steps=steps) == "Plan:\n1. [pending] Read"


async def test_an_unknown_status_is_not_guessed(bench):
    with pytest.raises(ToolError, match="in_progress"):
        await bench.call(TASK_PLANNING, steps=[{"title": "Read", "status": "purple"}])
