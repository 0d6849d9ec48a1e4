import asyncio
import mmap
import os
import random
import shutil
import socket
import stat
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from delphi_agent.workspace import chunks, directories, index, packs, tree
from delphi_agent.workspace.objects import DirectoryObjects
from delphi_agent.workspace.tree import Snapshot
from delphi_agent.workspace.working_copy import SnapshotError, WorkspaceFull
from delphi_agent.workspace.workspaces import Workspaces
from tests.support.workspaces import LIMIT, body, collect, describe, download, settings_in

NAMES = ["a", "b", ".git", "sp ace", "数据", "new\nline", os.fsdecode(b"\xff\xfe"), "a.b", "x" * 120]


def mutate(root, rng):
    """One random change of the kind that a command makes. Those that make no sense fail, and are skipped."""
    existing = sorted(describe(root))
    folders = ["", *(path for path in existing if stat.S_ISDIR(os.lstat(root / path).st_mode))]
    new, old = root / rng.choice(folders) / rng.choice(NAMES), root / rng.choice(existing or ["a"])
    action = rng.choice(
        ["write"] * 3 + ["mkdir"] * 2 + ["link", "hard", "move", "remove", "mode", "time", "edit"]
    )
    with suppress(OSError):
        if action == "write" and not new.is_symlink():
            new.write_bytes(rng.randbytes(rng.choice([0, 1, 100, 5000, tree.BLOCK + 1])))
        elif action == "mkdir":
            new.mkdir()
        elif action == "link":
            new.symlink_to(rng.choice(["a", "../b", "/nowhere", NAMES[6]]))
        elif action == "move":
            old.rename(new)
        elif action == "time":
            os.utime(old, ns=(0, rng.randrange(2 * 10**18)), follow_symlinks=False)
        elif action == "remove":
            shutil.rmtree(old) if old.is_dir() and not old.is_symlink() else old.unlink()
        elif old.is_symlink():
            return
        elif action == "hard":
            os.link(old, new)
        elif action == "mode":
            old.chmod(0o700 | rng.randrange(0o100))
        elif action == "edit":
            with old.open("r+b") as file:
                file.seek(rng.choice([0, 3 * tree.BLOCK]))
                file.write(rng.randbytes(3))


async def restored(node, key, snapshot):
    workspace = node.checkout(key, snapshot, LIMIT)
    found = describe(await workspace.path())
    assert await workspace.snapshot() == Snapshot(snapshot, [])
    await workspace.close()
    return found


def stored(settings, key):
    return {path.name: path.stat().st_size for path in (settings.data_dir / "snapshots" / key).glob("*")}


@pytest.mark.parametrize(
    ("settings", "seed"), [*(("directory", n) for n in range(6)), ("s3", 6)], indirect=["settings"]
)
async def test_every_step_of_a_random_history_comes_back(start, key, seed, monkeypatch):
    monkeypatch.setattr(packs, "MAX_SMALL_PACKS", 4)
    rng, here, there = random.Random(seed), await start(), await start()
    workspace = here.checkout(key, None, LIMIT)
    root, history = await workspace.path(), []
    for _ in range(25):
        for _ in range(rng.randrange(8)):
            mutate(root, rng)
        history.append(((await workspace.snapshot()).id, describe(root)))
    mutate(root, rng)  # left dirty, as after a failed run
    await workspace.close()

    await here.copy(key, f"{key}-fork", [snapshot for snapshot, _ in history])
    for snapshot, expected in rng.sample(history, 6):
        assert await restored(here, key, snapshot) == expected
    await here.delete(key)
    for snapshot, expected in rng.sample(history, 10):
        assert await restored(there, f"{key}-fork", snapshot) == expected

    snapshot, expected = history[-1]
    imported = await there.replace(key, None, await there.export(f"{key}-fork", snapshot), LIMIT)
    assert await restored(here, key, imported.id) == expected


async def test_a_snapshot_names_what_changed(node, key):
    workspace = node.checkout(key, None, LIMIT)
    assert await workspace.snapshot() == Snapshot(None, [])
    root = await workspace.path()
    assert await workspace.snapshot() == Snapshot(None, [])
    (root / "src").mkdir()
    (root / "src/a").write_text("1")
    assert (await workspace.snapshot()).changed == ["src", "src/a"]
    (root / "src/a").rename(root / "src/b")
    assert (await workspace.snapshot()).changed == ["src/a", "src/b"]
    for n in range(150):
        (root / f"{n:03}").touch()
    assert (await workspace.snapshot()).changed == [f"{n:03}" for n in range(100)]


@pytest.mark.parametrize("pause", [0, 0.04])
async def test_an_edit_that_keeps_size_and_time_is_noticed(node, key, pause):
    workspace = node.checkout(key, None, LIMIT)
    file = await workspace.path() / "a"
    for n in range(5):
        file.write_text(str(n))
        os.utime(file, (1, 1))
        await asyncio.sleep(pause)
        assert await download(node, key, (await workspace.snapshot()).id, "a") == str(n).encode()


