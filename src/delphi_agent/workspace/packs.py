"""How snapshots are stored.

Every object is a pack: blocks of files, end to end. A snapshot writes the blocks that its base lacks, and
ends its last pack with an index, so a small change is one object. Its id says where that index is.

An index is zlib over lines of JSON: a header, then lists of [path, entry or null]. The header has the
format's version, the earlier indexes that this one overrides, and every pack that the snapshot needs.

Small indexes and small packs are merged into the next snapshot, but only with at least as much again. So a
restore reads few objects however long the history is, and nothing is written more than about log(n) times.
"""

import hashlib
import heapq
import json
import re
import secrets
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.errors import NotFound, Unavailable
from delphi_agent.workspace.objects import Objects
from delphi_agent.workspace.tree import (
    BLOCK,
    Chunk,
    Entries,
    FileEntry,
    Layer,
    SizeCheck,
    Snapshot,
    Tree,
    differences,
    is_edit,
    shown,
)

FORMAT = 1
PACK_SIZE = 8 << 20
SMALL_PACK = 2 << 20  # counting only the blocks that the snapshot uses
MAX_SMALL_PACKS = 32
READ_AHEAD = 4 << 20
ROWS_PER_LINE = 1000  # the JSON codec holds the GIL for a whole line


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class Packs:
    """The objects of one key."""

    def __init__(self, objects: Objects, key: str) -> None:
        self.objects = objects
        self.folder = key if re.fullmatch(r"[\w-]{1,100}", key, re.ASCII) else digest_of(key.encode())

    def load(self, snapshot: str) -> Tree:
        header, last = self._index(snapshot)
        entries: Entries = {}
        layers = []
        for layer in [*header["bases"], snapshot]:
            paths = []
            for line in last if layer == snapshot else self._index(layer)[1]:
                checkpoint()
                for path, row in json.loads(line):
                    paths.append(path)
                    if row:
                        entries[path] = FileEntry._make([*row[:-1], tuple(map(Chunk._make, row[-1]))])
                    else:
                        entries.pop(path, None)
            layers.append(Layer(layer, frozenset(paths)))
        return Tree(entries, tuple(layers))

    def read(self, chunks: Iterable[Chunk]) -> Iterator[bytes]:
        """The data of each chunk in turn, with one request per pack for every few MB."""
        batch, size = [], 0
        for chunk in chunks:
            batch.append(chunk)
            size += chunk.length
            if size >= READ_AHEAD:
                yield from self._fetch(batch)
                batch, size = [], 0
        yield from self._fetch(batch)

    def read_file(self, entry: FileEntry) -> Iterator[bytes]:
        stored = {chunk.position for chunk in entry.chunks}
        blocks = self.read(entry.chunks)
        for position in range(0, entry.size, BLOCK):
            yield next(blocks) if position in stored else bytes(min(BLOCK, entry.size - position))

    def copy_to(self, target: "Packs", snapshots: Iterable[str]) -> None:
        needed: set[str] = set()
        with ThreadPoolExecutor(8) as pool:
            for packs in pool.map(lambda snapshot: self._index(snapshot)[0]["packs"], snapshots):
                needed.update(packs)
        self.objects.copy(self.folder, target.folder, needed - set(self.objects.names(target.folder)))

    def delete(self) -> None:
        self.objects.delete(self.folder, self.objects.names(self.folder))

    def _fetch(self, chunks: list[Chunk]) -> list[bytes]:
        by_pack = defaultdict(list)
        for chunk in chunks:
            by_pack[chunk.pack].append(chunk)
        found = {}
        for pack, wanted in by_pack.items():
            checkpoint()
            start = min(chunk.offset for chunk in wanted)
            span = self.objects.get(self.folder, pack, start, max(c.offset + c.length for c in wanted))
            for chunk in wanted:
                found[chunk.digest] = data = bytes(span[chunk.offset - start :][: chunk.length])
                if digest_of(data) != chunk.digest:
                    raise Unavailable(f"The stored object {pack} is damaged")
        return [found[chunk.digest] for chunk in chunks]

    def _index(self, snapshot: str) -> tuple[dict[str, Any], list[bytes]]:
        place = re.fullmatch(r"([0-9a-f]+)-([0-9a-f]+)-([0-9a-f]+)", snapshot)
        if not place:
            raise NotFound(f"No such snapshot: {snapshot}")
        stored = self.objects.get(self.folder, place[1], int(place[2], 16), int(place[3], 16))
        try:
            first, *lines = zlib.decompress(stored).split(b"\n")
        except zlib.error:
            raise Unavailable(f"The stored object {place[1]} is damaged") from None
        header = json.loads(first)
        if header["format"] != FORMAT:
            raise Unavailable(f"The snapshot has format {header['format']}, and this version reads {FORMAT}")
        return header, lines


