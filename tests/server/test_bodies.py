"""JSON bodies whose shape, not their size, makes them costly."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from delphi_agent.data import nested_deeper, parse_json
from delphi_agent.server.bodies import MAX_VALUES, count_values

TEXT = st.text(st.sampled_from(['"', "\\", ",", "[", "{", "u", "d", "8", "\n", "é", "🌍"]), max_size=8)
JSON = st.recursive(
    st.none() | st.integers(0, 9) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=12,
)


def children(value):
    return list(value.values()) if isinstance(value, dict) else value


def values_in(value):
    return 1 + (sum(map(values_in, children(value))) or 1) if isinstance(value, dict | list) else 1


def depth_of(value):
    return 1 + max(map(depth_of, children(value)), default=0) if isinstance(value, dict | list) else 0


@settings(derandomize=True, deadline=None)
@given(JSON, st.integers(1, 9))
def test_values_are_counted_wherever_the_text_is_cut(value, step):
    *_, counted = count_values(json.dumps(value).encode(), step)
    assert counted == values_in(value)


@settings(derandomize=True, deadline=None)
@given(JSON, st.integers(0, 3))
def test_depth(value, levels):
    assert nested_deeper(value, levels) == (depth_of(value) > levels)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["\\ud83c", "\\uDF0D", "\\\\", "ud800", '\\"', "é", "\\u00e9", "x" * 300])))
def test_only_unpaired_surrogates_are_dropped(parts):
    text = f'"{"".join(parts)}"'
    assert parse_json(text) == parse_json(text.encode()) == json.loads(text).encode(errors="ignore").decode()


@pytest.mark.parametrize("path", ["/api/chat/stream", "/api/sessions", "/api/ag-ui"])
@pytest.mark.parametrize(
    "body", [b"[" + b"[]," * 4_000_000, b"[" + b"0," * MAX_VALUES, b'{"a":' * MAX_VALUES], ids=len
)
async def test_too_many_values_are_refused_before_parsing(served, path, body):
    response = await served.http.post(path, content=body)  # none of these would parse
    assert response.status_code == 413
    assert f"{MAX_VALUES} JSON values" in response.json()["message"]


async def test_json_inside_a_string_does_not_count_and_a_large_body_loses_only_its_lone_surrogates(served):
    prompt = json.dumps([{"a": []}] * MAX_VALUES)
    body = json.dumps({"sessionId": "main", "prompt": prompt + "\ud800🌍"})
    assert "run_completed" in (await served.http.post("/api/chat/stream", content=body)).text
    assert (await served.rig.texts())[0] == prompt + "🌍"


async def test_a_long_ag_ui_history_works_and_a_broken_one_names_its_first_fault(served):
    messages = [{"id": f"m{n}", "role": ["user", "assistant"][n % 2], "content": "hi"} for n in range(20_001)]
    body = {"threadId": "main", "runId": "r", "messages": messages}
    assert "RUN_FINISHED" in (await served.http.post("/api/ag-ui", json=body)).text
    broken = await served.http.post("/api/ag-ui", json={**body, "messages": [messages[0], *[7] * 90_000]})
    assert broken.json()["message"].startswith("messages.1: ")
    crowded = await served.http.post("/api/ag-ui", json={**body, "context": [7] * 3001})
    assert (crowded.status_code, "3000 items" in crowded.text) == (413, True)


async def test_a_query_with_too_many_parameters_is_refused(served):
    response = await served.http.get("/api/me?" + "a=1&" * 5000)
    assert (response.status_code, "1000 parameters" in response.text) == (400, True)
