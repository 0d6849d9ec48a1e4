import pytest

from delphi_agent.agent.arguments import validate
from delphi_agent.agent.tools import Tool, ToolError
from delphi_agent.llm.messages import ToolCall

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
INTEGERS = {"type": "array", "items": INTEGER}


async def checked(schema, arguments=None, prepare=None, malformed=None):
    call = ToolCall(id="a", name="f", arguments=arguments or {}, malformed=malformed)
    before = call.model_dump()
    try:
        return await validate(Tool("f", "", schema, run=None, prepare=prepare), call)
    finally:
        assert call.model_dump() == before


@pytest.mark.parametrize(
    ("schema", "given", "expected"),
    [
        (INTEGER, "42", 42),
        (INTEGER, 3.0, 3),
        (INTEGER, 1e17, 10**17),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "boolean"}, "False", False),
        (STRING, 42, "42"),
        (STRING, "42", "42"),
        (INTEGERS, "7", [7]),
        (INTEGERS, '[1, "2"]', [1, 2]),
        ({"type": "object", "properties": {"n": INTEGER}}, '{"n": "1"}', {"n": 1}),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "1", 1),
        ({"anyOf": [INTEGER, {"type": "null"}]}, None, None),
        ({"anyOf": [INTEGER, STRING]}, "1", "1"),
        ({"$ref": "#/$defs/integers"}, 1, [1]),
    ],
)
async def test_slips_are_mended(schema, given, expected):
    whole = {"properties": {"x": schema}, "$defs": {"integers": INTEGERS}}
    assert repr(await checked(whole, {"x": given})) == repr({"x": expected})


async def test_an_optional_null_is_absent():
    assert await checked({"properties": {"x": INTEGER}}, {"x": None}) == {}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, '"n" is a required property'),
        ({"n": None}, 'n: null is not of type "integer"'),
        ({"n": "many"}, 'n: "many" is not of type "integer"'),
        ({"n": 1.5}, "n: 1.5 is not"),
        ({"n": True}, "n: true is not"),
        ({"n": 1, "all": [1, "x"]}, r'all\[1\]: "x" is not'),
        ({"n": 1, "m": 1}, r"'m' is not allowed \(known properties: n, all\)"),
        ({"n": "x" * 100_000}, 'xxx" is not of type "integer"'),
    ],
)
async def test_the_message_names_the_cause(arguments, cause):
    schema = {"properties": {"n": INTEGER, "all": INTEGERS}, "required": ["n"], "additionalProperties": False}
    with pytest.raises(ToolError, match=cause) as caught:
        await checked(schema, arguments)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        ('{"a": "b', "not valid JSON"),
        ("[1]", "not a JSON object"),
        ('{"a":' * 65 + "1" + "}" * 65, "64 deep"),
        ('{"a": 1}', "limit of 100,000 JSON values"),
    ],
)
async def test_malformed_arguments_are_shown(raw, cause):
    with pytest.raises(ToolError, match=cause) as caught:
        await checked({}, malformed=raw)
    assert raw in str(caught.value)


async def test_prepare_works_on_a_copy_before_validation():
    def prepare(arguments):
        return {"n": arguments["old"].pop()}

    assert await checked({"properties": {"n": INTEGER}}, {"old": ["1"]}, prepare) == {"n": 1}
    with pytest.raises(ToolError, match="Invalid arguments for f"):
        await checked({}, {"old": 1}, prepare)


@pytest.mark.parametrize("schema", [{"$ref": "#/absent"}, {"type": "thing"}, {"properties": 7}])
async def test_a_tools_broken_schema_fails_the_call(schema):
    with pytest.raises(ToolError, match="could not be checked"):
        await checked(schema, {"a": 1})


async def test_a_pattern_that_cannot_be_run_is_left_to_the_tool():
    assert await checked({"properties": {"x": {"pattern": "^(?!-)"}}}, {"x": "-"}) == {"x": "-"}
    keyed = {"patternProperties": {"^(?!-)": INTEGER}, "additionalProperties": False}
    assert await checked(keyed, {"x": "-"}) == {"x": "-"}


async def test_a_schema_that_refers_to_itself_without_end_does_no_harm():
    with pytest.raises(ToolError, match="without end"):
        await checked({"$ref": "#", "required": ["a"]}, {})
