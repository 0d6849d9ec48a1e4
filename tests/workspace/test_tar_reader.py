import gzip
import io
import os
import random
import tarfile

import pytest

from delphi_agent.errors import BadRequest, TooLarge
from delphi_agent.workspace import tree
from delphi_agent.workspace.tar_reader import ERRORS, TarReader

KINDS = {tarfile.REGTYPE: "file", tarfile.DIRTYPE: "directory", tarfile.SYMTYPE: "link"}
KINDS |= {tarfile.LNKTYPE: "hardlink", tarfile.FIFOTYPE: "other"}
FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def read(data):
    tar, found = TarReader(io.BytesIO(data)), []
    for m in tar:
        content = b"".join(piece for _, piece in tar.data(m)) if m.kind == "file" else b""
        found.append((m.name.rstrip("/"), m.kind, m.mode, m.mtime_ns, m.target, content))
    return found


def random_tar(rng, format, sizes):
    """Returns what `tarfile` writes, and what is in it."""
    names = ["a", "数据", "new\nline", os.fsdecode(b"\xff"), "x" * 100, "y" * 120 + "/" + "z" * 90]
    is_plain, written, expected = format == tarfile.USTAR_FORMAT, io.BytesIO(), []
    with tarfile.open(fileobj=written, mode="w", format=format) as tar:
        for _ in range(20):
            info = tarfile.TarInfo(rng.choice(names[:4] + names[5:] if is_plain else names))
            info.type, info.mode = rng.choice(list(KINDS)), rng.randrange(0o7777)
            info.mtime = rng.choice([0, 10**9] if is_plain else [-5, 10**9, 1 << 40])
            if info.issym() or info.islnk():
                info.linkname = rng.choice(names[:5] if is_plain else names)
            content = rng.randbytes(rng.choice(sizes)) if info.isreg() else b""
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
            mtime_ns = min(max(info.mtime, 0), tree.LATEST_TIME) * 10**9
            expected.append((info.name, KINDS[info.type], info.mode, mtime_ns, info.linkname, content))
    return written.getvalue(), expected


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("seed", range(3))
def test_it_reads_what_tarfile_writes(format, seed):
    rng = random.Random(seed)
    data, expected = random_tar(rng, format, [0, 1, 512, 513, 700_000])
    assert read(gzip.compress(data, 1)) == expected
    at = rng.randrange(len(data))
    in_parts = gzip.compress(data[:at], 1) + bytes(7) + gzip.compress(data[at:], 1) + bytes(100_000)
    assert read(in_parts) == expected


@pytest.mark.parametrize("format", FORMATS)
def test_damage_raises_only_what_callers_expect(format):
    rng, refused = random.Random(format), 0
    data, _ = random_tar(rng, format, [0, 10])
    for _ in range(200):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice(b"\0 \n-9S\x80\xff")
        try:
            read(gzip.compress(damaged[: rng.choice([None, rng.randrange(len(data))])], 1))
        except (*ERRORS, BadRequest):
            refused += 1
    assert refused > 50


def sparse(lines, data):
    text = "".join(f"{line}\n" for line in lines).encode()
    text += bytes(-len(text) % 512) + data
    info = tarfile.TarInfo("stand-in")
    info.size = len(text)
    fields = {"major": "1", "minor": "0", "name": "a", "realsize": "10000"}
    info.pax_headers = {f"GNU.sparse.{name}": value for name, value in fields.items()}
    return gzip.compress(info.tobuf() + text + bytes(-len(text) % 512 + 1024), 1)


@pytest.mark.parametrize(
    "lines",
    [
        [2, 100, 2, 0, 2],
        [1, 9999, 4],
        [1, -1, 4],
        [1, 0, 3],
        [1, 0, 5],
        [1, 0, 10**30],
        [1, "1" * 2000, 4],
        [9],
    ],
    ids=["order", "past the end", "negative", "less", "more", "huge", "long", "missing"],
)
def test_a_wrong_sparse_map_is_refused(lines):
    assert read(sparse([2, 0, 2, 100, 2], b"data"))[0][-1] == b"data"
    with pytest.raises(ERRORS):
        read(sparse(lines, b"data"))


def test_a_long_sparse_map_is_refused_before_it_is_read_whole(monkeypatch):
    monkeypatch.setattr(tree, "MAX_HOLES", 100)
    tar = TarReader(io.BytesIO(sparse([100_000, *[0] * 200_000], b"")))
    with pytest.raises(TooLarge, match="100 holes"):
        next(iter(tar))
    assert tar.position < 5000
