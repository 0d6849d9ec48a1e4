import asyncio
import random
import socket

import pytest

from delphi_agent.capacity.budget import current_tenant
from delphi_agent.schemas import workers
from delphi_agent.schemas.checks import Checker, admit, compile_blocking

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


async def problems(schema, value):
    return (await Checker(schema).check(value))[1]


async def test_a_reference_is_never_fetched(tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "string"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        for schema in [{"$ref": url}, {"$ref": file.as_uri()}, {"$id": url, "items": {"$ref": "other.json"}}]:
            for attempt in (admit(schema), problems(schema, 1), asyncio.to_thread(compile_blocking, schema)):
                with pytest.raises(ValueError, match="points to nothing inside the schema"):
                    await attempt
        own_draft = {"$schema": url, "items": {"$schema": url, "anyOf": [INTEGER]}}
        assert await Checker(own_draft).check(["1"], mend=True) == ([1], None)
        with pytest.raises(BlockingIOError):
            server.accept()


def nest(levels):
    return {"not": nest(levels - 1)} if levels else {}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ([], "JSON object"),
        ({"type": "thing"}, 'type: "thing" is not one of .*"integer"'),
        ({"properties": {"a": {"minimum": "1"}}}, r"properties\.a\.minimum"),
        ({"properties": []}, "properties"),
        ({"allOf": 7}, "allOf"),
        ({"$ref": "https://schemas.invalid/a"}, "nothing inside the schema"),
        ({"$ref": "#/$defs/absent"}, "points to nothing"),
        ({"$ref": "#/default", "default": {"$ref": "#"}}, "points to no schema"),
        ({"$ref": "#"}, "without end"),
        ({"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/b"}]}, "b": {"$ref": "#/$defs/a"}}}, "without end"),
        ({"items": {"$dynamicRef": "#a"}, "$dynamicAnchor": "a"}, "not supported"),
        ({"items": {"$id": "https://schemas.invalid/a"}}, "only the root"),
        ({"pattern": "("}, "pattern"),
        ({"patternProperties": {r"(a)\1": {}}}, "refers back"),
        ({"description": "x" * 70_000}, "over 64 KB"),
        ({"anyOf": [{"const": n} for n in range(600)]}, "more than 500 parts"),
        (nest(40), "nested"),
        (nest(400), "nested"),
    ],
)
async def test_a_bad_schema_is_refused(schema, cause):
    with pytest.raises(ValueError, match=cause):
        await admit(schema)


async def test_sound_schemas_pass_and_are_enforced():
    tree = {"properties": {"name": STRING, "children": {"items": {"$ref": "#"}}}}
    pair = {"$schema": DRAFT_7, "items": [INTEGER, {"$ref": "#/definitions/s"}], "definitions": {"s": STRING}}
    keyed = {"patternProperties": {"^n": INTEGER}, "additionalProperties": STRING}
    for schema, good, bad, expected in [
        (
            tree,
            {"children": [{}]},
            {"children": [{"name": 1}]},
            'children[0].name: 1 is not of type "string"',
        ),
        (pair, [1, "a"], [1, 2], '[1]: 2 is not of type "string"'),
        (keyed, {"n": 1, "s": ""}, {"n": ""}, 'n: "" is not of type "integer"'),
        ({"pattern": r"\p{Han}"}, "a数", "a", r'"a" does not match "\p{Han}"'),
        ({"uniqueItems": True}, [1, True, {"a": 1}], [1, 1.0], "[1,1.0] has non-unique elements"),
        ({"enum": [1, 2, 3, 4]}, 1, 5, "5 is not one of [1,2,3,4]"),
        ({"anyOf": [{"type": "null"}, {"required": ["a"]}]}, None, {}, '"a" is a required property'),
    ]:
        await admit(schema)
        assert (await problems(schema, good), await problems(schema, bad)) == (None, expected)


async def test_a_pattern_cannot_hang_the_loop():
    evil, text = "^(a+)+$", "a" * 100 + "!"
    schema = {
        "$schema": DRAFT_7,
        "pattern": evil,
        "items": {"$ref": "#"},
        "patternProperties": {evil: {}},
        "additionalProperties": False,
    }
    assert "does not match" in await problems(schema, [text])
    assert "is not allowed" in await problems(schema, {text: 1})


@pytest.mark.parametrize(
    "schema",
    [
        *(
            {"$ref": f"#/$defs/{name}", "$defs": {name: STRING}}
            for name in ("Page[User]", "名 字", "100%", "a#b")
        ),
        {"$ref": "#/$defs/a%20b~1c", "$defs": {"a b/c": STRING}},
        {"$ref": "#name", "$defs": {"a": {"$anchor": "name", **STRING}}},
        {"$schema": DRAFT_7, "$ref": "#/$defs/a", "$defs": {"a": STRING}},
        {"$schema": DRAFT_7, "format": "email", "contentMediaType": "application/json", **STRING},
        {"$id": "not a URI", **STRING},
    ],
)
async def test_what_generators_write_is_accepted(schema):
    await admit(schema)
    assert await problems(schema, "{") is None
    assert await problems(schema, 1) == '1 is not of type "string"'
    assert await Checker(schema).check(1, mend=True) == ("1", None)


def doubling(keyword):
    levels = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    return {"$ref": "#/$defs/d0", "$defs": {**levels, "d40": INTEGER}}


def unevaluated(levels):
    inner = unevaluated(levels - 1) if levels else {"properties": {"a": {}}}
    return {"allOf": [inner], "unevaluatedProperties": False}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (doubling("anyOf"), "x"),
        (unevaluated(35), {"a": 1}),
        ({"pattern": "[ab]*a[ab]{3000}c"}, "".join(random.Random(0).choices("ab", k=1_000_000))),
        ({"items": {"enum": [[n] for n in range(6000)]}}, [[5999]] * 100_000),
    ],
    ids=["references", "unevaluated", "pattern", "sizes"],
)
async def test_a_check_that_costs_too_much_is_stopped(schema, value):
    with pytest.raises(ValueError, match=r"takes too long \(the limit is 0.5 s"):
        await problems(schema, value)
    assert await problems(INTEGER, [str(value)[:20]])  # the next check has a new worker


async def test_a_costly_schema_still_passes_a_good_value():
    assert await Checker(doubling("allOf")).check(1, mend=True) == (1, None)


async def test_only_the_first_of_very_many_errors_is_built():
    assert await problems({"items": STRING}, [1] * 500_000) == '[0]: 1 is not of type "string"'


async def test_one_tenants_costly_checks_do_not_hold_up_anothers():
    current_tenant.set("greedy")
    greedy = [asyncio.create_task(problems(doubling("allOf"), f"x{n}")) for n in range(20)]
    await asyncio.sleep(0)
    current_tenant.set("quiet")
    assert await problems(INTEGER, "quiet")
    assert sum(task.done() for task in greedy) < 10
    for task in greedy:
        task.cancel()
    await asyncio.gather(*greedy, return_exceptions=True)


async def test_a_worker_that_died_while_idle_is_replaced():
    assert await problems(INTEGER, "before")
    for worker in workers._idle:
        worker.kill()
    assert await problems(INTEGER, "after")
