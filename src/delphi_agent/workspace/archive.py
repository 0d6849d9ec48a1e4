"""Snapshots to and from tar.gz, with no directory in between."""

import gzip
import os
import struct
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import IO

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.errors import BadRequest, TooLarge
from delphi_agent.workspace.packs import Packs, SnapshotWriter
from delphi_agent.workspace.tree import (
    BLOCK,
    LATEST_TIME,
    MAX_PATH_TEXT,
    Entries,
    FileEntry,
    SizeCheck,
    Tree,
    add_folders,
    clean,
    safe_mode,
    shown,
)

MAX_HEADER = 1 << 16
# Past these, a common file system could not restore what the archive describes.
MAX_HARD_LINKS = 30_000
MAX_SPARSE_SIZE = 1 << 42
_GZIP_HEADER = bytes.fromhex("1f8b 08 00 00000000 00 ff")  # deflate, with no name and no time
_RAW = -zlib.MAX_WBITS  # deflate with no frame
_SAMPLE = 4096
_TYPES = {
    "file": tarfile.REGTYPE,
    "directory": tarfile.DIRTYPE,
    "link": tarfile.SYMTYPE,
    "hardlink": tarfile.LNKTYPE,
}


def write_archive(tree: Tree, packs: Packs) -> Iterator[bytes]:
    """Frames the gzip itself, since zlib is ten times slower to fail at a block than to pass it through."""
    compressor, checksum, size = zlib.compressobj(1, wbits=_RAW), 0, 0
    yield _GZIP_HEADER
    for piece in _tar(tree, packs):
        checksum, size = zlib.crc32(piece, checksum), size + len(piece)
        if _is_dense(piece):
            plain = zlib.compressobj(0, wbits=_RAW)
            yield compressor.flush(zlib.Z_FULL_FLUSH)  # what it writes next will not refer back
            yield plain.compress(piece) + plain.flush(zlib.Z_SYNC_FLUSH)
        else:
            yield compressor.compress(piece)
    yield compressor.flush() + struct.pack("<II", checksum, size % 2**32)


def _is_dense(piece: bytes) -> bool:
    """Whether it is large and, by a sample from its middle, compressed already."""
    if len(piece) < 8 * _SAMPLE:
        return False
    middle = len(piece) // 2
    return len(zlib.compress(piece[middle : middle + _SAMPLE], 1)) > 0.95 * _SAMPLE


def _tar(tree: Tree, packs: Packs) -> Iterator[bytes]:
    paths = tree.archive_order()
    data = packs.read((chunk for path in paths for chunk in tree.entries[path].chunks), may_stall=True)
    for path in paths:
        entry, content = tree.entries[path], tree.content(path)
        member = tarfile.TarInfo(path)
        member.type, member.linkname, member.mode = _TYPES[entry.kind], entry.target, content.mode
        member.mtime, fraction = divmod(content.mtime_ns, 10**9)
        extended = {"mtime": f"{Decimal(content.mtime_ns).scaleb(-9):f}"} if fraction else {}
        member.size = sum(chunk.length for chunk in entry.chunks)
        regions = b""
        if member.size < entry.size:  # GNU's sparse format 1.0: a map of the regions comes before their data
            spans = [*((chunk.position, chunk.length) for chunk in entry.chunks), (entry.size, 0)]
            regions = "".join([f"{len(spans)}\n", *(f"{at}\n{length}\n" for at, length in spans)]).encode()
            regions += bytes(-len(regions) % tarfile.BLOCKSIZE)
            member.name, member.size = "GNUSparseFile.0/data", member.size + len(regions)
            sparse = {"major": "1", "minor": "0", "name": path, "realsize": str(entry.size)}
            extended |= {f"GNU.sparse.{name}": value for name, value in sparse.items()}
        member.pax_headers = extended
        yield member.tobuf(tarfile.PAX_FORMAT) + regions
        for _ in entry.chunks:
            yield next(data)
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


class _Metered(gzip.GzipFile):
    """Inflates only as much as it is allowed, since tarfile reads a header of any size into memory."""

    allowed = MAX_HEADER

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= self.allowed:
            raise BadRequest(f"A header in the archive is longer than {MAX_HEADER:,} bytes")
        self.allowed -= size
        return super().read(size)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_SET and not -tarfile.BLOCKSIZE <= offset - self.tell() <= self.allowed:
            raise tarfile.ReadError("a member's size does not match its data")
        return super().seek(offset, whence)


