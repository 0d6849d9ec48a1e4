"""Snapshots to and from tar.gz, with no directory in between."""

import os
import struct
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from typing import IO

import zstandard

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.errors import BadRequest, TooLarge
from delphi_agent.workspace.chunks import Blocks
from delphi_agent.workspace.paced import batches, paced
from delphi_agent.workspace.packs import Packs, SnapshotWriter
from delphi_agent.workspace.tar_reader import ERRORS, RECORD, Member, TarReader
from delphi_agent.workspace.tree import (
    MAX_PATH_TEXT,
    PAGE,
    Entries,
    FileEntry,
    SizeCheck,
    Tree,
    add_folders,
    clean,
    safe_mode,
    shown,
    untracked_entry,
)

# Past these, a common file system could not restore what the archive describes.
MAX_HARD_LINKS = 30_000
MAX_SPARSE_SIZE = 1 << 42
_GZIP_HEADER = bytes.fromhex("1f8b 08 00 00000000 00 ff")  # deflate, with no name and no time
_MAX_PLAIN = 0xFFFF  # the bytes in one uncompressed block of deflate
_SAMPLE = 4096
_TYPES = {
    "file": tarfile.REGTYPE,
    "directory": tarfile.DIRTYPE,
    "link": tarfile.SYMTYPE,
    "hardlink": tarfile.LNKTYPE,
}


def write_archive(tree: Tree, packs: Packs) -> Iterator[bytes]:
    gzip = _Gzip()
    yield _GZIP_HEADER
    yield from map(gzip.add, _tar(tree, packs))
    yield gzip.end()


class _Gzip:
    """Frames the gzip itself, since zlib is ten times slower to fail at a piece than to pass it through."""

    def __init__(self) -> None:
        self._compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS)  # deflate with no frame
        self._sampler = zstandard.ZstdCompressor(level=1)
        self._checksum = self._size = 0
        self._is_flushed = True

    def add(self, piece: bytes) -> bytes:
        self._checksum, self._size = zlib.crc32(piece, self._checksum), self._size + len(piece)
        if not self._is_dense(piece):
            self._is_flushed = False
            return self._compressor.compress(piece)
        # After a full flush, what the compressor writes does not refer back.
        parts: list[bytes | memoryview] = (
            [] if self._is_flushed else [self._compressor.flush(zlib.Z_FULL_FLUSH)]
        )
        self._is_flushed = True
        for start in range(0, len(piece), _MAX_PLAIN):
            plain = memoryview(piece)[start : start + _MAX_PLAIN]
            parts += [struct.pack("<BHH", 0, len(plain), len(plain) ^ 0xFFFF), plain]
        return b"".join(parts)

    def end(self) -> bytes:
        return self._compressor.flush() + struct.pack("<II", self._checksum, self._size % 2**32)

    def _is_dense(self, piece: bytes) -> bool:
        """Whether it is large and, by a sample from its middle, compressed already."""
        if len(piece) < 2 * _SAMPLE:
            return False
        middle = len(piece) // 2
        return len(self._sampler.compress(piece[middle : middle + _SAMPLE])) > 0.95 * _SAMPLE


def _tar(tree: Tree, packs: Packs) -> Iterator[bytes]:
    paths = tree.archive_order()
    data = packs.read((chunk for path in paced(paths) for chunk in tree.entries[path].chunks), may_stall=True)
    for path in paths:
        checkpoint()
        entry, content = tree.entries[path], tree.content(path)
        member = tarfile.TarInfo(path)
        member.type, member.linkname, member.mode = _TYPES[entry.kind], entry.target, content.mode
        member.mtime, fraction = divmod(content.mtime_ns, 10**9)
        extended = {"mtime": f"{Decimal(content.mtime_ns).scaleb(-9):f}"} if fraction else {}
        member.size = sum(chunk.length for chunk in paced(entry.chunks))
        if is_sparse := member.size < entry.size:
            member.name = "GNUSparseFile.0/data"
            member.size += sum(map(len, _sparse_map(entry)))
            sparse = {"major": "1", "minor": "0", "name": path, "realsize": str(entry.size)}
            extended |= {f"GNU.sparse.{name}": value for name, value in sparse.items()}
        member.pax_headers = extended
        yield member.tobuf(tarfile.PAX_FORMAT)
        if is_sparse:
            yield from _sparse_map(entry)
        for _ in entry.chunks:
            yield next(data)
        yield bytes(-member.size % RECORD)
    yield bytes(2 * RECORD)


