import errno
import os

import pytest

from delphi_agent.workspace.cursor import DEEPEST_REMOVAL, Cursor, remove_tree


@pytest.fixture
def deep(tmp_path):
    """A chain of read-only folders. Each also has a file, an empty folder and a link that leads out."""
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/kept").touch()
    folders = [tmp_path.joinpath(*"a" * depth) for depth in range(1, 101)]
    for folder in folders:
        (folder / "empty").mkdir(parents=True)
        (folder / "file").touch()
        (folder / "link").symlink_to(tmp_path / "outside")
    for folder in folders:
        folder.chmod(0o500)
    return folders[0]


def left_beside(folder):
    return sorted(path.name for path in folder.parent.rglob("*"))


def test_removing_a_deep_tree_never_opens_a_deep_folder(deep, monkeypatch):
    depths, move = [], Cursor._move

    def watched_move(self, fd):
        depths.append(os.readlink(f"/proc/self/fd/{fd}").count("/") - str(deep.parent).count("/"))
        move(self, fd)

    monkeypatch.setattr(Cursor, "_move", watched_move)
    remove_tree(deep)
    assert max(depths) == DEEPEST_REMOVAL
    assert left_beside(deep) == ["kept", "outside"]


def test_a_deep_tree_is_removed_from_a_full_disk(deep, monkeypatch):
    def no_space(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "rename", no_space)
    remove_tree(deep)
    assert left_beside(deep) == ["kept", "outside"]
