"""The tests' model server, but a call's arguments come a few tokens at a time, as real models send them."""

import sys

import uvloop
from aiohttp import web

from tests.support import model_server

PIECE = 12
calls_in_halves = model_server.tool_calls


def calls_in_pieces(*args):
    for call_id, name, halves in calls_in_halves(*args):
        text = "".join(halves)
        yield call_id, name, [text[start : start + PIECE] for start in range(0, len(text), PIECE)]


if __name__ == "__main__":
    model_server.tool_calls = calls_in_pieces
    web.run_app(
        model_server.create_app(),
        host="127.0.0.1",
        port=int(sys.argv[1]),
        backlog=8192,
        access_log=None,
        print=None,
        loop=uvloop.new_event_loop(),
    )