async def test_a_cached_directory_changes_only_where_it_differs(node, key):
    first = await node.put(key, None, "same", body(b"same"), LIMIT)
    second = await node.put(key, first.id, "dirty", body(b"clean"), LIMIT)
    workspace = node.checkout(key, second.id, LIMIT)
    root = await workspace.path()
    expected, untouched = describe(root), (root / "same").stat().st_ctime_ns
    await workspace.close()
    (root / "dirty").write_bytes(b"DIRTY")
    os.utime(root / "dirty", ns=(0, expected["dirty"][1]))
    os.mkfifo(root / "stray")
    assert await node.checkout(key, second.id, LIMIT).path() == root
    assert describe(root) == expected
    assert (root / "same").stat().st_ctime_ns == untouched
    assert await node.checkout(key, second.id, LIMIT).path() != root


async def test_odd_files_neither_hang_nor_break_it(start, key, monkeypatch):
    workspace = (await start()).checkout(key, None, 3 << 20)
    root = await workspace.path()
    monkeypatch.chdir(root)
    os.mkfifo("fifo")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    with open("sparse", "wb") as file:
        file.seek(1 << 39)
        file.write(b"middle")
        file.truncate(1 << 40)
    Path("program").write_bytes(os.urandom(1 << 20))
    os.chmod("program", 0o6755)
    for n in range(50):
        os.link("program", f"name{n}")
    snapshot = await workspace.snapshot()

    there = await start()
    snapshot = await there.replace(key, None, await there.export(key, snapshot.id), 3 << 20)
    copy = await there.checkout(key, snapshot.id, LIMIT).path()
    assert not {"fifo", "socket"} & set(os.listdir(copy))
    program, sparse = (copy / "program").stat(), (copy / "sparse").stat()
    assert (stat.S_IMODE(program.st_mode), program.st_nlink) == (0o755, 51)
    assert (sparse.st_size, sparse.st_blocks * 512 <= 2 * tree.BLOCK) == (1 << 40, True)
    with open(copy / "sparse", "rb") as file:
        assert os.pread(file.fileno(), 7, 1 << 39) == b"middle\0"


def descend(root, depth, make=False):
    fd = os.open(root, os.O_RDONLY)
    for _ in range(depth):
        if make:
            os.mkdir("d", dir_fd=fd)
        fd, above = os.open("d", os.O_RDONLY, dir_fd=fd), fd
        os.close(above)
    return fd


async def test_a_tree_deeper_than_the_stack_comes_back_and_is_removed(start, settings, key):
    here, there = await start(), await start()
    workspace = here.checkout(key, None, LIMIT)
    bottom = descend(await workspace.path(), 1500, make=True)
    os.symlink("bottom", "link", dir_fd=bottom)
    os.close(bottom)
    bottom = descend(await there.checkout(key, (await workspace.snapshot()).id, LIMIT).path(), 1500)
    assert os.readlink("link", dir_fd=bottom) == "bottom"
    os.close(bottom)
    await here.close()
    await there.close()
    assert os.listdir(settings.workspaces_root) == []


async def test_a_path_over_the_limit_is_refused_and_revert_removes_it(node, key):
    workspace = node.checkout(key, None, LIMIT)
    root = await workspace.path()
    os.close(descend(root, 2049, make=True))
    with pytest.raises(WorkspaceFull, match="at most 4,096 bytes"):
        await workspace.snapshot()
    await workspace.revert()
    assert os.listdir(root) == []


async def test_later_writes_through_a_memory_map_are_stored(node, key):
    workspace = node.checkout(key, None, LIMIT)
    path = await workspace.path() / "db"
    path.write_bytes(b"0000")
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 4) as mapped:
        mapped[:] = b"AAAA"
        await asyncio.sleep(0.05)  # until its stamp would be trusted
        await workspace.snapshot(in_use=True)
        mapped[:] = b"BBBB"
    assert await download(node, key, (await workspace.snapshot()).id, "db") == b"BBBB"


@pytest.fixture
def ordinary_user():
    """A folder of a user who isn't root, and so is bound by modes."""
    with tempfile.TemporaryDirectory() as folder:
        user = os.geteuid()
        os.chown(folder, user or 65534, -1)
        os.seteuid(user or 65534)
        try:
            yield Path(folder)
        finally:
            os.seteuid(user)


