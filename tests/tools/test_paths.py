import os
import socket
import stat
import threading
from contextlib import chdir, suppress

import pytest

from delphi_agent.agent.tools import ToolError
from delphi_agent.tools import paths
from delphi_agent.tools.paths import Location, locate, open_file, open_folder, replace_file
from tests.support.toolbench import open_bench, put


@pytest.fixture
def root(tmp_path):
    put(tmp_path / "outside/file", "secret")
    put(tmp_path / "root/folder/file", "inside")
    descriptors = len(os.listdir("/dev/fd"))
    yield tmp_path / "root"
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert [(file.name, file.read_text()) for file in (tmp_path / "outside").iterdir()] == [
        ("file", "secret")
    ]


def at(root, relative):
    return Location(root, "/workspace", relative)


def read(root, relative):
    with open_file(at(root, relative)) as file:
        return file.read()


def listed(root, relative):
    with open_folder(at(root, relative)) as folder:
        return os.listdir(folder)


def write(root, relative):
    replace_file(at(root, relative), b"new", None)


async def test_locate(tmp_path):
    put(tmp_path / "resources/a.txt", "a")
    async with open_bench(tmp_path) as bench:
        environment = bench.context.environment
        for path in ("a/b", "./a//b/", "/workspace/a/b", "//workspace/x/../a/b", "../workspace/a/b"):
            assert await locate(environment, path) == (bench.root, "/workspace", "a/b")
        assert (await locate(environment, "")).relative == "."
        resource = await locate(environment, "/resources/a.txt")
        assert (resource.root / resource.relative).read_text() == "a"
        assert not resource.writable
        for path in ("/", "..", "../x", "/workspace2/a", "/skills/a", str(tmp_path), "a\0b", "a" * 5000):
            with pytest.raises(ToolError, match=r"outside /workspace and /resources|no NUL"):
                await locate(environment, path)


@pytest.mark.parametrize(
    "target",
    ["folder", "folder/", "./folder/.", "/workspace/folder", "../workspace/folder", "folder/../folder"],
)
def test_links_that_stay_inside_work(root, target):
    os.symlink(target, root / "link")
    os.symlink("../link/file", root / "folder/alias")
    assert read(root, "link/file") == read(root, "folder/alias") == b"inside"
    assert sorted(listed(root, "link")) == ["alias", "file"]
    write(root, "folder/alias")
    assert (root / "folder/file").read_text() == "new"
    assert (root / "folder/alias").is_symlink()


@pytest.mark.parametrize(
    "target", ["../outside", "{}/outside", "folder/../../outside", "/workspace/../outside", ".."]
)
@pytest.mark.parametrize("action", [read, listed, write])
def test_links_that_lead_outside_are_refused(root, target, action):
    target = target.format(root.parent)
    os.symlink(target, root / "link")
    os.symlink(f"{target}/file", root / "alias")
    for relative in ("link", "link/file", "link/new/file", "alias"):
        with pytest.raises(ToolError, match="leads outside /workspace") as refusal:
            action(root, relative)
        assert str(root.parent) not in str(refusal.value)


@pytest.mark.parametrize("action", [read, listed, write])
def test_no_kind_of_file_hangs(root, action):
    os.mkfifo(root / "fifo")
    os.symlink("loop", root / "loop")
    with socket.socket(socket.AF_UNIX) as listener, chdir(root):
        listener.bind("socket")
    for name in ("fifo", "fifo/x", "socket", "loop", "loop/x"):
        with pytest.raises(ToolError, match=r"not a regular file|Not a directory|loop\.$"):
            action(root, name)


def test_swapping_files_for_links_never_leads_outside(root):
    outside, stop = root.parent / "outside", threading.Event()

    def swap():
        while not stop.is_set():
            for path, target in ((root / "folder", outside), (root / "folder/file", outside / "file")):
                with suppress(OSError):
                    path.rename(root / "aside")
                    with suppress(OSError):
                        path.symlink_to(target)
                        path.unlink()
                    (root / "aside").replace(path)

    swapper = threading.Thread(target=swap)
    swapper.start()
    seen = set()
    try:
        for _ in range(3000):
            with suppress(ToolError):
                seen.add(read(root, "folder/file"))
    finally:
        stop.set()
        swapper.join()
    assert seen == {b"inside"}


@pytest.mark.parametrize("action", [read, write])
@pytest.mark.parametrize("swapped", ["folder", "folder/file"])
def test_a_link_that_appears_right_after_the_check_is_not_followed(root, monkeypatch, action, swapped):
    look = paths._link_target

    def look_then_swap(folder, name):
        target = look(folder, name)
        if name == os.path.basename(swapped):
            (root / swapped).rename(root / "aside")
            (root / swapped).symlink_to(root.parent / swapped.replace("folder", "outside"))
        return target

    monkeypatch.setattr(paths, "_link_target", look_then_swap)
    with pytest.raises(ToolError):
        action(root, "folder/file")


def test_new_files_and_folders_get_the_owner_and_old_ones_keep_their_mode(root):
    owner = (12345, 12345) if os.getuid() == 0 else (os.getuid(), os.getgid())
    (root / "folder/file").chmod(0o4750)
    for relative in ("a/b/c", "folder/file"):
        replace_file(at(root, relative), b"new", owner)
    for relative, mode in {"a": 0o755, "a/b": 0o755, "a/b/c": 0o644, "folder/file": 0o750}.items():
        found = (root / relative).stat()
        assert (found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)) == (*owner, mode)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(root, monkeypatch):
    def disk_full(*_):
        raise OSError(28, "No space left on device", str(root))

    monkeypatch.setattr(os, "fchmod", disk_full)
    with pytest.raises(
        ToolError, match=r"^/workspace/folder/file was not changed: No space left on device\.$"
    ):
        write(root, "folder/file")
    assert listed(root, "folder") == ["file"]
    assert read(root, "folder/file") == b"inside"
