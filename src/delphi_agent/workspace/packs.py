"""How snapshots are stored. This is format 2.

A file is cut into chunks of about 100 KB at places that its content decides, and holes are left out. A chunk
is stored as one zstandard frame, or as it is if that would be no shorter.

Every object is a pack: stored chunks, end to end. A snapshot writes the chunks that its base lacks, and ends
its last pack with an index, so a small change is one object. Its id says where that index is.

An index is zlib over lines of JSON. The first line is a header with the `format`, the earlier indexes that
this one overrides (`bases`), and all the `packs` that the snapshot needs. Each other line is a list of rows:

    [path]                                            a path that was removed
    [path, kind, mode, mtime_ns, size, target]        an entry
    [position, length, digest, pack, offset, stored]  a chunk of the entry before it

A chunk takes `stored` bytes of its pack, and is compressed if that is less than its `length`. Its digest is
the first half of the SHA-256 of its data.

Format 1 cut files every 512 KB and compressed no chunk. Its rows are [path, null] or
[path, [kind, mode, mtime_ns, size, target, chunks]], and its chunks have no `stored`. A snapshot of format 2
may use its chunks and override its indexes.

Small indexes and small packs are merged into the next snapshot, but only with at least as much again. So a
restore reads few objects however long the history is, and nothing is written more than about log(n) times.
"""

import heapq
import re
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Self

import zstandard

from delphi_agent.errors import Unavailable
from delphi_agent.workspace.chunks import MAX_CHUNK, MIN_CHUNK, Blocks, compress, cut, digest_of
from delphi_agent.workspace.index import Index, Place, encode
from delphi_agent.workspace.objects import PARALLEL_REQUESTS, Objects
from delphi_agent.workspace.paced import batches, paced, paced_sorted, untracked
from delphi_agent.workspace.reader import ChunkReader
from delphi_agent.workspace.repack import plan_repack
from delphi_agent.workspace.tree import (
    PAGE,
    Chunk,
    Entries,
    FileEntry,
    Layer,
    SizeCheck,
    Snapshot,
    Tree,
    chunks_of,
    differences,
    is_edit,
    shown,
    untracked_entry,
)

PACK_SIZE = 8 << 20
SMALL_PACK = 2 << 20  # counting only the chunks that the snapshot uses
MAX_SMALL_PACKS = 32

# Called before a write, with all the bytes that the operation will then have stored. It raises to refuse.
Room = Callable[[int], None]


class Packs:
    """The objects of one key."""

    def __init__(self, objects: Objects, key: str) -> None:
        self.objects = objects
        self.folder = key if re.fullmatch(r"[\w-]{1,100}", key, re.ASCII) else digest_of(key.encode())

    def load(self, snapshot: str) -> Tree:
        last = self._index(snapshot)
        entries: Entries = {}
        layers = []
        for layer in [*last.bases, snapshot]:
            paths = []
            for path, entry in (last if layer == snapshot else self._index(layer)).changes():
                paths.append(path)
                if entry:
                    entries[path] = untracked_entry(entry)
                else:
                    entries.pop(path, None)
            layers.append(Layer(layer, paths))
        return Tree(entries, tuple(layers))

    def read(self, chunks: Iterable[Chunk], may_stall: bool = False) -> Iterator[bytes]:
        """The data of each chunk in turn. A download passes `may_stall`, and then holds little memory."""
        return ChunkReader(self.objects, self.folder, chunks, may_stall)

    def read_file(self, entry: FileEntry) -> Iterator[bytes]:
        data, position = self.read(entry.chunks, may_stall=True), 0
        for chunk in entry.chunks:
            yield from _zeros(chunk.position - position)
            yield next(data)
            position = chunk.end
        yield from _zeros(entry.size - position)

    def stored_bytes(self) -> int:
        return sum(self.objects.sizes(self.folder).values())

    def copy_to(self, target: "Packs", snapshots: Iterable[str], room: Room | None = None) -> int:
        """Copies the objects that the snapshots need and the target lacks, and returns their bytes."""
        needed: set[str] = set()
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            each = pool.map if self.objects.is_remote else map
            for batch in batches(snapshots, 4 * PARALLEL_REQUESTS):
                needed.update(*each(lambda snapshot: self._index(snapshot).packs, batch))
        missing = needed.difference(self.objects.names(target.folder))
        if not missing:
            return 0
        total = sum(size for name, size in self.objects.sizes(self.folder).items() if name in missing)
        if room:
            room(total)
        self.objects.copy(self.folder, target.folder, missing)
        return total

    def repack(self, snapshots: Sequence[str], room: Room | None = None) -> dict[str, str]:
        """Writes equal snapshots that need little dead data, and returns the new id for each old one.

        An id stays if there is little to gain. Nothing is deleted: `keep_only` does that.
        """
        trees = {snapshot: self.load(snapshot) for snapshot in dict.fromkeys(snapshots)}
        plan = plan_repack(list(trees.values()), self.objects.sizes(self.folder))
        with SnapshotWriter(self, Tree(), room) as writer:
            chunks = writer.move(plan.chunks, plan.packs)
            new = {tree.id: writer.write_whole_index(_using(chunks, tree.entries)) for tree in plan.trees}
        return {snapshot: new.get(snapshot, snapshot) for snapshot in trees}

    def keep_only(self, snapshots: Iterable[str], among: Iterable[str]) -> None:
        """Deletes those of the objects `among` that these snapshots do not need."""
        needed: set[str] = set()
        for snapshot in snapshots:
            index = self._index(snapshot)
            index.verify()  # a damaged header must not decide what is deleted
            needed.update(index.packs)
        for names in batches(set(among) - needed, 100):
            self.objects.delete(self.folder, names)

    def delete(self) -> None:
        self.objects.delete(self.folder, self.objects.names(self.folder))

    def _index(self, snapshot: str) -> Index:
        return Index(self.objects, self.folder, snapshot)


