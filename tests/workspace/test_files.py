import asyncio
import gzip
import io
import os
import random
import subprocess
import tarfile

import pytest

from delphi_agent.errors import BadRequest, NotFound, TooLarge
from delphi_agent.workspace import packs, tree
from delphi_agent.workspace.tree import Snapshot
from tests.support.workspaces import LIMIT, body, collect, describe, download


def member(name, data=b"", kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf() + data + bytes(-len(data) % 512)


def link(name, target):
    return member(name, kind=tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return member(name, kind=tarfile.LNKTYPE, linkname=target)


def archive(*members):
    return gzip.compress(b"".join(members) + bytes(1024), 1, mtime=0)


@pytest.mark.parametrize("settings", ["directory", "s3"], indirect=True)
async def test_files_go_in_on_one_node_and_come_out_on_another(start, key):
    here, there, data = await start(), await start(), os.urandom(9_000_000)
    first = await here.put(key, None, "in put/数据.bin", body(data[:7], data[7:]), LIMIT)
    assert first.changed == ["in put", "in put/数据.bin"]
    second = await there.put(key, first.id, "empty", body(), LIMIT)
    listing = await here.listing(key, second.id)
    assert [(file.path, file.type, file.size) for file in listing] == [
        ("empty", "file", 0),
        ("in put", "directory", 0),
        ("in put/数据.bin", "file", len(data)),
    ]
    assert await download(there, key, second.id, "empty") == b""
    third = await here.remove(key, second.id, "in put/")
    assert third.changed == ["in put", "in put/数据.bin"]
    assert await download(there, key, second.id, "in put/数据.bin") == data
    assert await there.remove(key, third.id, "empty") == Snapshot(None, ["empty"], edited=True)
    await here.delete(key)


@pytest.fixture
async def sample(node, key):
    members = [
        member("dir/file", b"data", mode=0o4755, mtime=86400),
        member("dir2", b"sibling"),
        member(os.fsdecode(b"caf\xe9"), b"latin"),
        hard_link("twin", "dir/file"),
        hard_link("triplet", "twin"),
        link("near", "dir"),
        link("dir/absolute", "/workspace/dir/file"),
        link("out", "/etc"),
        link("up", "dir/../.."),
        link("loop", "loop"),
    ]
    return (await node.replace(key, None, body(archive(*members)), LIMIT)).id


@pytest.mark.parametrize("path", ["dir/file", "./dir//file", "twin", "near/file", "near/absolute"])
async def test_links_inside_are_followed(node, key, sample, path):
    assert await download(node, key, sample, path) == b"data"


@pytest.mark.parametrize(
    "path", ["", ".", "../x", "dir/../../x", "/etc/x", "out/x", "up/x", "loop/x", "a\0b", "x" * 256, "dir"]
)
async def test_bad_paths_are_refused(node, key, sample, path):
    with pytest.raises(BadRequest):
        await node.read(key, sample, path)
    with pytest.raises(BadRequest):
        await node.put(key, sample, path, body(b"x"), LIMIT)


async def test_missing_things_are_named(node, key, sample):
    for call in (node.read, node.remove):
        for snapshot in (None, sample):
            with pytest.raises(NotFound, match="dir/other"):
                await call(key, snapshot, "dir/other")
    with pytest.raises(BadRequest, match="dir2 is not a folder"):
        await node.put(key, sample, "dir2/a/b", body(b"x"), LIMIT)


async def test_a_name_that_is_not_utf8_works_as_it_is_listed(node, key, sample):
    listing = {file.path: file for file in await node.listing(key, sample)}
    assert await download(node, key, sample, r"caf\xe9") == b"latin"
    assert listing[r"caf\xe9"].model_dump_json()
    assert listing["twin"].model_dump() == {
        "path": "twin",
        "type": "file",
        "size": 4,
        "modifiedAt": "1970-01-02T00:00:00.000Z",
    }


async def test_changing_one_name_of_a_file_leaves_the_others(node, key, sample):
    removed = await node.remove(key, sample, "dir")
    assert await download(node, key, removed.id, "triplet") == b"data"
    assert await download(node, key, removed.id, "dir2") == b"sibling"
    root = await node.checkout(
        key, (await node.put(key, sample, "near/file", body(b"new"), LIMIT)).id, LIMIT
    ).path()
    assert [(root / name).read_bytes() for name in ("dir/file", "twin", "triplet")] == [
        b"new",
        b"data",
        b"data",
    ]
    assert (root / "dir/file").stat().st_mode == 0o100755


async def test_an_upload_stops_at_the_limit(node, key):
    first = await node.put(key, None, "a", body(bytes(600)), 1000)
    sent = []

    async def endless():
        while True:
            sent.append(100)
            yield bytes(100)

    with pytest.raises(TooLarge, match="1,000 bytes"):
        await node.put(key, first.id, "b", endless(), 1000)
    assert sum(sent) == 500
    assert (await node.put(key, first.id, "a", body(bytes(1000)), 1000)).changed == ["a"]


GOOD = member("good", b"x" * 2000)
REFUSED = {
    "parent": (archive(GOOD, member("../x")), BadRequest),
    "absolute": (archive(GOOD, member("/x")), BadRequest),
    "through a link": (archive(link("out", "/tmp"), member("out/x")), BadRequest),
    "link over a folder": (archive(member("out/x"), link("out", "/tmp")), BadRequest),
    "file over a link": (archive(link("out", "/tmp/x"), member("out")), BadRequest),
    "hard link outside": (archive(hard_link("x", "../x")), BadRequest),
    "hard link to nothing": (archive(hard_link("x", "y")), BadRequest),
    "empty link": (archive(link("x", "")), BadRequest),
    "bad time": (archive(member("x", pax_headers={"mtime": "nan"})), BadRequest),
    "negative size": (archive(GOOD, member("x", pax_headers={"size": "-2000"})), (BadRequest, TooLarge)),
    "not gzip": (b"hello", BadRequest),
    "nothing": (b"", BadRequest),
    "cut short": (archive(GOOD)[:-6], BadRequest),
    "cut short inside": (gzip.compress(GOOD[:1000]), BadRequest),
    "broken header": (archive(GOOD, b"x" * 512, GOOD), BadRequest),
    "huge header": (archive(member("x", pax_headers={"comment": "x" * 100_000})), BadRequest),
    "bomb": (archive(member("a", os.urandom(9 << 20)), member("b", bytes(2 << 20))), TooLarge),
    "long path": (archive(member("/".join(["数" * 80] * 18))), TooLarge),
    "too many files": (archive(*(member(str(n)) for n in range(21))), TooLarge),
}


@pytest.mark.parametrize("case", REFUSED)
async def test_a_bad_archive_is_refused_whole(node, settings, key, case, monkeypatch):
    monkeypatch.setattr(tree, "MAX_PATHS", 20)
    data, error = REFUSED[case]
    with pytest.raises(error):
        await node.replace(key, None, body(data), 10 << 20)
    assert os.listdir(settings.data_dir / "snapshots") == []


async def test_the_empty_workspace_is_an_empty_archive(node, key, sample):
    data = await collect(await node.export(key, None))
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        assert tar.getnames() == []
    assert (await node.replace(key, sample, body(data), LIMIT)).id is None


async def test_an_archive_compresses_the_text_between_dense_files(node, key):
    text, noise = b"the same line\n" * 1000, random.Random(1).randbytes(600_000)
    files, snapshot = {"a": text, "b": noise, "c": text, "d": noise[::-1], "e": text * 100}, None
    for path, content in files.items():
        snapshot = (await node.put(key, snapshot, path, body(content), LIMIT)).id
    exported = await collect(await node.export(key, snapshot))
    assert len(exported) < 2 * len(noise) + 20_000
    with tarfile.open(fileobj=io.BytesIO(gzip.decompress(exported))) as tar:  # which checks the sum
        assert {member.name: tar.extractfile(member).read() for member in tar} == files


async def test_archives_agree_with_the_tar_command(node, key, tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    (source / "empty").mkdir(parents=True)
    (source / ("long" * 40)).write_bytes(os.urandom(700_000))
    (source / os.fsdecode(b"\xff")).symlink_to("/usr/bin/python3")
    os.link(source / ("long" * 40), source / "a twin")
    with open(source / "sparse", "wb") as file:
        file.seek(2_000_000)
        file.write(b"middle")
        file.truncate(5_000_000)
    made = subprocess.check_output(["tar", "-czS", "--format=pax", "-f-", "-C", source, "."])
    snapshot = await node.replace(key, None, body(made), 2_000_000)
    assert await download(node, key, snapshot.id, "sparse") == (source / "sparse").read_bytes()
    target.mkdir()
    exported = await collect(await node.export(key, snapshot.id))
    subprocess.run(["tar", "-xzpf-", "-C", target], input=exported, check=True)
    assert describe(target) == describe(source)


@pytest.fixture
def loads(monkeypatch):
    """The snapshots that were read from the objects."""
    loads, load = [], packs.Packs.load
    monkeypatch.setattr(packs.Packs, "load", lambda self, id: loads.append(id) or load(self, id))
    return loads


async def test_readers_share_one_load_even_if_the_first_leaves(start, key, loads):
    snapshot = await (await start()).put(key, None, "a", body(b"a"), LIMIT)
    there = await start()
    first, *rest = [asyncio.create_task(there.listing(key, snapshot.id)) for _ in range(16)]
    await asyncio.sleep(0)
    first.cancel()
    assert [[file.path for file in found] for found in await asyncio.gather(*rest)] == [["a"]] * 15
    assert loads == [snapshot.id]


@pytest.mark.parametrize(("target", "reloads"), [("x", 0), ("x" * 4000, 1)], ids=["short", "long"])
async def test_long_text_counts_against_the_cache(node, loads, monkeypatch, target, reloads):
    monkeypatch.setattr(node._trees, "_most_weight", 5)
    first, _ = [await node.replace(key, None, body(archive(link("a", target))), LIMIT) for key in "ab"]
    await node.listing("a", first.id)
    assert len(loads) == reloads


async def test_a_path_may_be_given_as_the_model_sees_it(node, key):
    snapshot = await node.put(key, None, "/workspace/a", body(b"a"), LIMIT)
    assert (snapshot.changed, await download(node, key, snapshot.id, "/workspace/a")) == (["a"], b"a")
    with pytest.raises(BadRequest, match="leads outside"):
        await node.read(key, snapshot.id, "/workspace/../a")