def read_archive(file: IO[bytes], writer: SnapshotWriter, limit: int) -> Entries:
    """Links may point anywhere, since they are only text; nothing may be placed through one."""
    try:
        with _Metered(fileobj=file, mode="rb") as source, tarfile.open(fileobj=source, mode="r:") as tar:
            entries = _read_members(tar, source, writer, SizeCheck(limit))
            # tarfile takes a broken header for the end, and gzip checks its sum only at the real end.
            source.allowed = 2 << 20
            if source.read(1 << 20).strip(b"\0") or source.read(1):
                raise tarfile.ReadError("it has data after its last readable member")
            return entries
    except (
        tarfile.TarError,
        gzip.BadGzipFile,
        zlib.error,
        EOFError,
        ValueError,
        IndexError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise BadRequest(f"The body is not a valid tar.gz archive: {error}") from None


def _read_members(
    tar: tarfile.TarFile, source: _Metered, writer: SnapshotWriter, check: SizeCheck
) -> Entries:
    entries: Entries = {}
    names: Counter[str] = Counter()
    expected = MAX_PATH_TEXT  # how far the archive may inflate, given what it has held so far
    while member := tar.next():
        checkpoint()
        # tarfile would keep every member, and copy every global header into each.
        tar.members, tar.pax_headers = [], {}  # type: ignore[attr-defined]
        check.add_path(member.name, member.linkname)
        path = clean(member.name)
        source.allowed = member.size + BLOCK
        entry = _entry(tar, member, entries, writer, check)
        source.allowed = MAX_HEADER
        expected += 4096 + (sum(chunk.length for chunk in entry.chunks) if entry else 0)
        if source.tell() > expected:
            raise TooLarge("The archive's headers are far larger than its files need")
        if (
            not entry
            or (entry.kind == "directory" and not path)
            or entry == FileEntry("hardlink", target=path)
        ):
            continue
        if not path or entries.get(path, entry).kind != entry.kind:
            raise BadRequest(f"The archive has {shown(member.name)} as two kinds of thing")
        if entry.kind == "hardlink":
            names[entry.target] += 1
            if names[entry.target] > MAX_HARD_LINKS:
                raise TooLarge(f"A file in the archive has over {MAX_HARD_LINKS:,} hard links")
        add_folders(entries, path, check)
        entries[path] = entry
    return entries


def _entry(
    tar: tarfile.TarFile, member: tarfile.TarInfo, entries: Entries, writer: SnapshotWriter, check: SizeCheck
) -> FileEntry | None:
    """None for a FIFO or a device, which snapshots leave out."""
    seconds = Decimal(member.pax_headers.get("mtime", member.mtime))
    mtime_ns = int(min(max(seconds, Decimal(0)), Decimal(LATEST_TIME)).scaleb(9))
    mode = safe_mode(member.mode, member.isdir())
    if member.isdir():
        return FileEntry("directory", mode, mtime_ns)
    if member.issym():
        if not 0 < len(os.fsencode(member.linkname)) < 4096 or "\0" in member.linkname:
            raise BadRequest(f"The link {shown(member.name)} has no valid target")
        return FileEntry("link", 0o777, mtime_ns, target=member.linkname)
    if member.islnk():
        target = clean(member.linkname)
        original = entries.get(target)
        if not original or original.kind == "directory":
            raise BadRequest(f"The hard link {shown(member.name)} names no earlier file of the archive")
        return FileEntry("hardlink", target=target) if original.kind == "file" else original
    if member.isreg():
        if not 0 <= member.size <= MAX_SPARSE_SIZE:
            raise TooLarge(f"{shown(member.name)} is larger than {MAX_SPARSE_SIZE:,} bytes")
        chunks = writer.add_file(_blocks(tar, member), check, clean(member.name), member.size)
        return FileEntry("file", mode, mtime_ns, member.size, "", chunks)
    return None


def _blocks(tar: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[tuple[int, bytes]]:
    content = tar.extractfile(member)
    assert content
    regions: list[tuple[int, int]] = member.sparse or [(0, member.size)]  # type: ignore[assignment]
    done = 0
    for start, length in regions:
        if length > 0:
            for position in range(max(done, start // BLOCK * BLOCK), min(start + length, member.size), BLOCK):
                content.seek(position)
                yield position, content.read(BLOCK)
                done = position + BLOCK
