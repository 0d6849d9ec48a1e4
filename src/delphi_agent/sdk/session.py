"""One session: its prompts, commands and history."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, TypedDict, Unpack

from pydantic import TypeAdapter

from delphi_agent.agent.tools import Tool
from delphi_agent.errors import DelphiError
from delphi_agent.protocol.events import Event
from delphi_agent.protocol.requests import QueueMode, check_session_id
from delphi_agent.protocol.runs import Answer, ClientTool, PendingInput
from delphi_agent.protocol.views import EntryView, RunView, SessionView
from delphi_agent.sdk.answers import Approve, Handlers
from delphi_agent.sdk.api import Api, new_key
from delphi_agent.sdk.events import Feed
from delphi_agent.sdk.files import Files
from delphi_agent.sdk.results import Result, T
from delphi_agent.sdk.run import Run


class Choices(TypedDict, total=False):
    """These stick to the session. `project` counts only when the session is made."""

    project: str | None
    name: str | None
    agent: str | None
    system_prompt: str | None
    provider: str | None
    model: str | None


class Handling(TypedDict, total=False):
    """How this process answers the calls that a run waits for."""

    approve: Approve | None
    tools: Sequence[Tool[Any] | ClientTool]  # they run in this process, not on the server


class PromptOptions(Choices, Handling, total=False):
    """All that a prompt may set."""

    queue: QueueMode
    attachments: Sequence[str | Path | bytes]  # images: a path in the workspace, a local file, or the data
    output_schema: dict[str, Any] | None  # in place of `output`, for plain JSON
    idempotency_key: str | None  # by default a new one, which covers the SDK's own retries


_CHOICE_FIELDS = {
    "project": "projectKey",
    "name": "name",
    "agent": "agent",
    "system_prompt": "systemPrompt",
    "provider": "provider",
    "model": "modelId",
}


def fields_of(options: Choices, kind: type = Choices) -> dict[str, Any]:
    """The choices as a request names them."""
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(
            f"There is no option {unknown.pop()!r}. There are: {', '.join(kind.__annotations__)}."
        )
    return {_CHOICE_FIELDS[name]: value for name, value in options.items() if name in _CHOICE_FIELDS}


class Session:
    """A handle on one session. Making the handle sends nothing."""

    def __init__(self, api: Api, id: str) -> None:
        self.id, self._api = check_session_id(id), api
        self._path = f"/api/sessions/{id}"
        self.files = Files(api, self._path)

    def __repr__(self) -> str:
        return f"<Session {self.id}>"

    async def prompt(
        self, text: str, *, output: type[T] | None = None, **options: Unpack[PromptOptions]
    ) -> Result[T]:
        """Runs to the end, or until it needs an input that no handler gives. Raises RunFailed."""
        return await self.stream(text, output=output, **options).result()

    def stream(self, text: str, *, output: type[T] | None = None, **options: Unpack[PromptOptions]) -> Run[T]:
        """Nothing is sent until the run is read. Leaving the loop does not stop it; `abort` does."""
        return self._new_run({"prompt": text}, output, options)

    async def start(
        self, text: str, *, output: type[T] | None = None, **options: Unpack[PromptOptions]
    ) -> Run[T]:
        """Returns as soon as the run is stored. Handlers are called only while it is being read."""
        run = self.stream(text, output=output, **options)
        await run.start()
        return run

    async def continue_(
        self, text: str | None = None, *, output: type[T] | None = None, **options: Unpack[PromptOptions]
    ) -> Result[T]:
        """Runs on from the head, as after a failure, an abort or `navigate`."""
        return await self._new_run({"command": "continue", "prompt": text}, output, options).result()

    def _new_run(self, body: dict[str, Any], output: type[T] | None, options: PromptOptions) -> Run[T]:
        adapter = TypeAdapter(output) if output else None
        handlers = Handlers(options.get("approve"), options.get("tools", ()))
        body |= fields_of(options, PromptOptions) | {
            "sessionId": self.id,
            "queueMode": options.get("queue"),
            "outputSchema": adapter.json_schema() if adapter else options.get("output_schema"),
            "tools": handlers.declared(),
        }
        feed = Feed(self._api, self.id, unsent=body, key=options.get("idempotency_key") or new_key())
        feed.attachments = list(options.get("attachments", ()))
        return Run(feed, adapter, handlers)

    def run(
        self,
        id: str,
        *,
        after: str | None = None,
        output: type[T] | None = None,
        **handling: Unpack[Handling],
    ) -> Run[T]:
        """A run that exists already, with its events from the start or from the cursor `after`."""
        return Run(
            Feed(self._api, self.id, id, after), TypeAdapter(output) if output else None, Handlers(**handling)
        )

    async def pending_inputs(self) -> list[PendingInput]:
        run_id = (await self.info()).active_run_id
        return (await self.run(run_id).info()).pending_inputs if run_id else []

    async def respond(
        self, *answers: Answer, output: type[T] | None = None, **handling: Unpack[Handling]
    ) -> Result[T]:
        """Answers the waiting run, from any process, and runs on as `prompt` does."""
        run = self.run((await self.info()).active_run_id or "", output=output, **handling)
        await run.respond(*answers)
        return await run.result()

    async def abort(self) -> bool:
        """Stops the active run, a compaction, or else the run that is next. False if there was none."""
        return bool((await self._command("abort"))["applied"])

    async def steer(self, text: str) -> str:
        """Joins the active run before its next model call, or else the next run. Returns the steer's id."""
        return str((await self._command("steer", {"prompt": text}))["steerId"])

    async def withdraw_steer(self, steer_id: str) -> bool:
        """False if a run has taken the steer already. `info()` lists the pending ones."""
        # None would count as absent, and abort the run. The server refuses an empty id.
        return bool((await self._command("abort", steerId=steer_id or ""))["applied"])

    async def compact(self, keep: int | None = None) -> bool:
        """Summarises all but the newest `keep` messages. False if there was nothing to summarise."""
        ack = await self._command("compact", keep=keep)
        if "error" in ack:
            raise DelphiError(ack["message"], ack["error"])
        return bool(ack["applied"])

    async def fork(self, entry_id: str | None = None, *, name: str | None = None) -> "Session":
        """A new session with the history and the files as they were at that entry, by default the head."""
        ack = await self._command("fork", {"name": name}, entryId=entry_id)
        return Session(self._api, ack["forkSessionId"])

    async def navigate(self, entry_id: str) -> None:
        """Moves the head, and the files with it. Nothing is deleted."""
        await self._command("navigate", entryId=entry_id)

    async def prune(self) -> int:
        """Gives up the versions of the files before the head's, for good. Returns the bytes that it freed."""
        return int((await self._command("prune"))["freedBytes"])

    async def _command(self, command: str, more: dict[str, Any] | None = None, **args: Any) -> dict[str, Any]:
        body = {"sessionId": self.id, "command": command, "commandArgs": args, **(more or {})}
        async with aclosing(Feed(self._api, self.id, unsent=body, key=new_key()).read()) as events:
            return (await anext(events)).data.model_dump()

    async def events(self, after: str | None = None) -> AsyncIterator[Event]:
        """The events of all its runs, past and live. It ends only when the session is deleted."""
        async with aclosing(Feed(self._api, self.id, cursor=after).read()) as events:
            async for event in events:
                if event.name == "ack":
                    return
                yield event

    async def info(self) -> SessionView:
        return await self._api.one(SessionView, self._path)

    async def rename(self, name: str) -> None:
        await self._api.fetch("PATCH", self._path, body={"name": name})

    async def delete(self) -> None:
        await self._api.fetch("DELETE", self._path, done_if="not_found")

    async def entries(
        self, *, tree: bool = False, subagent_id: str | None = None, limit: int | None = None
    ) -> list[EntryView]:
        """Root to head, or with `tree` every branch. With a limit, the newest ones."""
        query = {"tree": tree, "subagentId": subagent_id}
        pages = [page async for page in self._api.pages(EntryView, f"{self._path}/entries", query, limit)]
        return [entry for page in reversed(pages) for entry in page]

    async def runs(self, *, limit: int | None = None) -> list[RunView]:
        """Newest first."""
        return await self._api.many(RunView, f"{self._path}/runs", limit=limit)

    async def last_assistant_text(self) -> str | None:
        for limit in (8, None):  # it is nearly always among the newest few
            for entry in reversed(await self.entries(limit=limit)):
                if entry.role == "assistant" and entry.text:
                    return entry.text
        return None