class SnapshotWriter:
    """Makes one snapshot on top of `base`. If its `with` block fails, what it stored is removed.

    A snapshot that has fewer paths and no new data never asks for `room`, so tidying always works.
    """

    def __init__(self, packs: Packs, base: Tree, room: Room | None = None) -> None:
        self._packs = packs
        self._base = base
        self._room = room
        self._written: list[str] = []
        self._stored = 0
        self._compressor = zstandard.ZstdCompressor(level=1)
        # These take a pass over the base, so they are made on first use.
        self._by_digest: dict[str, Chunk] | None = None
        self._by_size: dict[int, FileEntry] | None = None
        self._start_pack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure and self._written:
            with suppress(Unavailable):  # what is left goes when the session is pruned or deleted
                self._packs.objects.delete(self._packs.folder, self._written)

    def add_file(self, blocks: Blocks, check: SizeCheck, path: str = "", size: int = 0) -> tuple[Chunk, ...]:
        """Stores the chunks that are new. `path` and `size`, if known, help to find the file in the base."""
        if 0 < size <= PAGE:  # most files, and too small to have a cut or a hole inside
            data = b"".join([data for _, data in blocks])
            check.add_bytes(len(data))
            return (self._add_chunk(0, data),) if data else ()
        chunks, end = [], 0
        for piece in cut(blocks, self._earlier(path, size)):
            chunk = piece if isinstance(piece, Chunk) else self._add_chunk(*piece)
            check.add_chunk(chunk, end)
            chunks.append(chunk)
            end = chunk.end
        return tuple(chunks)

    def commit(self, entries: Entries) -> tuple[Tree, Snapshot]:
        old = self._base.entries
        changed = differences(old, entries)
        if not changed:
            return self._base, Snapshot(self._base.id, [])
        # A folder's time moves with what is in it, which is not worth a mention of its own.
        notable = [path for path in paced(changed) if not _same_folder(old.get(path), entries.get(path))]
        first = [shown(path) for path in heapq.nsmallest(100, paced(notable or changed))]
        edited = any(is_edit(path, old.get(path), entries.get(path)) for path in paced(notable))

        has_new_data = self._written or self._buffer
        if not has_new_data and len(entries) < len(old):
            self._room = None
        elif small := self._packs_to_merge(entries):
            entries = _using(self.move(_by_digest(entries), small), entries)
            changed = differences(old, entries)
        tree = self._write_layer(entries, changed) if entries else Tree()
        return tree, Snapshot(tree.id, first, edited, self._stored)

    def move(self, chunks: dict[str, Chunk], packs: Collection[str]) -> dict[str, Chunk]:
        """Stores again those of the chunks that are in `packs`. Updates `chunks`, and returns it."""
        moving = paced_sorted((chunk for chunk in paced(chunks.values()) if chunk.pack in packs), Chunk.place)
        for chunk, data in zip(moving, self._packs.read(moving), strict=True):
            chunks[chunk.digest] = self._append(chunk.position, chunk.digest, data)
        return chunks

    def write_whole_index(self, entries: Entries) -> str:
        """Writes an index that overrides no other, and returns its id."""
        return self._write_index(entries, entries, []).id

    def _earlier(self, path: str, size: int) -> tuple[Chunk, ...]:
        if path in self._base.entries:
            return self._base.content(path).chunks
        if size <= MIN_CHUNK:  # one chunk in either format, which its digest will find
            return ()
        # It may have been moved or copied.
        if self._by_size is None:
            self._by_size = {e.size: e for e in paced(self._base.entries.values()) if e.size > MIN_CHUNK}
        return self._by_size[size].chunks if size in self._by_size else ()

    def _add_chunk(self, position: int, data: bytes | memoryview) -> Chunk:
        if self._by_digest is None:
            self._by_digest = _by_digest(self._base.entries)
        digest = digest_of(data)
        if known := self._by_digest.get(digest):
            return known.at(position)
        chunk = self._by_digest[digest] = self._append(position, digest, data)
        return chunk

    def _append(self, position: int, digest: str, data: bytes | memoryview) -> Chunk:
        stored = compress(data, self._compressor)
        if len(self._buffer) + len(stored) > PACK_SIZE:
            self._flush()
        chunk = Chunk(position, len(data), digest, self._name, len(self._buffer), len(stored))
        self._buffer += stored
        return untracked(chunk)

    def _start_pack(self) -> None:
        self._name, self._buffer = secrets.token_hex(8), bytearray()

    def _flush(self) -> None:
        self._stored += len(self._buffer)
        if self._room:
            self._room(self._stored)
        self._written.append(self._name)  # first, since a write that fails may still have left the object
        self._packs.objects.put(self._packs.folder, self._name, self._buffer)
        self._start_pack()

    def _packs_to_merge(self, entries: Entries) -> set[str]:
        if len({chunk.pack for chunk in paced(chunks_of(entries))}) < MAX_SMALL_PACKS:
            return set()
        used: Counter[str] = Counter()
        for chunk in paced(_by_digest(entries).values()):
            used[chunk.pack] += chunk.stored
        small = sorted(
            (size, pack) for pack, size in used.items() if size < SMALL_PACK and pack != self._name
        )
        if len(small) < MAX_SMALL_PACKS:
            return set()
        count = total = 0
        for index, (size, _) in enumerate(small):
            if size <= total:
                count = index + 1
            total += size
        return {pack for _, pack in small[:count]}

    def _write_layer(self, entries: Entries, changed: list[str]) -> Tree:
        paths, bases = dict.fromkeys(paced(changed)), list(self._base.layers)
        while bases and len(bases[-1].paths) < 2 * len(paths):
            paths.update((path, None) for path in paced(bases.pop().paths))
        # With nothing left to override, removals need no record.
        return Tree(entries, (*bases, self._write_index(entries, paths if bases else entries, bases)))

    def _write_index(self, entries: Entries, paths: Iterable[str], bases: list[Layer]) -> Layer:
        packs = {chunk.pack for chunk in paced(chunks_of(entries))}
        packs |= {self._name, *(Place.of(layer.id).pack for layer in bases)}
        start, ordered = len(self._buffer), paced_sorted(paths)
        for piece in encode([layer.id for layer in bases], sorted(packs), ordered, entries):
            self._buffer += piece
        layer = Layer(str(Place(self._name, start, len(self._buffer))), ordered)
        self._flush()
        return layer


def _zeros(size: int) -> Iterator[bytes]:
    for start in range(0, size, MAX_CHUNK):
        yield bytes(min(MAX_CHUNK, size - start))


def _by_digest(entries: Entries) -> dict[str, Chunk]:
    return {chunk.digest: chunk for chunk in paced(chunks_of(entries))}


def _using(chunks: dict[str, Chunk], entries: Entries) -> Entries:
    """The same entries, with their data taken from `chunks`."""

    def moved(entry: FileEntry) -> FileEntry:
        new = tuple(chunks[chunk.digest].at(chunk.position) for chunk in paced(entry.chunks))
        return entry if new == entry.chunks else untracked_entry(entry._replace(chunks=new))

    return {path: moved(entry) for path, entry in paced(entries.items())}


def _same_folder(old: FileEntry | None, new: FileEntry | None) -> bool:
    return bool(old and new and old.kind == new.kind == "directory" and old.mode == new.mode)
