"""What the translation does with streams that lack events, which a healthy server does not produce."""

import json

import orjson
from ag_ui.core import RunAgentInput

from delphi_agent.capacity.pacing import Pace
from delphi_agent.coordination.base import Event
from delphi_agent.runtime.events.frames import envelope_of, with_subagent
from delphi_agent.server.ag_ui.echo import Echo
from delphi_agent.server.ag_ui.outbound import Translator

USAGE = {"inputTokens": 1, "outputTokens": 1, "cacheReadTokens": 0, "cacheWriteTokens": 0}
START = ("message_start", {"role": "assistant"})
COMPLETED = ("run_completed", {"finalText": "one two", "usage": USAGE})


def translate(*events, subagent=None):
    input = RunAgentInput(thread_id="t", run_id="r", messages=[])
    members = envelope_of("acme", "user-1", "t", "r")
    members = with_subagent(members, subagent) if subagent else members
    logged = [Event(0, name, "", members, json.dumps(data).encode()) for name, data in events]
    frames = Translator(Echo(input), []).encode(logged, last=True)
    return [json.loads((frame() if callable(frame) else frame).removeprefix(b"data: ")) for frame in frames]


def outline(events):
    return [event.get("delta", event["type"].removeprefix("TEXT_MESSAGE_")) for event in events]


def test_the_final_text_comes_when_all_else_has_expired():
    events = translate(("resync", {}), COMPLETED)
    assert outline(events) == ["RUN_STARTED", "START", "one two", "END", "RUN_FINISHED"]


def test_a_reply_that_lost_its_first_deltas_is_replaced():
    end = ("message_end", {"role": "assistant", "text": "one two", "stopReason": "stop"})
    events = translate(("message_delta", {"delta": "two"}), end, COMPLETED)
    assert outline(events)[2:-1] == ["two", "END", "MESSAGES_SNAPSHOT", "START", "one two", "END"]
    assert events[4]["messages"] == []


def test_a_reply_whose_node_died_is_taken_back():
    events = translate(START, ("message_delta", {"delta": "lost"}), ("run_resumed", {}), START)
    assert outline(events)[2:5] == ["lost", "END", "MESSAGES_SNAPSHOT"]
    assert events[4]["messages"] == []


def test_a_stream_that_is_cut_ends_what_it_started():
    events = translate(START, ("message_delta", {"delta": "so"}), subagent="sub-1")
    assert outline(events)[1:] == ["SUBAGENT_STARTED", "START", "so", "END", "SUBAGENT_ERROR", "RUN_ERROR"]
    assert events[-1]["code"] == "UNAVAILABLE"


async def test_a_long_history_comes_back_whole_with_the_new_calls_in_its_last_reply():
    old = [{"id": f"m{n}", "role": "user", "content": f"{n} " * 500} for n in range(500)]
    reply, after = {"id": "a", "role": "assistant"}, {"id": "z", "role": "user", "content": "go"}
    input = RunAgentInput(thread_id="t", run_id="r", messages=[*old, reply, after])
    echo = Echo(input)
    await echo.keep(input, Pace())
    assert echo.size < echo.full_size / 3
    sent = orjson.loads(orjson.dumps(echo.messages([{"id": "call"}], [{"id": "new"}])))
    assert sent == [*old, {**reply, "toolCalls": [{"id": "call"}]}, after, {"id": "new"}]
