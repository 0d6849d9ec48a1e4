"""Telling whether Redis may have lost writes since this node last spoke to it.

A Redis that restarts from a dump, or a replica that is promoted, can hold older data that looks complete. The
epoch is a number that changes on both occasions, and stays the same when a client merely reconnects. All
nodes arrive at the same number. Logs and leases record their epoch, and lua/logs.lua compares it.
"""

import secrets
from hashlib import sha256

from delphi_agent.coordination import redis_scripts as scripts
from delphi_agent.coordination.redis_connection import Refused, Send

_EPOCH_BYTES = 6  # a Lua number holds this many exactly


async def find_epoch(key: str, send: Send, known: int) -> int:
    """The epoch of the server behind `send`. `known` is the last answer on this connection, or 0."""
    return await _from_info(send) or await _from_script_cache(key, send, known)


async def _from_info(send: Send) -> int | None:
    """Derives the epoch from the ids that INFO gives. Returns None if the server keeps them to itself."""
    try:
        info: bytes = await send(("INFO",))
    except Refused as error:
        if error.reason not in ("NOPERM", "ERR"):  # an ACL forbids INFO, or the command was renamed
            raise
        return None
    fields = dict(line.partition(b":")[::2] for line in info.splitlines())
    if not fields.get(b"run_id"):
        return None
    # Each process has its own run_id. master_replid2 changes when a process is promoted, which reveals a
    # failover and back. master_replid would not do: it also changes when a first replica attaches.
    identity = fields[b"run_id"] + fields.get(b"master_replid2", b"")
    return int.from_bytes(sha256(identity).digest()[:_EPOCH_BYTES], "big")


async def _from_script_cache(key: str, send: Send, known: int) -> int:
    """Keeps a random epoch under `key`, and loads a script that names it.

    A restart brings back the key but not the script, so a key without its script calls for a new epoch.
    Redis 6.2 with replicas is the exception: it copies and saves scripts too, so there a loss goes unseen.
    """
    stored = int(await send(("GET", key)) or 0)
    epoch = stored or known  # the key is missing after FLUSHALL, which starts no new epoch
    if await send(("SCRIPT", "EXISTS", _marker(epoch).sha)) != [1]:
        epoch = 1 + secrets.randbits(8 * _EPOCH_BYTES)
        await send(("SCRIPT", "LOAD", _marker(epoch).source))
    return int(await send(("EVAL", scripts.AGREE_ON_EPOCH.source, 1, key, stored, epoch)))


def _marker(epoch: int) -> scripts.Script:
    return scripts.Script.of(f"return 'epoch {epoch}'")
