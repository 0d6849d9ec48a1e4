"""Reading a JSON body, within limits on its size, its memory and its time on the event loop."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import Any, TypeVar

import orjson
from fastapi import Request

from delphi_agent.capacity.pacing import Pace
from delphi_agent.data import Record, parse_json, without_lone_surrogates
from delphi_agent.errors import BadRequest, TooLarge
from delphi_agent.protocol.requests import MAX_BODY_BYTES, parse
from delphi_agent.server.peers import PIECE_BYTES, SMALL_BYTES, Peer, peer_of

R = TypeVar("R", bound=Record)

MAX_VALUES = 300_000
# What a body takes until it is stored: its bytes, the parser's copy, Python's text, and the store's copies.
COST_PER_BYTE = 5
COST_PER_VALUE = 150
FIRST_GUESS_BYTES = 192 << 10  # for a body that does not say how long it is


def declared_length(request: Request) -> int | None:
    length = request.headers.get("content-length")
    return int(length) if length else None


async def read_record(request: Request, kind: type[R]) -> R:
    body, peer = await read_body(request), peer_of(request.scope)
    if len(body) <= SMALL_BYTES:
        return parse(kind, _parse_small(body))
    with await peer.take_turn(), Pace() as pace:
        return parse(kind, await parse_body(body, peer, pace))


async def read_body(request: Request) -> bytearray:
    # A page of another site can send any other type without a preflight, and with the user's cookies.
    if "origin" in request.headers and not request.headers.get("content-type", "").startswith(
        "application/json"
    ):
        raise BadRequest("Send the header Content-Type: application/json.")
    peer, body, more = peer_of(request.scope), bytearray(), True
    expected, allowed = declared_length(request) or 0, SMALL_BYTES
    while more or expected > allowed:
        if expected > MAX_BODY_BYTES:
            raise TooLarge(f"The body is over the JSON limit of {MAX_BODY_BYTES} bytes.")
        if expected > allowed:
            allowed = expected
            if more and body:  # it has no declared length
                allowed = FIRST_GUESS_BYTES if expected <= FIRST_GUESS_BYTES else MAX_BODY_BYTES
            await peer.stay()
            await peer.reserve(allowed * COST_PER_BYTE, unread_body=True)
        if more:
            chunk, more = await peer.read()
            body += chunk
            expected = max(expected, len(body))
    if body.startswith(BOM_UTF8):
        del body[: len(BOM_UTF8)]
    return body


async def parse_body(body: bytearray, peer: Peer, pace: Pace) -> Any:
    """Empties `body`, so that its bytes are freed before the request is carried out."""
    if len(body) <= SMALL_BYTES:
        return _parse_small(body)
    await pace.rest()
    for values in count_values(body):
        if values > MAX_VALUES:
            raise TooLarge(
                f"The body is over the limit of {MAX_VALUES} JSON values. Upload large data as a file."
            )
        await pace.pause()
    peer.hold(len(body) * COST_PER_BYTE + values * COST_PER_VALUE)
    try:
        try:
            value = orjson.loads(body)
        except orjson.JSONDecodeError as error:
            if "surrogate" not in error.msg:
                raise
            mended = bytearray()
            for piece in without_lone_surrogates(body):
                mended += piece
                await pace.pause()
            value = orjson.loads(mended)
    except ValueError as error:
        raise _not_json(error) from None
    body.clear()
    await pace.pause()
    return value


def count_values(text: bytes | bytearray, step: int = PIECE_BYTES // 2) -> Iterator[int]:
    """The number of JSON values so far, after each step through the text.

    Outside strings, each comma and each opening bracket announces a value. So an object's keys do not count,
    and an empty array or object counts twice.
    """
    values, in_string, escape = 1, False, b""
    for start in range(0, len(text), step):
        piece = escape + text[start : start + step]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        outside = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        values += outside.count(b",") + outside.count(b"[") + outside.count(b"{")
        yield values


def _parse_small(body: bytearray) -> Any:
    try:
        return parse_json(body.decode())
    except ValueError as error:
        raise _not_json(error) from None


def _not_json(error: ValueError) -> BadRequest:
    return BadRequest(f"The body is not JSON in UTF-8: {error}")
