"""Writes snapshots of format 1, with files too large to keep among the recorded ones in tests/formats."""

import hashlib
import json
import secrets
import zlib

BLOCK = 1 << 19


def write_format_1(packs, files, mtime_ns=10**18):
    """Stores `files`, a dict of names and contents, in one pack. Returns the snapshot's id."""
    name, pack, rows = secrets.token_hex(8), bytearray(), []
    for path, content in sorted(files.items()):
        chunks = []
        for position in range(0, len(content), BLOCK):
            block = content[position : position + BLOCK]
            chunks.append([position, len(block), hashlib.sha256(block).hexdigest()[:32], name, len(pack)])
            pack += block
        rows.append([path, ["file", 0o644, mtime_ns, len(content), "", chunks]])
    header, start = {"format": 1, "bases": [], "packs": [name]}, len(pack)
    pack += zlib.compress(f"{json.dumps(header)}\n{json.dumps(rows)}".encode(), 1)
    packs.objects.put(packs.folder, name, pack)
    return f"{name}-{start:x}-{len(pack):x}"
