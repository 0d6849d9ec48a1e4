import asyncio
import functools
import json
import threading
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from delphi_agent.agent.tools import Category, Output, ToolError
from delphi_agent.tools.context import ToolContext
from delphi_agent.tools.functions import tool


def context(update=print):
    return ToolContext("acme", "user-1", "main", "run-1", "call-1", None, {}, False, update)


class Order(BaseModel):
    id: int
    due: date


def test_the_signature_gives_the_schema():
    @tool
    async def lookup(
        caller: ToolContext,
        schema: Annotated[str, Field(description="Where to look.")],
        _id: "int",
        detail: Literal["short", "full"] = "short",
        limit: int = Field(5, ge=1),
    ):
        """Finds an order.

        Also an archived one.
        """

    assert (lookup.name, lookup.description) == ("lookup", "Finds an order.\n\nAlso an archived one.")
    assert lookup.parameters == {
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "schema": {"type": "string", "description": "Where to look."},
            "_id": {"type": "integer"},
            "detail": {"type": "string", "enum": ["short", "full"], "default": "short"},
            "limit": {"type": "integer", "minimum": 1, "default": 5},
        },
        "required": ["schema", "_id"],
    }
    assert (lookup.category, lookup.parallel, lookup.repeatable) == (Category.MUTATING, False, False)


def test_options():
    made = tool(name="find-it", description="Finds.", category="readonly")(lambda: None)
    assert (made.name, made.description, made.category) == ("find-it", "Finds.", Category.READONLY)
    assert (made.parallel, made.repeatable) == (True, False)
    assert made.parameters == {"type": "object", "properties": {}, "additionalProperties": False}
    assert not tool(name="a", category=Category.READONLY, parallel=False)(lambda: None).parallel


async def test_arguments_arrive_typed_and_the_caller_cannot_be_chosen():
    @tool
    async def ship(order: Order, limit: int = Field(5), caller: ToolContext | None = None):
        return [order.due.year, limit, caller.tenant, caller.user, caller.session_id]

    arguments = {"order": {"id": 1, "due": "2030-01-02"}}
    assert (await ship.run(arguments, context())).text == '[2030,5,"acme","user-1","main"]'
    with pytest.raises(ToolError, match=r"order\.due: Input should be a valid date"):
        await ship.run({"order": {"id": 1, "due": "soon"}}, context())
    with pytest.raises(ToolError, match="caller: Unexpected"):
        await ship.run(arguments | {"caller": {"tenant": "rival"}}, context())


@pytest.mark.parametrize(
    ("result", "output"),
    [
        ('say "é"', Output('say "é"')),
        (None, Output("null")),
        ({"名": Decimal("1.50"), "x": float("nan")}, Output('{"名":"1.50","x":null}')),
        ([Order(id=1, due="2030-01-02")], Output('[{"id":1,"due":"2030-01-02"}]')),
        (range, Output(json.dumps(str(range)))),
        (Output("no", is_error=True), Output("no", is_error=True)),
    ],
)
async def test_results(result, output):
    assert await tool(name="give")(lambda: result).run({}, context()) == output


async def test_plain_functions_run_in_threads_and_report_on_the_loop():
    together, shown = threading.Barrier(20, timeout=10), []

    @tool
    def meet(caller: ToolContext):
        caller.update("waiting")
        return together.wait()

    caller = context(lambda text: shown.append((text, threading.current_thread())))
    outputs = await asyncio.gather(*(meet.run({}, caller) for _ in range(20)))
    assert sorted(int(output.text) for output in outputs) == list(range(20))
    assert shown == [("waiting", threading.current_thread())] * 20


async def test_an_abort_does_not_wait_for_a_thread_or_hear_from_it():
    go, done, shown = threading.Event(), threading.Event(), asyncio.Queue()

    @tool
    def slow(caller: ToolContext):
        caller.update("early")
        go.wait(10)
        caller.update("late")
        done.set()

    call = asyncio.create_task(slow.run({}, context(shown.put_nowait)))
    assert await shown.get() == "early"
    call.cancel()
    await asyncio.wait([call])
    assert not done.is_set()
    go.set()
    assert await asyncio.to_thread(done.wait, 10)
    assert shown.empty()


async def test_methods_and_wrapped_functions():
    class Shop:
        async def price(self, count: int):
            return count * 3

    price = Shop().price
    for function in (price, functools.wraps(price)(lambda **values: price(**values))):
        assert (await tool(function).run({"count": 2}, context())).text == "6"


def test_what_cannot_be_a_tool_is_refused_at_once():
    def untyped(order): ...
    def starred(*orders: int): ...
    def unknown(order: "Missing"): ...  # noqa: F821
    def opaque(lock: threading.Event): ...
    def generator():
        yield

    for function, cause in [
        (untyped, "untyped cannot be a tool: its parameter order needs a type annotation"),
        (starred, "orders must be one that is passed by name"),
        (unknown, "'Missing' is not defined"),
        (opaque, "threading.Event"),
        (generator, "must return its result"),
        ("lookup", "options go by name"),
    ]:
        with pytest.raises(TypeError, match=cause):
            tool(function)
    for name in ["", "a.b", "查询", "a" * 65]:
        with pytest.raises(ValueError, match="refuse the tool name"):
            tool(name=name)(lambda: None)
