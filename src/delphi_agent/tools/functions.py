"""`@tool`, which makes a tool of a typed Python function."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, get_args, get_origin, get_type_hints, overload

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from delphi_agent.agent.tools import Arguments, Category, Output, Tool, ToolError, legal_name
from delphi_agent.capacity.threads import Threads
from delphi_agent.data import explain
from delphi_agent.tasks import resolved
from delphi_agent.tools.context import ToolContext

Function = Callable[..., Any]

_threads = Threads("tool")


@overload
def tool(function: Function, /) -> Tool[ToolContext]: ...


@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    category: Category | str = Category.MUTATING,
    parallel: bool | None = None,
) -> Callable[[Function], Tool[ToolContext]]: ...


def tool(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    category: Category | str = Category.MUTATING,
    parallel: bool | None = None,
) -> Tool[ToolContext] | Callable[[Function], Tool[ToolContext]]:
    """The signature gives the schema, and the docstring the description.

    A parameter annotated `ToolContext` is hidden from the model and tells who is calling. The function
    returns text, anything that pydantic can write as JSON, or an `Output`. Only a READONLY tool is parallel
    by default. A plain function runs in a thread, which an abort cannot stop: its result is dropped.
    """
    kind = Category(category.upper())

    def decorate(function: Function) -> Tool[ToolContext]:
        if not inspect.isroutine(function):
            raise TypeError('@tool takes a function; options go by name, as in @tool(name="lookup").')
        tool_name = function.__name__ if name is None else name
        if legal_name(tool_name) != tool_name:
            raise ValueError(
                f"Providers would refuse the tool name {tool_name!r}. Use up to 64 letters, digits, _ and -, "
                f'as in @tool(name="{legal_name(tool_name)}").'
            )
        try:
            parameters, hidden = _parameters(function)
            adapter = _adapter(parameters)
            schema = adapter.json_schema(schema_generator=_Untitled)
        except (TypeError, NameError, PydanticUserError) as error:
            raise TypeError(f"{function.__qualname__} cannot be a tool: {error}") from None

        async def run(arguments: Arguments, context: ToolContext) -> Output:
            try:
                values = adapter.validate_json(to_json(arguments))
            except ValidationError as error:
                raise ToolError(f"Invalid arguments: {explain(error)}") from None
            result = await _call(partial(function, **values), hidden, context)
            if isinstance(result, Output):
                return result
            if isinstance(result, str):
                return Output(result)
            return Output(to_json(result, inf_nan_mode="null", fallback=str).decode())

        return Tool(
            name=tool_name,
            description=description or inspect.getdoc(function) or tool_name,
            parameters=schema,
            run=run,
            category=kind,
            parallel=kind is Category.READONLY if parallel is None else parallel,
        )

    return decorate if function is None else decorate(function)


def _parameters(function: Function) -> tuple[list[inspect.Parameter], list[str]]:
    """The parameters that the model fills, and the names of those that get the context."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("it must return its result; ToolContext.update shows progress.")
    hints = get_type_hints(function, include_extras=True)
    shown, hidden = [], []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"its parameter {name} must be one that is passed by name.")
        if name not in hints:
            raise TypeError(f"its parameter {name} needs a type annotation.")
        hint = hints[name]
        if (get_args(hint)[0] if get_origin(hint) is Annotated else hint) in (
            ToolContext,
            ToolContext | None,
        ):
            hidden.append(name)
        else:
            shown.append(parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hint))
    return shown, hidden


def _adapter(parameters: list[inspect.Parameter]) -> TypeAdapter[Arguments]:
    """Validates by a signature, not by a model, where names such as `schema` and `_id` are taken."""

    def collect(**values: Any) -> Arguments:
        return values

    collect.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    collect.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return TypeAdapter(collect)  # type: ignore[arg-type]


async def _call(function: Function, hidden: list[str], context: ToolContext) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(**dict.fromkeys(hidden, context))
    loop = asyncio.get_running_loop()
    waiting = True

    def show(text: str) -> None:
        if waiting:
            context.update(text)

    def update(text: str) -> None:
        loop.call_soon_threadsafe(show, text)

    call = partial(function, **{name: replace(context, update=update) for name in hidden})
    try:
        result = await _threads.run(call)
    finally:
        waiting = False
    return await resolved(result)  # an async function in a plain wrapper


class _Untitled(GenerateJsonSchema):
    """A title only repeats the name, and would be paid for in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
