"""What the tests of agents, approvals and outside tools share."""

import base64
import io
import json

import PIL.Image

from tests.support.api import Stream

CAREFUL = {
    "overridable": ["tools", "outputSchema"],
    "tools": {"*": "allow", "bash": "ask"},
}
LOCATE = {
    "name": "locate",
    "description": "Where the user is",
    "inputSchema": {"type": "object", "properties": {"exact": {"type": "boolean"}}},
}


def together(*steps):
    """One model step that makes the calls of all these."""
    return {"tools": [call for step in steps for call in step["tools"]]}


def numbered_call(name, **args):
    """A step, in the OpenAI format, from a provider that calls the first call of every reply call_0."""
    call = {"index": 0, "id": "call_0", "function": {"name": name, "arguments": json.dumps(args)}}
    chunk = {"choices": [{"index": 0, "delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}
    return {"raw": f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"}


def waiting(stream):
    """The requests of a stream that has ended to wait for them."""
    assert stream.names[-2:] == ["input_required", "ack"], stream.events[-2:]
    return stream.data("input_required")[-1]["requests"]


def answer(request, decision=None, **fields):
    return {"toolCallId": request["toolCallId"], "decision": decision, **fields}


def post_answers(session, *answers, headers=None):
    return session.post(headers, command="respond", commandArgs={"responses": answers})


def respond(session, *answers, headers=None):
    return Stream(post_answers(session, *answers, headers=headers)).finish()


def refusal(response):
    return response.status_code, response.json()["message"]


def audit(session, action):
    rows = session.get("/api/audit", limit=1000)
    return [row for row in rows[::-1] if (row["sessionId"], row["action"]) == (session.id, action)]


def png(width=4, height=3, mode="RGB"):
    picture = io.BytesIO()
    PIL.Image.new(mode, (width, height)).save(picture, "png")
    return picture.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()
