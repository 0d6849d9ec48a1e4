"""Turns an AG-UI request into chat requests.

The client sends its whole history, and the session has its own. What follows the client's last reply is new:
user messages become a prompt, and tool messages and `resume` answer the calls that a run waits on.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ag_ui.core import ResumeEntry, RunAgentInput, ToolMessage, UserMessage

from delphi_agent.data import digest, now_ms
from delphi_agent.errors import BadRequest, Conflict, DelphiError, NotFound
from delphi_agent.llm.messages import Message
from delphi_agent.protocol.events import Ack
from delphi_agent.protocol.requests import ChatRequest, check_session_id, parse
from delphi_agent.protocol.runs import Answer
from delphi_agent.runtime.events.frames import unlogged_event
from delphi_agent.runtime.events.streams import DirectStream, Stream
from delphi_agent.runtime.node import Node
from delphi_agent.runtime.sessions import transitions
from delphi_agent.server.ag_ui.messages import attachments_of, conversation, text_of, transcript
from delphi_agent.store.records import RunState, Session
from delphi_agent.tenancy.identity import Caller

COMPARED_MESSAGES = 32
MOST_LOOKED_FOR = 100
MOVED_ON = "The user wrote a new message instead of answering."


def session_id_of(thread_id: str) -> str:
    """The thread's id where it can be, so that a front end can reach the thread's files."""
    try:
        return check_session_id(thread_id)
    except BadRequest:
        return digest(thread_id)


class Turn:
    """One AG-UI request, and the chat requests that carry it out."""

    def __init__(self, node: Node, caller: Caller, input: RunAgentInput, agent: str | None) -> None:
        self.input = input
        self.abandoned: list[str] = []  # the calls that waited in a run which this turn aborts
        self._node, self._caller, self._agent = node, caller, agent or None
        self._session_id = session_id_of(self.input.thread_id)
        self._earlier, _, self._new = conversation(self.input)

    async def start(self) -> Stream:
        session = None
        with suppress(NotFound):  # if it is somebody else's, the request is refused when it is sent
            session = await self._node.sessions.find(self._caller, self._session_id)
        active = session.active if session else None
        waiting = active if active and active.status == "WAITING" else None
        answers = self._answers(waiting) if waiting else []
        if any(message.role == "user" for message in self._new):
            prompt = await self._prompt(await self._stored(session), idle=not active)
            return await self._say(prompt, waiting, answers)
        if answers:
            return await self._respond(answers)
        resume = self.input.resume or []
        if any(entry.status == "resolved" for entry in resume):  # a repeat, or else refused as too late
            return await self._respond([_decision(entry) for entry in resume])
        if waiting or resume:  # asks again, or lets the client forget interrupts that are gone
            pending = [request.model_dump() for request in waiting.pending_inputs] if waiting else []
            ack = Ack.model_validate({"command": "respond", "applied": False, "pendingInputs": pending})
            return DirectStream([unlogged_event(b"", ack)])
        if not session:
            raise BadRequest("messages: there is no new user message to answer.")
        return await self._run({"command": "continue"})

    async def _say(self, prompt: dict[str, Any], waiting: RunState | None, answers: list[Answer]) -> Stream:
        """The run that waits takes the message if the turn also answers it. Any other run gives way."""
        if waiting:
            self.abandoned = [request.tool_call_id for request in waiting.pending_inputs]
            if answers and (complete := _completed(waiting, answers)):
                await self._send({**prompt, "command": "steer"})
                return await self._respond(complete, "after steer")
        # A front end's stop button only closes the connection, so the last run may still be at work.
        return await self._run({**prompt, "queueMode": "INTERRUPT"})

    async def _run(self, body: dict[str, Any]) -> Stream:
        tools = [
            {"name": tool.name, "description": tool.description, "inputSchema": tool.parameters or {}}
            for tool in self.input.tools or ()
        ]
        return await self._send({**body, "agent": self._agent, "tools": tools})

    async def _respond(self, answers: list[Answer], step: str = "") -> Stream:
        answers = sorted(answers, key=lambda answer: answer.tool_call_id)  # so that a repeat is known
        return await self._send({"command": "respond", "commandArgs": {"responses": answers}}, step)

    async def _send(self, body: dict[str, Any], step: str = "") -> Stream:
        request = parse(ChatRequest, {**body, "sessionId": self._session_id})
        key = digest(f"ag-ui\n{self._session_id}\n{step}\n{self.input.run_id}")
        try:
            return await self._node.chat.handle(self._caller, request, key)
        except Conflict as error:
            if error.code == "idempotency_conflict":
                raise Conflict(
                    "This runId has been used in this thread. Use a new one.", error.code
                ) from None
            raise

    def _answers(self, run: RunState) -> list[Answer]:
        resumed = {entry.interrupt_id: entry for entry in self.input.resume or ()}
        results = {message.tool_call_id: message for message in self._new if message.role == "tool"}
        answers = []
        for request in run.pending_inputs:
            if request.kind == "approval" and request.tool_call_id in resumed:
                answers.append(_decision(resumed[request.tool_call_id]))
            elif request.kind == "tool" and request.tool_call_id in results:
                answers.append(_result(results[request.tool_call_id]))
        return answers

    async def _stored(self, session: Session | None) -> list[Message]:
        """The session's last messages, newest first, without failed replies."""
        found: list[Message] = []
        if session:
            async for entry in self._node.queries.from_head(session):
                if (message := entry.message) and not (message.role == "assistant" and message.failed):
                    found.append(message)
                if len(found) == COMPARED_MESSAGES:
                    break
        return found

    async def _prompt(self, stored: list[Message], idle: bool) -> dict[str, Any]:
        # A user message with no reply after it was either refused, or stored by a run that failed.
        *unanswered, last = [message for message in self._new if message.role == "user"]
        text, attachments = text_of(last), attachments_of(last)
        if idle and not attachments and stored and stored[0].role == "user" and _holds(stored[0], text):
            return {"command": "continue"}
        taken = [message for message in stored if message.role == "user"][: len(unanswered)]
        missed = await asyncio.to_thread(_missed, unanswered, taken) if unanswered else []
        notes = [f"{item.description}: {item.value}" for item in self.input.context or ()]
        notes += [text_of(message) for message in self._new if message.role in ("system", "developer")]
        parts = [*missed, text, _tagged("context", "\n".join(notes))]
        if not stored:
            parts.append(_tagged("earlier_conversation", transcript(self._earlier)))
        return {"prompt": "\n\n".join(filter(None, parts)), "attachments": attachments}


