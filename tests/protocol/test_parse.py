"""`parse` refuses unknown fields whatever a record's own configuration says."""

from typing import Any

import pytest
from pydantic import ConfigDict

from delphi_agent.data import Record
from delphi_agent.errors import BadRequest
from delphi_agent.protocol.requests import ChatRequest, parse


class Stored(Record):
    """Keeps unknown fields, as a record must that a newer version may have written."""

    model_config = ConfigDict(extra="allow")
    tool_name: str = ""
    result: Any = None


class Body(Record):
    """Holds a record in each way that a request might."""

    one: Stored | None = None
    many: list[Stored] | None = None
    named: dict[str, Stored] | None = None


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"one": {"toolname": "x"}}, "one.toolname: unknown field. Did you mean toolName?"),
        ({"many": [{}, {"toolname": "x"}]}, "many.1.toolname: unknown field. Did you mean toolName?"),
        ({"named": {"a": {"toolname": "x"}}}, "named.a.toolname: Extra inputs are not permitted"),
    ],
)
def test_a_record_that_keeps_unknown_fields_refuses_them_in_a_request(body, message):
    with pytest.raises(BadRequest) as refused:
        parse(Body, body)
    assert refused.value.message == message


def test_a_result_may_hold_anything():
    result = {"toolname": None, "list": [{"x": None}]}
    assert parse(Body, {"one": {"result": result}}).one.result == result


def test_a_list_is_not_searched_past_its_limit():
    tools = [{"name": "t"}] * 1000 + [{"unknown": 1}]
    with pytest.raises(BadRequest, match="tools: List should have at most 128 items"):
        parse(ChatRequest, {"prompt": "hi", "tools": tools})


def test_a_list_in_place_of_a_record_is_not_searched():
    with pytest.raises(BadRequest, match="commandArgs: Input should be a valid dictionary"):
        parse(ChatRequest, {"prompt": "hi", "commandArgs": [{"unknown": 1}]})
