"""Wraps the calls that can wait for a disk, a thread or the clock."""

import builtins
import ctypes
import functools
import gc
import io
import os
import sqlite3
import stat
import subprocess
import sys
import threading
import time

from tests.loop_guard import faults, watch

FILE_CALLS = (
    *("stat", "lstat", "fstat", "statvfs", "fstatvfs", "access", "readlink", "listdir", "scandir"),
    *("open", "read", "write", "pread", "pwrite", "readv", "writev", "fsync", "fdatasync", "ftruncate"),
    *("mkdir", "rmdir", "unlink", "remove", "rename", "replace", "link", "symlink", "truncate"),
    *("chmod", "fchmod", "chown", "fchown", "utime"),
)
IN_MEMORY = ("/proc/", "/sys/", "/dev/")

_fstat, _readlink = os.fstat, os.readlink
_inside = threading.local()  # the guard's own calls are not checked


def install():
    for name in FILE_CALLS:
        _wrap(os, name, _is_on_disk)
    for module in (builtins, io):
        _wrap(module, "open", _is_on_disk)
    for name in ("read", "readall", "readinto", "write"):  # buffered and text files end up in these
        _wrap(io.FileIO, name, lambda file, *_: _is_on_disk(file.fileno()))
    _wrap(sqlite3, "connect")
    for name in ("execute", "executemany", "executescript"):
        _wrap(sqlite3.Connection, name)
        _wrap(sqlite3.Cursor, name)
    for name in ("commit", "rollback"):
        _wrap(sqlite3.Connection, name)
    _wrap(time, "sleep", lambda seconds: seconds >= 0.001)  # a shorter one only hands over the GIL
    _wrap(subprocess.Popen, "wait", lambda process, *_, **__: process.poll() is None)
    _wrap(threading.Thread, "join", lambda thread, *_, **__: thread.is_alive())
    # Events, queues, semaphores and futures all wait in this one.
    _wrap(threading.Condition, "wait", lambda _, timeout=None: _is_a_real_wait(timeout))


def _wrap(owner, name, waits=lambda *_, **__: True):
    original = getattr(owner, name, None)
    if original is None:  # not on this system
        return
    is_watched = watch.is_watched

    @functools.wraps(original)
    def checked(*args, **kwargs):
        if is_watched() and not getattr(_inside, "checking", False):
            _inside.checking = True
            try:
                frame = sys._getframe(1)
                if waits(*args, **kwargs) and faults.culprit(frame):
                    faults.report(f"a call of {owner.__name__}.{name}", faults.stack_of(frame))
            finally:
                _inside.checking = False
        return original(*args, **kwargs)

    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in abilities:
            abilities.add(checked)
    try:
        setattr(owner, name, checked)
    except TypeError:  # a type that is written in C, whose dictionary is only hidden
        gc.get_referents(owner.__dict__)[0][name] = checked
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _is_on_disk(target=".", *_, dir_fd=None, **__):
    """Pipes, sockets, terminals and the kernel's own files never wait for a disk."""
    if isinstance(target, int):
        try:
            mode = _fstat(target).st_mode
        except OSError:
            return False
        return (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) and not _path_of(target).startswith(IN_MEMORY)
    folder = "" if dir_fd is None else _path_of(dir_fd)
    return not os.path.join(folder, os.fsdecode(target), "").startswith(IN_MEMORY)


def _path_of(descriptor):
    try:
        return _readlink(f"/proc/self/fd/{descriptor}") + "/"
    except OSError:
        return ""


def _is_a_real_wait(timeout):
    """Not a mere look, and not the moment that a new thread takes to start."""
    frame = sys._getframe()
    while frame and frame.f_code is not threading.Thread.start.__code__:
        frame = frame.f_back
    return frame is None and (timeout is None or timeout > 0)
