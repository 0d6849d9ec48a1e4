import pytest

from delphi_agent.agent import schemas
from delphi_agent.agent.arguments import check_schema, problems, validate
from delphi_agent.agent.tools import Tool, ToolError
from delphi_agent.llm.messages import ToolCall

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
INTEGERS = {"type": "array", "items": INTEGER}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def checked(schema, arguments=None, prepare=None, malformed=None):
    call = ToolCall(id="a", name="f", arguments=arguments or {}, malformed=malformed)
    before = call.model_dump()
    try:
        return validate(Tool("f", "", schema, run=None, prepare=prepare), call)
    finally:
        assert call.model_dump() == before


@pytest.mark.parametrize(
    ("schema", "given", "expected"),
    [
        (INTEGER, "42", 42),
        (INTEGER, 3.0, 3),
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
def test_slips_are_mended(schema, given, expected):
    whole = {"properties": {"x": schema}, "$defs": {"integers": INTEGERS}}
    assert repr(checked(whole, {"x": given})) == repr({"x": expected})


def test_an_optional_null_is_absent():
    assert checked({"properties": {"x": INTEGER}}, {"x": None}) == {}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "'n' is a required property"),
        ({"n": None}, "n: None is not of type 'integer'"),
        ({"n": "many"}, "n: 'many' is not of type 'integer'"),
        ({"n": 1.5}, "n: 1.5 is not"),
        ({"n": True}, "n: True is not"),
        ({"n": 1, "all": [1, "x"]}, r"all\[1\]: 'x' is not"),
        ({"n": 1, "m": 1}, r"'m' is not allowed \(known properties: n, all\)"),
        ({"n": "x" * 100_000}, "xxx' is not of type 'integer'"),
    ],
)
def test_the_message_names_the_cause(arguments, cause):
    schema = {"properties": {"n": INTEGER, "all": INTEGERS}, "required": ["n"], "additionalProperties": False}
    with pytest.raises(ToolError, match=cause) as caught:
        checked(schema, arguments)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        ('{"a": "b', "not valid JSON"),
        ("[1]", "not a JSON object"),
        ('{"a":' * 65 + "1" + "}" * 65, "64 deep"),
    ],
)
def test_malformed_arguments_are_shown(raw, cause):
    with pytest.raises(ToolError, match=cause) as caught:
        checked({}, malformed=raw)
    assert raw in str(caught.value)


def test_prepare_works_on_a_copy_before_validation():
    def prepare(arguments):
        return {"n": arguments["old"].pop()}

    assert checked({"properties": {"n": INTEGER}}, {"old": ["1"]}, prepare) == {"n": 1}
    with pytest.raises(ToolError, match="Invalid arguments for f"):
        checked({}, {"old": 1}, prepare)


def test_a_reference_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    schema = {"$ref": (tmp_path / "schema.json").as_uri()}
    assert "points to nothing inside the schema" in problems(schema, 1)
    with pytest.raises(ToolError, match="points to nothing inside the schema"):
        checked(schema)


@pytest.mark.parametrize("schema", [{"$ref": "#"}, {"type": "thing"}, {"properties": 7}])
def test_a_tools_broken_schema_fails_the_call(schema):
    with pytest.raises(ToolError, match="could not be checked"):
        checked(schema, {"a": 1})


def test_a_pattern_that_cannot_be_run_is_left_to_the_tool():
    assert checked({"properties": {"x": {"pattern": "^(?!-)"}}}, {"x": "-"}) == {"x": "-"}


def nest(levels):
    return {"not": nest(levels - 1)} if levels else {}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ([], "JSON object"),
        ({"type": "thing"}, "type: 'thing'"),
        ({"properties": {"a": {"minimum": "1"}}}, r"properties\.a\.minimum"),
        ({"properties": []}, "properties"),
        ({"allOf": 7}, "allOf"),
        ({"$ref": "https://schemas.invalid/a"}, "must point inside"),
        ({"$ref": "#/$defs/absent"}, "points to nothing"),
        ({"$ref": "#/default", "default": {"$ref": "#"}}, "points to no schema"),
        ({"$ref": "#"}, "without end"),
        ({"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/b"}]}, "b": {"$ref": "#/$defs/a"}}}, "without end"),
        ({"$dynamicRef": "#a"}, "not supported"),
        ({"items": {"$id": "https://schemas.invalid/a"}}, "only the root"),
        ({"pattern": "("}, "pattern"),
        ({"patternProperties": {r"(a)\1": {}}}, "refers back"),
        ({"patternProperties": {"a": {}}, "unevaluatedProperties": False}, "together"),
        ({"description": "x" * 70_000}, "over 64 KB"),
        ({"anyOf": [{"const": n} for n in range(600)]}, "more than 500 parts"),
        (nest(40), "nested"),
    ],
)
def test_a_bad_schema_is_refused(schema, cause):
    with pytest.raises(ValueError, match=cause):
        check_schema(schema)


def test_sound_schemas_pass_and_are_enforced():
    tree = {"properties": {"name": STRING, "children": {"items": {"$ref": "#"}}}}
    pair = {"$schema": DRAFT_7, "items": [INTEGER, {"$ref": "#/definitions/s"}], "definitions": {"s": STRING}}
    keyed = {"patternProperties": {"^n": INTEGER}, "additionalProperties": STRING}
    for schema, good, bad, expected in [
        (
            tree,
            {"children": [{}]},
            {"children": [{"name": 1}]},
            "children[0].name: 1 is not of type 'string'",
        ),
        (pair, [1, "a"], [1, 2], "[1]: 2 is not of type 'string'"),
        (keyed, {"n": 1, "s": ""}, {"n": ""}, "n: '' is not of type 'integer'"),
        ({"pattern": r"\p{Han}"}, "a数", "a", r"'a' does not match '\\p{Han}'"),
        ({"uniqueItems": True}, [1, True, {"a": 1}], [1, 1.0], "the items must differ from each other"),
    ]:
        check_schema(schema)
        assert (problems(schema, good), problems(schema, bad)) == (None, expected)


def test_a_pattern_cannot_hang_the_loop():
    evil, text = "^(a+)+$", "a" * 100 + "!"
    schema = {
        "$schema": DRAFT_7,
        "pattern": evil,
        "items": {"$ref": "#"},
        "patternProperties": {evil: {}},
        "additionalProperties": False,
    }
    assert "does not match" in problems(schema, [text])
    assert "is not allowed" in problems(schema, {text: 1})


@pytest.mark.parametrize("schema", [{"anyOf": [{}] * 20_000}, {"type": [{"a": n} for n in range(5000)]}])
def test_checking_a_schema_is_stopped_too(schema, monkeypatch):
    monkeypatch.setattr(schemas, "MAX_CPU_SECONDS", 0.001)
    with pytest.raises(ValueError, match="takes too long"):
        check_schema(schema)


def test_references_that_multiply_are_stopped(monkeypatch):
    monkeypatch.setattr(schemas, "MAX_CPU_SECONDS", 0.02)
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    schema = {"$ref": "#/$defs/d0", "$defs": {**doubling, "d40": {}}}
    assert "takes too long" in problems(schema, 1)
    with pytest.raises(ToolError, match="takes too long"):
        checked(schema)
