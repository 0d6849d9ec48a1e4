"""What OpenAPI cannot learn from the routes' signatures: bodies read by hand, errors and events."""

from typing import Any

from pydantic.json_schema import models_json_schema

from delphi_agent.data import Record
from delphi_agent.protocol.events import EVENT_TYPES, Envelope
from delphi_agent.protocol.requests import ChatRequest, NewSession, Renaming
from delphi_agent.server.errors import ErrorBody

_ERRORS = {
    "400": "Bad input",
    "401": "No identity",
    "403": "Not allowed",
    "404": "No such thing, or not the caller's",
    "409": "The session is busy, or the request conflicts with an earlier one",
    "410": "The files at that entry were given up by `prune`",
    "413": "Too large, or past a limit on stored bytes: `history_limit` or `storage_limit`",
    "429": "The tenant is at its rate limit, or has its full share of the server; see Retry-After",
    "503": "The node drains, is overloaded or has a full disk (`disk_full`), or a back end is away",
}
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


def _ref(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


def _header(name: str) -> dict[str, Any]:
    return {"name": name, "in": "header", "schema": {"type": "string"}}


def json_body(name: str) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": _ref(name)}}}}


CHAT_BODY = {**json_body("ChatRequest"), "parameters": [_header("Idempotency-Key")]}
RAW_BODY = {"requestBody": {"required": True, "content": _BINARY}}
RAW_ANSWER: dict[int | str, dict[str, Any]] = {200: {"content": _BINARY}}
EVENT_STREAM: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "Server-sent events. Each data line holds one Event.",
        "content": {"text/event-stream": {"schema": _ref("Event")}},
    }
}


def complete(document: dict[str, Any]) -> None:
    models: list[type[Record]] = [
        ChatRequest,
        NewSession,
        Renaming,
        ErrorBody,
        Envelope,
        *EVENT_TYPES.values(),
    ]
    _, found = models_json_schema(
        [(m, "validation") for m in models], ref_template="#/components/schemas/{model}"
    )
    components = document["components"]
    schemas = components["schemas"] = found["$defs"] | components["schemas"]
    schemas["Event"] = {
        "allOf": [_ref("Envelope")],
        "oneOf": [
            {"title": name, "properties": {"name": {"const": name}, "data": _ref(data.__name__)}}
            for name, data in EVENT_TYPES.items()
        ],
    }
    for unused in ("HTTPValidationError", "ValidationError"):
        del schemas[unused]
    components["securitySchemes"] = {
        "tenant": {"type": "apiKey", "in": "header", "name": "X-Tenant-Id"},
        "user": {"type": "apiKey", "in": "header", "name": "X-User-Id"},
        "bearer": {"type": "http", "scheme": "bearer"},
    }
    error = {"application/json": {"schema": _ref("ErrorBody")}}
    for path, operations in document["paths"].items():
        for operation in operations.values() if path.startswith("/api") else ():
            operation["security"] = [{"tenant": [], "user": []}, {"bearer": []}]
            _forbid_unknown_fields(operation.get("requestBody"), schemas)
            operation["responses"].pop("422", None)
            operation["responses"] |= {
                code: {"description": text, "content": error} for code, text in _ERRORS.items()
            }


def _forbid_unknown_fields(part: Any, schemas: dict[str, Any]) -> None:
    """Closes each record that this part of a request's body refers to, since `parse` refuses other fields."""
    if isinstance(part, dict) and "$ref" in part:
        part = schemas[part["$ref"].rpartition("/")[2]]
        if "properties" in part:
            part["additionalProperties"] = False
    if isinstance(part, dict | list):
        for child in part.values() if isinstance(part, dict) else part:
            _forbid_unknown_fields(child, schemas)
