"""Turns the paths that the model names into open files, without ever leaving the folders it may see.

This is a security boundary: the server may be root, and a process in the sandbox may swap files for links at
any moment. So the kernel never follows a link for us. Each step opens one name, with O_NOFOLLOW, in a folder
that is already open, and links are read and followed here, as the sandbox would see them.
"""

import errno
import os
import posixpath
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from delphi_agent.agent.tools import ToolError
from delphi_agent.sandbox.base import WORKSPACE
from delphi_agent.tools.environment import Environment
from delphi_agent.workspace.restore import FileOwner

MAX_PATH = 4096
LARGE_FILE_BYTES = 1 << 20
MAX_STEPS = 256  # names walked for one path, those in links included
STAND_IN = "empty"  # the name of the folder that `Workspace.path_to_read` gives while there are no files
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Missing(ToolError):
    """Nothing is at the path."""


class Location(NamedTuple):
    root: Path  # on the host
    mount: str  # the root's path inside, such as /workspace
    relative: str  # below the root, without `..`; "." for the root itself

    @property
    def writable(self) -> bool:
        return self.mount == WORKSPACE

    @property
    def is_blank(self) -> bool:
        """Whether it lies in a workspace that has no directory yet, so that no disk need be asked."""
        return self.writable and self.root.name == STAND_IN

    def __str__(self) -> str:
        return self.mount if self.relative == "." else f"{self.mount}/{self.relative}"


async def locate(environment: Environment, path: str, only_reading: bool = False) -> Location:
    """Finds the root that `path` lies under. It only reads the text: links are dealt with on opening."""
    if "\0" in path or len(path) > MAX_PATH:
        raise ToolError(f"A path may have at most {MAX_PATH} characters, and no NUL.")
    top, _, relative = posixpath.normpath(posixpath.join(WORKSPACE, path)).lstrip("/").partition("/")
    mount = f"/{top}"
    if mount == WORKSPACE:
        workspace = environment.workspace
        return Location(
            await (workspace.path_to_read() if only_reading else workspace.path()), mount, relative or "."
        )
    mounts = await environment.mounts()
    if mount not in mounts:
        raise ToolError(f"{path} is outside {' and '.join([WORKSPACE, *mounts])}.")
    return Location(mounts[mount], mount, relative or ".")


@contextmanager
def open_file(location: Location) -> Iterator[BinaryIO]:
    """Opens a regular file for reading."""
    with _walk(location) as (folder, name):
        _require_file(location, os.stat(name, dir_fd=folder, follow_symlinks=False))
        # It may have been swapped since: O_NONBLOCK keeps a FIFO from hanging us, and we look again.
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
        try:
            _require_file(location, os.fstat(descriptor))
            with open(descriptor, "rb", closefd=False) as file:
                yield file
        finally:
            os.close(descriptor)


@contextmanager
def open_folder(location: Location) -> Iterator[int]:
    """Opens a folder, and gives its descriptor."""
    with _walk(location) as (parent, name):
        descriptor = os.open(name, FOLDER, dir_fd=parent)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def is_large(file: BinaryIO) -> bool:
    """Whether working on all of it at once takes much memory."""
    return os.fstat(file.fileno()).st_size > LARGE_FILE_BYTES


def require_writable(location: Location) -> None:
    if not location.writable:
        raise ToolError(f"{location} is read-only. Only files in {WORKSPACE} can be changed.")


def replace_file(location: Location, data: bytes, owner: FileOwner) -> None:
    """Writes a file whole or not at all, making its folders. A file that was there keeps its mode."""
    require_writable(location)
    with _walk(location, create=True, owner=owner) as (folder, name):
        mode = 0o644
        with suppress(FileNotFoundError):
            old = os.stat(name, dir_fd=folder, follow_symlinks=False)
            _require_file(location, old)
            mode = old.st_mode & 0o777
        draft = f".{secrets.token_hex(8)}.tmp"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                _hand_over(descriptor, mode, owner)
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            os.unlink(draft, dir_fd=folder)
            raise


@contextmanager
def _walk(location: Location, create: bool = False, owner: FileOwner = None) -> Iterator[tuple[int, str]]:
    """Gives the open folder that holds the path's target, and its name there, which was not a link just now.

    An OSError, also one from the caller's block, becomes a ToolError without host paths.
    """
    folders: list[int] = []  # from the root down; empty at the sandbox's "/"
    names = str(location).split("/")[::-1]
    try:
        for _ in range(MAX_STEPS):
            name = names.pop() if names else "."
            if name == "..":
                _close(folders, keep=len(folders) - 1)
            elif name in ("", ".") and names:
                continue
            elif not folders:
                if f"/{name}" != location.mount:
                    raise ToolError(f"{location} goes through a link that leads outside {location.mount}.")
                folders.append(os.open(location.root, os.O_RDONLY | os.O_DIRECTORY))
            elif target := _link_target(folders[-1], name):
                if target.startswith("/"):
                    _close(folders)
                names += target.split("/")[::-1]
            elif names:
                folders.append(_enter(folders[-1], name, create, owner))
            else:
                yield folders[-1], name or "."
                return
        raise ToolError(f"{location} is nested too deeply, or its links form a loop.")
    except FileNotFoundError:
        raise Missing(f"{location} does not exist.") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise ToolError(f"{location} was not changed: {error.strerror}.") from None
        raise ToolError(f"{location}: {error.strerror}.") from None
    finally:
        _close(folders)


def _link_target(folder: int, name: str) -> str | None:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT):
            raise
        return None


def _enter(parent: int, name: str, create: bool, owner: FileOwner) -> int:
    try:
        return os.open(name, FOLDER, dir_fd=parent)
    except FileNotFoundError:
        if not create:
            raise
    os.mkdir(name, dir_fd=parent)
    folder = os.open(name, FOLDER, dir_fd=parent)
    try:
        _hand_over(folder, 0o755, owner)
    except OSError:
        os.close(folder)
        raise
    return folder


def _hand_over(descriptor: int, mode: int, owner: FileOwner) -> None:
    os.fchmod(descriptor, mode)
    if owner:
        os.fchown(descriptor, *owner)


def _close(folders: list[int], keep: int = 0) -> None:
    while len(folders) > max(keep, 0):
        os.close(folders.pop())


def _require_file(location: Location, found: os.stat_result) -> None:
    if stat.S_ISDIR(found.st_mode):
        raise ToolError(f"{location} is a folder, not a file.")
    if not stat.S_ISREG(found.st_mode):
        raise ToolError(f"{location} is not a regular file.")
