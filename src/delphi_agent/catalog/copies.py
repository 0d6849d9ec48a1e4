"""Copies of skills and resources, for sandboxes to mount.

The sources cannot be mounted: a tenant must see only its own skills, the sandbox's user may not be allowed
to read them, and they may change under a run. A copy is named after its contents, so a reload that changes
nothing copies nothing, and copies share their files by hard links.
"""

import codecs
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.catalog.resources import Resource
from delphi_agent.catalog.skills import Skill
from delphi_agent.data import digest
from delphi_agent.folders import claim_folder, sweep_folders

log = logging.getLogger(__name__)

MAX_SCRIPT_BYTES = 4 << 20


class Item(NamedTuple):
    """One thing to put in a copy: a file, a link, or else a folder."""

    path: str
    source: str | None = None
    version: tuple[int, ...] = ()  # of the source
    link: str | None = None


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def skill_items(skills: Iterable[Skill]) -> Iterator[Item]:
    """Links that lead out of their skill are left out, as are special files."""
    for skill in skills:
        yield Item(skill.name)
        try:
            yield from _folder_items(skill.name, str(skill.folder))
        except OSError as error:
            log.warning("The files of skill %s cannot be read: %s", skill.name, error)


def _folder_items(name: str, root: str) -> Iterator[Item]:
    for folder, folders, files, descriptor in os.fwalk(root):
        folders[:] = sorted(set(folders) - {".git"})
        for entry in folders + sorted(files):
            checkpoint()
            source = f"{folder}/{entry}"
            path = name + source.removeprefix(root)
            if folder == root and entry.lower() == "skill.md":
                path = f"{name}/SKILL.md"
            status = os.stat(entry, dir_fd=descriptor, follow_symlinks=False)
            if stat.S_ISDIR(status.st_mode):
                yield Item(path)
            elif stat.S_ISREG(status.st_mode):
                yield Item(path, source, _version(status))
            elif stat.S_ISLNK(status.st_mode) and Path(target := os.path.realpath(source)).is_relative_to(
                root
            ):
                yield Item(path, link=os.path.relpath(target, folder))
            else:
                log.warning("%s is left out: it is a special file, or a link that leaves its skill", source)


def resource_items(resources: Iterable[Resource]) -> Iterator[Item]:
    for resource in resources:
        yield from (Item(str(folder)) for folder in reversed(Path(resource.name).parents[:-1]))
        with suppress(OSError):  # deleted since the last reload
            yield Item(resource.name, str(resource.file), _version(resource.file.lstat()))


class Copies:
    """This process's copies, in a folder that it keeps locked while it lives.

    The methods block, and only one may run at a time.
    """

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        self._home: tuple[Path, int] | None = None  # the folder, and the descriptor that holds its lock
        self._copied: dict[Item, str] = {}  # where each file was last put

    def make(self, items: Iterable[Item]) -> Path:
        """A folder with these items, which never changes."""
        plan = list(dict.fromkeys(items))
        self._home = self._home or claim_folder(self._root, "")
        home = self._home[0]
        copy = home / digest(ascii(plan))[:32]
        if copy.exists():
            return copy
        draft = tempfile.mkdtemp(dir=home)
        try:
            os.chmod(draft, 0o755)
            for item in plan:
                checkpoint()
                try:
                    self._put(item, f"{draft}/{item.path}")
                except (FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError) as error:
                    log.warning("%s is left out: %s", item.source or item.path, error.strerror)
            os.rename(draft, copy)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self._copied.update({item: f"{copy}/{item.path}" for item in plan if item.source})
        return copy

    def _put(self, item: Item, target: str) -> None:
        if item.link:
            os.symlink(item.link, target)
        elif not item.source:
            os.mkdir(target)
            os.chmod(target, 0o755)
        else:
            try:
                os.link(self._copied[item], target)
            except (KeyError, OSError):
                _copy_file(item.source, item.version, target)

    def remove(self, copy: Path) -> None:
        _remove(copy)
        self._copied = {item: path for item, path in self._copied.items() if not path.startswith(str(copy))}

    def sweep(self) -> None:
        sweep_folders(self._root, "", _remove)

    def close(self) -> None:
        if self._home:
            _remove(self._home[0])
            os.close(self._home[1])
        self._home, self._copied = None, {}


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _copy_file(source: str, version: tuple[int, ...], target: str) -> None:
    """Scripts become executable, and lose the BOM and CRLF endings that would keep them from running."""
    with open(source, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as original:
        status = os.fstat(original.fileno())
        if _version(status)[:2] != version[:2] or not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError(0, "it was replaced while being copied")
        start = original.read(MAX_SCRIPT_BYTES)
        content = start.removeprefix(codecs.BOM_UTF8)
        script = content.startswith(b"#!") or source.lower().endswith((".sh", ".bash"))
        if script and len(start) < MAX_SCRIPT_BYTES and b"\0" not in content:
            start = content.replace(b"\r\n", b"\n")
        with open(target, "xb") as copy:
            copy.write(start)
            shutil.copyfileobj(original, copy)
    executable = script or content.startswith(b"\x7fELF") or status.st_mode & 0o111
    os.chmod(target, 0o755 if executable else 0o644)