def _sparse_map(entry: FileEntry) -> Iterator[bytes]:
    """In GNU's sparse format 1.0, a map of the runs of data comes before the data."""
    count = sum(1 for _ in _extents(entry))
    lines, size = chain([f"{count}\n"], (f"{start}\n{length}\n" for start, length in _extents(entry))), 0
    for batch in batches(lines, 500):
        text = "".join(batch).encode()
        size += len(text)
        yield text
    yield bytes(-size % RECORD)


def _extents(entry: FileEntry) -> Iterator[tuple[int, int]]:
    """The start and length of each run of data. An empty one marks the end of the file."""
    start = end = 0
    for chunk in paced(entry.chunks):
        if chunk.position > end:
            if end:
                yield start, end - start
            start = chunk.position
        end = chunk.end
    if end:
        yield start, end - start
    yield entry.size, 0


def read_archive(file: IO[bytes], writer: SnapshotWriter, limit: int) -> Entries:
    """Links may point anywhere, since they are only text; nothing may be placed through one."""
    try:
        return _read_members(TarReader(file), writer, SizeCheck(limit))
    except ERRORS as error:
        raise BadRequest(f"The body is not a valid tar.gz archive: {error}") from None


def _read_members(tar: TarReader, writer: SnapshotWriter, check: SizeCheck) -> Entries:
    entries: Entries = {}
    names: Counter[str] = Counter()
    for count, member in enumerate(tar, 1):
        check.add_path(member.name, member.target)
        path = clean(member.name)
        entry = _entry(tar, member, path, entries, writer, check)
        if tar.position > MAX_PATH_TEXT + 4096 * count + check.size:
            raise TooLarge("The archive's headers are far larger than its files need")
        if not entry or (entry.kind == "directory" and not path):
            continue
        if entry.kind == "hardlink" and entry.target == path:
            continue
        if not path or entries.get(path, entry).kind != entry.kind:
            raise BadRequest(f"The archive has {shown(member.name)} as two kinds of thing")
        if entry.kind == "hardlink":
            names[entry.target] += 1
            if names[entry.target] > MAX_HARD_LINKS:
                raise TooLarge(f"A file in the archive has over {MAX_HARD_LINKS:,} hard links")
        add_folders(entries, path, check)
        entries[path] = untracked_entry(entry)
    return entries


def _entry(
    tar: TarReader, member: Member, path: str, entries: Entries, writer: SnapshotWriter, check: SizeCheck
) -> FileEntry | None:
    """None for a FIFO or a device, which snapshots leave out."""
    mode = safe_mode(member.mode, member.kind == "directory")
    if member.kind == "file":
        if not 0 <= member.size <= MAX_SPARSE_SIZE:
            raise TooLarge(f"{shown(member.name)} is larger than {MAX_SPARSE_SIZE:,} bytes")
        data = tar.data(member) if member.sparse_map is None else _whole_pages(tar.data(member), member.size)
        chunks = writer.add_file(data, check, path, member.size)
        return FileEntry("file", mode, member.mtime_ns, member.size, "", chunks)
    if member.kind == "directory":
        return FileEntry("directory", mode, member.mtime_ns)
    if member.kind == "link":
        if not 0 < len(os.fsencode(member.target)) < 4096 or "\0" in member.target:
            raise BadRequest(f"The link {shown(member.name)} has no valid target")
        return FileEntry("link", 0o777, member.mtime_ns, target=member.target)
    if member.kind == "hardlink":
        target = clean(member.target)
        original = entries.get(target)
        if not original or original.kind == "directory":
            raise BadRequest(f"The hard link {shown(member.name)} names no earlier file of the archive")
        return FileEntry("hardlink", target=target) if original.kind == "file" else original
    return None


def _whole_pages(blocks: Blocks, size: int) -> Blocks:
    """Fills each page that has any data with zeros, since it will take a whole page on a disk."""
    end = 0
    for position, data in blocks:
        page_end = min(end + -end % PAGE, position)
        if page_end > end:
            yield end, bytes(page_end - end)
        start = max(position - position % PAGE, page_end)
        yield start, bytes(position - start) + data
        end = position + len(data)
    if rest := min(-end % PAGE, size - end):
        yield end, bytes(rest)