async def test_an_ordinary_user_keeps_locked_files_and_folders(ordinary_user, key):
    node = Workspaces(settings_in(ordinary_user), None)
    await node.open()
    workspace = node.checkout(key, None, LIMIT)
    root = await workspace.path()
    (root / "locked/fixed").mkdir(parents=True)
    (root / "locked/fixed/secret").write_text("kept")
    modes = {"locked/fixed/secret": 0, "locked/fixed": 0o555, "locked": 0, "": 0}
    for path, mode in modes.items():
        (root / path).chmod(mode)
    first = await workspace.snapshot()
    assert await workspace.snapshot() == Snapshot(first.id, [])
    await workspace.close()

    second = await node.put(key, first.id, "locked/fixed/more", body(b"more"), LIMIT)
    for _ in ("from the cache", "afresh"):
        copy = await node.checkout(key, second.id, LIMIT).path()
        for path in ("locked", "locked/fixed", "locked/fixed/secret"):
            assert stat.S_IMODE((copy / path).stat().st_mode) == modes[path]
            (copy / path).chmod(0o500)
        assert [(copy / "locked/fixed" / name).read_text() for name in ("secret", "more")] == ["kept", "more"]
    await node.close()
    assert os.listdir(ordinary_user / "cache") == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
async def test_restored_files_belong_to_the_sandbox(start, key):
    node = await start(owner=(4321, 4322))
    root = await node.checkout(key, (await node.put(key, None, "a/b", body(b"1"), LIMIT)).id, LIMIT).path()
    assert {(path.stat().st_uid, path.stat().st_gid) for path in (root, *root.rglob("*"))} == {(4321, 4322)}


async def test_a_folder_that_keeps_turning_into_a_link_leads_nowhere(node, key, tmp_path):
    outside = tmp_path / "outside"
    (outside / "inner").mkdir(parents=True)
    (outside / "inner/file").write_text("outside")
    before = describe(outside)
    workspace = node.checkout(key, None, LIMIT)
    root, stop = await workspace.path(), threading.Event()

    def swap():
        while not stop.wait(0.0001):
            for step in (
                lambda: os.symlink(outside, root / "link"),
                lambda: os.rename(root / "folder", root / "aside"),
                lambda: os.rename(root / "link", root / "folder"),
                lambda: stop.wait(0.0001),
                lambda: os.unlink(root / "folder"),
                lambda: os.rename(root / "aside", root / "folder"),
            ):
                with suppress(OSError):
                    step()

    (root / "folder/inner").mkdir(parents=True)
    (root / "folder/inner/file").write_text("inside")
    first = await workspace.snapshot()
    swapper = asyncio.create_task(asyncio.to_thread(swap))
    try:
        for _ in range(100):
            snapshot = await workspace.snapshot()
            for file in await node.listing(key, snapshot.id):
                assert file.type != "file" or await download(node, key, snapshot.id, file.path) == b"inside"
        await workspace.close()
        workspace = node.checkout(key, first.id, LIMIT)
        for _ in range(100):
            with suppress(SnapshotError):
                await workspace.path()
                await workspace.revert()
        await node.close()
    finally:
        stop.set()
        await swapper
    assert describe(outside) == before


@pytest.mark.parametrize("excess", ["bytes", "paths"])
async def test_over_the_limit_nothing_is_stored_and_revert_recovers(node, settings, key, excess, monkeypatch):
    monkeypatch.setattr(tree, "MAX_PATHS", 10)
    workspace = node.checkout(key, None, 1000)
    root = await workspace.path()
    (root / "kept").write_text("kept")
    good, expected, objects = await workspace.snapshot(), describe(root), stored(settings, key)
    (root / "kept").write_bytes(bytes(1001 if excess == "bytes" else 1))
    for n in range(10 if excess == "paths" else 1):
        (root / str(n)).mkdir()
    with pytest.raises(WorkspaceFull, match="1,000 bytes" if excess == "bytes" else "10 files"):
        await workspace.snapshot()
    assert stored(settings, key) == objects
    await workspace.revert()
    assert describe(root) == expected
    assert await workspace.snapshot() == Snapshot(good.id, [])


async def test_a_failed_snapshot_can_be_tried_again(node, settings, key):
    workspace = node.checkout(key, None, LIMIT)
    (await workspace.path() / "a").write_text("1")
    (settings.data_dir / "snapshots").rmdir()
    with pytest.raises(SnapshotError, match="could not be stored"):
        await workspace.snapshot()
    (settings.data_dir / "snapshots").mkdir()
    assert (await workspace.snapshot()).changed == ["a"]


async def test_damage_and_newer_formats_are_reported(start, settings, key, monkeypatch):
    snapshot = await (await start()).put(key, None, "a", body(b"data"), LIMIT)
    (pack,) = (settings.data_dir / "snapshots" / key).iterdir()
    pack.write_bytes(pack.read_bytes().replace(b"data", b"dada"))
    workspace = (await start()).checkout(key, snapshot.id, LIMIT)
    with pytest.raises(SnapshotError, match="damaged"):
        await workspace.path()
    assert await workspace.snapshot() == Snapshot(snapshot.id, [])
    monkeypatch.setattr(index, "FORMAT", 1)
    with pytest.raises(SnapshotError, match="format 2"):
        await (await start()).checkout(key, snapshot.id, LIMIT).path()


