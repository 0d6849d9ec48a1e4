"""Reads chunks from their packs, with few requests and bounded memory."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from weakref import WeakSet

import zstandard

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.workspace.chunks import decompress
from delphi_agent.workspace.objects import Objects
from delphi_agent.workspace.tree import Chunk

SMALL_READ, LARGE_READ = 256 << 10, 4 << 20
MAX_LARGE_READERS = 6  # downloads in this process that may hold a large read
STALLED_SECONDS = 1.0
_CHUNK_OVERHEAD = 200  # bytes of memory, so that a read of tiny chunks is bounded too

_large_readers: WeakSet["ChunkReader"] = WeakSet()
_lock = threading.Lock()


class ChunkReader(Iterator[bytes]):
    """The data of each chunk in turn.

    A download can stall at any point, so it reads little ahead. That would be slow on S3, so a few downloads
    at a time get large reads there. One that stalls loses its turn, and its data, to the next that asks.
    """

    def __init__(self, objects: Objects, folder: str, chunks: Iterable[Chunk], may_stall: bool) -> None:
        self._objects, self._folder, self._may_stall = objects, folder, may_stall
        self._chunks = iter(chunks)
        self._next: deque[Chunk] = deque()
        self._fetched: deque[bytes] = deque()  # what is stored for the first chunks of `_next`
        self._decompressor = zstandard.ZstdDecompressor()
        self._given = 0
        self._used_at = 0.0

    def __next__(self) -> bytes:
        checkpoint()
        self._used_at = time.monotonic()
        fetched = self._fetched  # another thread may replace the attribute
        if not fetched:
            size = self._read_size()
            fetched = self._fetch(size)
            with _lock:
                if size == SMALL_READ or not self._may_stall or self in _large_readers:
                    self._fetched = fetched
        if not fetched:
            raise StopIteration
        stored = fetched.popleft()
        self._given += len(stored) + _CHUNK_OVERHEAD
        return decompress(self._next.popleft(), stored, self._decompressor)

    def _read_size(self) -> int:
        if not self._may_stall:
            return LARGE_READ
        if not self._objects.is_remote or self._given < SMALL_READ:
            return SMALL_READ
        with _lock:
            if self not in _large_readers and len(_large_readers) >= MAX_LARGE_READERS:
                idlest = min(_large_readers, key=lambda reader: reader._used_at, default=self)
                if self._used_at - idlest._used_at < STALLED_SECONDS:
                    return SMALL_READ
                _large_readers.remove(idlest)
                idlest._fetched = deque()
            _large_readers.add(self)
        return LARGE_READ

    def _fetch(self, size: int) -> deque[bytes]:
        """Fetches the next chunks: as many as fit in `size`, and at least one."""
        wanted: list[Chunk] = []
        total = 0
        while chunk := self._next.popleft() if self._next else next(self._chunks, None):
            total += chunk.stored + _CHUNK_OVERHEAD
            if wanted and (total > size or len(wanted) == 4000):
                self._next.appendleft(chunk)
                break
            wanted.append(chunk)
        self._next.extendleft(reversed(wanted))

        found = {}
        for run in _neighbours(wanted, gap=size // 4):
            checkpoint()
            pack, start = run[0].pack, run[0].offset
            span = self._objects.get(self._folder, pack, start, run[-1].offset + run[-1].stored)
            for chunk in run:
                at = chunk.offset - start
                found[pack, chunk.offset] = bytes(span[at : at + chunk.stored])
        return deque(found[chunk.pack, chunk.offset] for chunk in wanted)


def _neighbours(chunks: list[Chunk], gap: int) -> list[list[Chunk]]:
    """Groups the chunks that lie close enough in a pack to share a request."""
    runs: list[list[Chunk]] = []
    pack, end = "", 0
    for chunk in sorted(chunks, key=Chunk.place):
        if chunk.pack != pack or chunk.offset > end + gap:
            runs.append([])
        runs[-1].append(chunk)
        pack, end = chunk.pack, chunk.offset + chunk.stored
    return runs
