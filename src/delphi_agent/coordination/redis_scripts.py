"""The Lua scripts in lua/.

A script whose first line is "-- uses: a b" gets a.lua and b.lua put in front of it. Every script gets the
constants below.
"""

import re
from hashlib import sha1
from importlib.resources import files
from typing import NamedTuple

from delphi_agent.coordination import limits

FORMAT = "v1"  # the field name of every stream entry

_CONSTANTS = f"""
local FORMAT, LOG_AGE_MS, RATE_WINDOW_MS = '{FORMAT}', '{limits.LOG_AGE_MS}', '{limits.RATE_WINDOW_MS}'
local LOG_BYTES, LOG_TRIMMED_BYTES = {limits.LOG_BYTES}, {limits.LOG_TRIMMED_BYTES}
local PAGE_BYTES, LINE_AGE_MS = {limits.PAGE_BYTES}, '{limits.LINE_AGE_MS}'
"""


class Script(NamedTuple):
    """A script's text, and the digest by which Redis knows it."""

    sha: str
    source: str
    takes_epoch: bool  # the connection adds the server's epoch as the last argument

    @classmethod
    def of(cls, source: str, takes_epoch: bool = False) -> "Script":
        return cls(sha1(source.encode(), usedforsecurity=False).hexdigest(), source, takes_epoch)


def _text(name: str) -> str:
    return (files("delphi_agent.coordination") / "lua" / f"{name}.lua").read_text("utf-8")


def _load(name: str) -> Script:
    body = _text(name)
    uses = re.match("-- uses: (.*)", body)
    parts = uses[1].split() if uses else []
    return Script.of("".join([_CONSTANTS, *map(_text, parts), body]), takes_epoch="head" in parts)


ACQUIRE = _load("acquire")
RENEW = _load("renew")
RELEASE = _load("release")
APPEND = _load("append")
ANNOUNCE = _load("announce")
FINISH = _load("finish")
READ = _load("read")
THROTTLE = _load("throttle")
REGISTER = _load("register")
AGREE_ON_EPOCH = _load("agree_on_epoch")
JOIN_LINE = _load("join_line")
FRONT_OF_LINE = _load("front_of_line")
