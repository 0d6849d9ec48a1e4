"""Moves about in a directory that a hostile process may be changing, without ever leaving it."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import Self

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.workspace.tree import join, parent

READ, WRITE = 0o500, 0o700  # the access that a cursor needs to each folder
DEEPEST_REMOVAL = 16  # levels. See `Cursor.remove`
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
# What the system says of a name that was removed, or swapped for another kind of thing, since it was seen.
_GONE = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENXIO, errno.EINVAL}


class _UnlessGone:
    """A class, since it is entered once for each file, and a generator costs several times as much."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return isinstance(error, OSError) and error.errno in _GONE


def unless_gone() -> _UnlessGone:
    return _UnlessGone()


class Cursor:
    """One open folder. It takes one name at a time and follows no link, so depth costs no descriptors."""

    def __init__(self, root: Path, access: int) -> None:
        self._access = access
        self._root, self._root_mode = _open(str(root), None, _FOLDER, access)
        self.fd = os.dup(self._root)
        self._path = ""
        self._trail: list[tuple[int, int | None]] = []  # per level: the parent's inode, a mode to put back

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            while self._trail:
                self._up()
            _put_back(self._root, self._root_mode)
        os.close(self.fd)
        os.close(self._root)

    def enter(self, folder: str) -> None:
        checkpoint()
        if folder == self._path:
            return
        while self._path and not f"{folder}/".startswith(f"{self._path}/"):
            self._path = parent(self._path)
            with unless_gone():
                self._up()
        for name in filter(None, folder[len(self._path) :].split("/")):
            self._down(name)
            self._path = join(self._path, name)

    def beside(self, path: str) -> str:
        """Enters the folder of `path`, and returns the name to use with `fd`."""
        folder, _, name = path.rpartition("/")
        self.enter(folder)
        return name

    @contextmanager
    def open(self, path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
        name = self.beside(path)
        fd, mode = _open(name, self.fd, flags, 0 if flags & os.O_WRONLY else stat.S_IRUSR)
        try:
            _put_back(fd, mode)
            yield fd
        finally:
            os.close(fd)

    def remove(self, path: str) -> None:
        """Removes a file, or a folder of any depth. One pass, so a busy writer can't keep it going.

        Folders below DEEPEST_REMOVAL levels are moved up before they are emptied, so that no deep folder is
        held open. An open folder keeps all its parents in the kernel's memory, and the last process to close
        it waits while the removed ones are freed. That process can be another tenant's command, which has a
        copy of the server's descriptors while it starts.
        """
        levels = [[self.beside(path)]]  # the names still to remove, in each folder on the way down
        top = None  # the folder at `path`, once it is open
        try:
            while levels[0]:
                checkpoint()
                if not levels[-1]:
                    levels.pop()
                    self._up()
                    os.rmdir(levels[-1].pop(), dir_fd=self.fd)
                    continue
                name = levels[-1][-1]
                with unless_gone():
                    if stat.S_ISDIR(os.lstat(name, dir_fd=self.fd).st_mode):
                        too_deep = len(levels) > DEEPEST_REMOVAL
                        if too_deep and top is not None and (new := self._lift(name, top)):
                            levels[1].insert(-1, new)  # the last name is the folder that is being emptied
                            levels[-1].pop()
                            continue
                        self._down(name)
                        top = os.dup(self.fd) if top is None else top
                        levels.append([])
                        levels[-1] += os.listdir(self.fd)
                        continue
                    os.unlink(name, dir_fd=self.fd)
                levels[-1].pop()
        except OSError:
            self._start_over()
            raise
        finally:
            if top is not None:
                os.close(top)

    def _lift(self, name: str, top: int) -> str | None:
        """Moves a folder into `top`, and returns its name there. None if it can't, as on a full disk."""
        new = token_hex(8)
        try:
            os.close(_open(name, self.fd, _FOLDER, WRITE)[0])  # moving a folder takes the right to write it
            os.rename(name, new, src_dir_fd=self.fd, dst_dir_fd=top)
        except OSError:
            return None
        return new

    def _down(self, name: str) -> None:
        inode = os.fstat(self.fd).st_ino
        fd, mode = _open(name, self.fd, _FOLDER, self._access)
        self._trail.append((inode, mode))
        self._move(fd)

    def _up(self) -> None:
        inode, mode = self._trail.pop()
        try:
            above = os.open("..", _FOLDER, dir_fd=self.fd)
            try:
                _put_back(self.fd, mode)
            finally:
                self._move(above)
            if os.fstat(above).st_ino != inode:
                raise FileNotFoundError(errno.ENOENT, "A folder was moved while it was in use")
        except OSError:
            self._start_over()
            raise

    def _start_over(self) -> None:
        self._path, self._trail = "", []
        self._move(os.dup(self._root))

    def _move(self, fd: int) -> None:
        os.close(self.fd)
        self.fd = fd


def remove_tree(path: Path) -> None:
    with Cursor(path.parent, WRITE) as cursor:
        cursor.remove(path.name)


def _open(name: str, folder: int | None, flags: int, access: int) -> tuple[int, int | None]:
    """Opens without following a link or waiting on a FIFO.

    A server that isn't root grants itself `access` where the mode denies it, and gets the mode to put back.
    """
    mode = None
    if access and (user := os.geteuid()):
        found = os.lstat(name, dir_fd=folder)
        if found.st_uid == user and found.st_mode & access != access:
            mode = stat.S_IMODE(found.st_mode)
            try:
                os.chmod(name, mode | access, dir_fd=folder, follow_symlinks=False)
            except (ValueError, NotImplementedError):  # how Python reports that it has become a link
                raise OSError(errno.ELOOP, "A file was swapped for a link") from None
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder), mode


def _put_back(fd: int, mode: int | None) -> None:
    if mode is not None:
        os.fchmod(fd, mode)
