"""One run on the node that has claimed its session.

`runner.py` takes a run from its claim to its ending. `agents.py` gives the main agent and each subagent a
`host.py`, whose parts are `recorder.py`, `meter.py`, `tool_runner.py` and `typed_output.py`.
"""