class SnapshotWriter:
    """Makes one snapshot on top of `base`. If its `with` block fails, what it stored is removed."""

    def __init__(self, packs: Packs, base: Tree) -> None:
        self._packs = packs
        self._base = base
        self._written: list[str] = []
        self._start_pack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure and self._written:
            with suppress(Unavailable):  # what is left goes when the session is deleted
                self._packs.objects.delete(self._packs.folder, self._written)

    def add_file(self, blocks: Iterable[tuple[int, bytes]], check: SizeCheck) -> tuple[Chunk, ...]:
        """Takes each block's position and data, and stores the blocks that are new."""
        chunks = []
        for position, data in blocks:
            checkpoint()
            check.add_bytes(len(data))
            digest = digest_of(data)
            known = self._known.get(digest)
            chunks.append(
                known._replace(position=position) if known else self._append(position, digest, data)
            )
        return tuple(chunks)

    def commit(self, entries: Entries) -> tuple[Tree, Snapshot]:
        old = self._base.entries
        changed = differences(old, entries)
        if not changed:
            return self._base, Snapshot(self._base.id, [])
        entries = self._merge_small_packs(entries)
        tree = self._write_index(entries) if entries else Tree()
        # A folder's time moves with what is in it, which is not worth a mention of its own.
        notable = [path for path in changed if not _same_folder(old.get(path), entries.get(path))]
        first = [shown(path) for path in heapq.nsmallest(100, notable or changed)]
        edited = any(is_edit(path, old.get(path), entries.get(path)) for path in notable)
        return tree, Snapshot(tree.id, first, edited)

    @cached_property
    def _known(self) -> dict[str, Chunk]:
        return _by_digest(self._base.entries)

    def _start_pack(self) -> None:
        self._name, self._buffer = secrets.token_hex(8), bytearray()

    def _flush(self) -> None:
        self._packs.objects.put(self._packs.folder, self._name, self._buffer)
        self._written.append(self._name)
        self._start_pack()

    def _append(self, position: int, digest: str, data: bytes) -> Chunk:
        if len(self._buffer) + len(data) > PACK_SIZE:
            self._flush()
        chunk = self._known[digest] = Chunk(position, len(data), digest, self._name, len(self._buffer))
        self._buffer += data
        return chunk

    def _merge_small_packs(self, entries: Entries) -> Entries:
        chunks = _by_digest(entries).values()
        used: Counter[str] = Counter()
        for chunk in chunks:
            used[chunk.pack] += chunk.length
        small = sorted(
            (size, pack) for pack, size in used.items() if size < SMALL_PACK and pack != self._name
        )
        if len(small) < MAX_SMALL_PACKS:
            return entries
        count = total = 0
        for index, (size, _) in enumerate(small):
            if size <= total:
                count = index + 1
            total += size
        merged = {pack for _, pack in small[:count]}
        moving = sorted((c for c in chunks if c.pack in merged), key=lambda c: (c.pack, c.offset))
        for chunk, data in zip(moving, self._packs.read(moving), strict=True):
            self._append(chunk.position, chunk.digest, data)

        def moved(entry: FileEntry) -> FileEntry:
            if not any(chunk.pack in merged for chunk in entry.chunks):
                return entry
            return entry._replace(
                chunks=tuple(self._known[c.digest]._replace(position=c.position) for c in entry.chunks)
            )

        return {path: moved(entry) for path, entry in entries.items()}

    def _write_index(self, entries: Entries) -> Tree:
        paths, bases = set(differences(self._base.entries, entries)), list(self._base.layers)
        while bases and len(bases[-1].paths) < 2 * len(paths):
            paths |= bases.pop().paths
        if not bases:
            paths = set(entries)  # nothing is left to override, so removals need no record
        packs = {chunk.pack for entry in entries.values() for chunk in entry.chunks}
        packs |= {self._name, *(layer.id.partition("-")[0] for layer in bases)}
        header = {"format": FORMAT, "bases": [layer.id for layer in bases], "packs": sorted(packs)}

        start, compressor, ordered = len(self._buffer), zlib.compressobj(1), sorted(paths)
        self._buffer += compressor.compress(json.dumps(header).encode())
        for first in range(0, len(ordered), ROWS_PER_LINE):
            rows = [(path, entries.get(path)) for path in ordered[first : first + ROWS_PER_LINE]]
            self._buffer += compressor.compress(b"\n" + json.dumps(rows).encode())
        self._buffer += compressor.flush()
        layer = Layer(f"{self._name}-{start:x}-{len(self._buffer):x}", frozenset(paths))
        self._flush()
        return Tree(entries, (*bases, layer))


def _by_digest(entries: Entries) -> dict[str, Chunk]:
    return {chunk.digest: chunk for entry in entries.values() for chunk in entry.chunks}


def _same_folder(old: FileEntry | None, new: FileEntry | None) -> bool:
    return bool(old and new and old.kind == new.kind == "directory" and old.mode == new.mode)