async def test_cancelling_loses_nothing(start, key):
    async def cancelled(call, delay):
        task = asyncio.create_task(call)
        await asyncio.sleep(delay)
        task.cancel()
        with suppress(asyncio.CancelledError):
            return await task

    here, there = await start(), await start()
    workspace = here.checkout(key, None, LIMIT)
    root = await workspace.path()
    for step, delay in enumerate([0, 0.0005, 0.002, 0.005, 0.02]):
        for n in range(100):
            (root / str(n)).write_text(f"{step} {n}")
        snapshot = await cancelled(workspace.snapshot(), delay) or await workspace.snapshot()
        assert len(snapshot.changed) == 100
        copy = there.checkout(key, snapshot.id, LIMIT)
        await cancelled(copy.path(), delay)
        assert await copy.snapshot() == Snapshot(snapshot.id, [])
        (path,) = set(await asyncio.gather(copy.path(), copy.path()))
        assert describe(path) == describe(root)
        await copy.close()


async def test_a_long_history_stores_little_and_restores_from_few_objects(start, settings, key, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    rng, workspace = random.Random(1), (await start()).checkout(key, None, LIMIT)
    root = await workspace.path()
    for n in range(500):
        (root / str(n)).write_bytes(rng.randbytes(1000))
    await workspace.snapshot()
    (initial,) = stored(settings, key).values()
    for n in range(200):
        (root / str(n)).write_bytes(rng.randbytes(1000))
        snapshot = await workspace.snapshot()
    assert len(stored(settings, key)) == 201
    assert (sum(stored(settings, key).values()) - initial) / 200 < 6000

    reads, get = [], DirectoryObjects.get
    monkeypatch.setattr(DirectoryObjects, "get", lambda *call: reads.append(call) or get(*call))
    assert await restored(await start(), key, snapshot.id) == describe(root)
    assert len(reads) <= packs.MAX_SMALL_PACKS + 10


async def test_a_large_file_stores_only_its_changed_chunk(start, settings, key):
    workspace = (await start()).checkout(key, None, LIMIT)
    root, data = await workspace.path(), os.urandom(2 * packs.PACK_SIZE + 5)
    (root / "large").write_bytes(data)
    await workspace.snapshot()
    before = sum(stored(settings, key).values())
    (root / "large").rename(root / "moved")
    with open(root / "moved", "ab") as file:
        file.write(b"more")
    snapshot = await workspace.snapshot()
    assert sum(stored(settings, key).values()) - before < chunks.MAX_CHUNK + 20_000
    assert await collect((await (await start()).read(key, snapshot.id, "moved"))[1]) == data + b"more"


async def gone(path):
    async with asyncio.timeout(10):
        while path.exists():
            await asyncio.sleep(0.005)
    return True


async def test_a_scratch_copy_is_thrown_away(node, key):
    workspace = node.checkout(key, None, LIMIT)
    (await workspace.path() / "a").write_text("original")
    snapshot = await workspace.snapshot()
    scratch = workspace.scratch_copy()
    root = await scratch.path()
    assert (root / "a").read_text() == "original"
    (root / "a").write_text("changed")
    assert await scratch.snapshot() == await workspace.snapshot() == Snapshot(snapshot.id, [])
    await scratch.close()
    assert await gone(root)
    with pytest.raises(SnapshotError, match="closed"):
        await scratch.path()


@pytest.mark.parametrize(("bound", "value"), [("MAX_KEPT", 2), ("MAX_KEPT_BYTES", 25), ("_most_weight", 2)])
async def test_the_cache_drops_the_oldest(node, bound, value, monkeypatch):
    monkeypatch.setattr(directories if bound.isupper() else node._directories, bound, value)
    roots = []
    for key in "abcd":
        workspace = node.checkout(key, None, LIMIT)
        roots.append(await workspace.path())
        (roots[-1] / "file").write_bytes(bytes(10))
        await workspace.snapshot()
        await workspace.close()
    assert [await gone(roots[0]), await gone(roots[1]), roots[2].exists(), roots[3].exists()] == [True] * 4


async def test_only_the_folders_of_dead_processes_are_swept(start, settings, key):
    living = await (await start()).checkout(key, None, LIMIT).path()
    dead, unrelated = settings.workspaces_root / "delphi-process-dead", settings.workspaces_root / "notes"
    (dead / "0/src").mkdir(parents=True)
    unrelated.mkdir()
    await start()
    assert await gone(dead)
    assert living.exists()
    assert unrelated.exists()
