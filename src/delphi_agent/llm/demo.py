"""The script behind `--demo`: real tool calls, with no model and no key."""

from delphi_agent.llm.messages import ToolResult
from delphi_agent.llm.provider import Request
from delphi_agent.llm.scripted import ScriptedModel, Step, call, current_turn, is_summary, say, think

NOTICE = "This is the demo: a script answers, not a model. Its tool calls are real."
_PROGRAM = '''def median(numbers):
    """The middle value, or the mean of the two middle values."""
    ordered = sorted(numbers)
    middle = len(ordered) // 2
    return ordered[middle]


assert median([3, 1, 2]) == 2
assert median([4, 1, 3, 2]) == 2.5, f"expected 2.5, got {median([4, 1, 3, 2])}"
print("All checks passed")
'''
_BUG = "    return ordered[middle]\n"
_FIX = """    if len(ordered) % 2 == 0:
        return (ordered[middle - 1] + ordered[middle]) / 2
    return ordered[middle]
"""
_LABEL = "**This is a scripted demo, not a language model**, so I do the same whatever you ask. "
_REAL_MODEL = "To talk to a real model, set a key such as `DEEPSEEK_API_KEY` and start without `--demo`."
_RUN = call("bash", command="python3 median.py")

# Each step, with whether its call should fail and what its result should contain.
_STEPS = [
    (
        think("The plan: write a small program with a bug in it, run it, and mend what fails.")
        + say(_LABEL + "The tool calls are real. First I'll write a small program.")
        + call("write", path="median.py", content=_PROGRAM),
        False,
        "",
    ),
    (say("Now I'll run it in the sandbox.") + _RUN, True, "expected 2.5, got 3"),
    (
        think("Four numbers have two middle values, and the code returns only the upper one.")
        + say("It fails: a list of even length needs the mean of its two middle values. I'll mend that.")
        + call("edit", path="median.py", edits=[{"oldText": _BUG, "newText": _FIX}]),
        False,
        "",
    ),
    (say("Running it again.") + _RUN, False, "All checks passed"),
]
_ENDING = f"""### `median.py` works

1. I **wrote** the program and **ran** it: one check failed.
2. I **edited** it to handle lists of even length.
3. I **ran** it again: all checks passed.

That was a script. {_REAL_MODEL}"""


def demo_model(pace: float = 0.025) -> ScriptedModel:
    return ScriptedModel(_next_step, pace=pace, record=False, id="demo", name="Scripted demo (no real model)")


def _next_step(request: Request) -> Step:
    if is_summary(request):
        return say("The scripted demo ran earlier in this session.")
    if missing := sorted({"write", "bash", "edit"} - {tool.name for tool in request.tools}):
        return say(
            f"{_LABEL}My script needs tools that are not offered here: {', '.join(missing)}. "
            f"`delphi doctor` says whether a sandbox works, and how to get one. {_REAL_MODEL}"
        )
    results = [message for message in current_turn(request) if message.role == "tool"]
    for result, (_, should_fail, expected) in zip(results, _STEPS, strict=False):
        if result.is_error != should_fail or expected not in result.text:
            return _give_up(result)
    return _STEPS[len(results)][0] if len(results) < len(_STEPS) else say(_ENDING)


def _give_up(result: ToolResult) -> Step:
    quoted = "\n".join(f"    {line}" for line in result.text[-1000:].splitlines())
    return say(
        f"The `{result.tool_name}` call did not give what my script expects, and a script cannot adapt, "
        f"so I stop here. It gave:\n\n{quoted}\n\n`delphi doctor` checks the set-up."
    )