def _decision(entry: ResumeEntry) -> Answer:
    if entry.status == "cancelled":
        return Answer(tool_call_id=entry.interrupt_id, decision="deny")
    payload = entry.payload if isinstance(entry.payload, dict) else {"approved": entry.payload}
    approved, message = payload.get("approved"), payload.get("message")
    if not isinstance(approved, bool) or not isinstance(message, str | None):
        raise BadRequest("resume: a payload needs `approved`, true or false, and may add a `message`.")
    if approved and payload.get("editedArgs") is not None:
        raise BadRequest("resume: a call's arguments cannot be edited. Deny it, with a message.")
    return Answer(tool_call_id=entry.interrupt_id, decision="allow" if approved else "deny", message=message)


def _result(message: ToolMessage) -> Answer:
    text = "\n".join(filter(None, [text_of(message), message.error]))
    return Answer(tool_call_id=message.tool_call_id, result=text, is_error=bool(message.error))


def _completed(run: RunState, answers: list[Answer]) -> list[Answer] | None:
    """The answers, with a denial for each call that has none. None if the run would refuse them."""
    given = {answer.tool_call_id: answer for answer in answers}
    complete = [
        given.get(request.tool_call_id)
        or Answer(tool_call_id=request.tool_call_id, decision="deny", message=MOVED_ON)
        for request in run.pending_inputs
    ]
    try:
        transitions.answer(run.model_copy(), complete, now_ms())
    except DelphiError:
        return None
    return complete


def _missed(unanswered: list[UserMessage], taken: Sequence[Message]) -> list[str]:
    """The texts that the session has not stored. Only the newest are looked for, which bounds the work."""
    texts = [text_of(message) for message in unanswered]
    stored = [f"\n\n{message.text}\n\n" for message in taken]
    older, newest = texts[:-MOST_LOOKED_FOR], texts[-MOST_LOOKED_FOR:]
    return older + [text for text in newest if not any(f"\n\n{text}\n\n" in each for each in stored)]


def _holds(message: Message, text: str) -> bool:
    return f"\n\n{text}\n\n" in f"\n\n{message.text}\n\n"


def _tagged(tag: str, text: str) -> str:
    return text and f"<{tag}>\n{text}\n</{tag}>"
