"""Keeps collections as large as a tree from stopping the event loop.

One call of `sorted` or `set` on 250,000 paths holds the GIL until it returns, so the loops here work in small
batches, with a checkpoint between them.
"""

import ctypes
import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from delphi_agent.capacity.file_work import checkpoint

T = TypeVar("T")
Row = TypeVar("Row", bound=tuple[Any, ...])

_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        checkpoint()
        yield batch


def paced(items: Iterable[T]) -> Iterator[T]:
    """The same items, for a loop that spends a few microseconds on each."""
    if isinstance(items, tuple) and len(items) < 10:  # as the chunks of most files are
        return iter(items)
    return chain.from_iterable(batches(items, 500))


def paced_sorted(items: Iterable[T], key: Callable[[T], Any] | None = None) -> list[T]:
    runs = [sorted(batch, key=key) for batch in batches(items, 2000)]  # type: ignore[type-var, arg-type]
    return runs[0] if len(runs) == 1 else list(paced(heapq.merge(*runs, key=key)))  # type: ignore[arg-type]


def untracked(row: Row) -> Row:
    """Hides a tuple of plain values, which can be part of no cycle, from the garbage collector.

    Python does this by itself for tuples, but not for named ones. Without it, each large tree in memory adds
    about 100 ms to every full collection.
    """
    _untrack(row)
    return row
