"""Reads a tar.gz from someone who is not trusted, in one pass and with bounded memory.

`tarfile` would read a header or a sparse map of any size into memory, and is several times slower on small
files. This knows the ustar, GNU and pax formats, with GNU's four kinds of sparse file.
"""

import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import IO, Literal, NamedTuple

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.errors import BadRequest
from delphi_agent.workspace.paced import paced
from delphi_agent.workspace.tree import BLOCK, LATEST_TIME, check_holes

RECORD = 512  # a header has this size, and data is padded to it
MAX_HEADER = 1 << 16  # for all the extended headers of one member
MAX_PADDING = 1 << 20  # after the last member
# What a broken archive raises.
ERRORS = (ValueError, ArithmeticError, zlib.error)

Kind = Literal["file", "directory", "link", "hardlink", "other"]
_KINDS: dict[bytes, Kind] = {
    **dict.fromkeys([b"0", b"\0", b"7", b"S"], "file"),
    **dict.fromkeys([b"3", b"4", b"6"], "other"),  # devices and FIFOs
    b"1": "hardlink",
    b"2": "link",
    b"5": "directory",
}
# The name, mode, size, time, checksum, type, link target, magic and prefix.
_HEADER = struct.Struct("100s 8s 16x 12s 12s 8s c 100s 6s 82x 155s 12x")
_END = bytes(RECORD)


class Member(NamedTuple):
    name: str
    kind: Kind
    mode: int
    mtime_ns: int
    size: int
    target: str
    sparse_map: Sequence[int] | None  # the start and the length of each run of data, in turn


class TarReader:
    """Read each file's `data` to its end before asking for the next member."""

    def __init__(self, file: IO[bytes]) -> None:
        self._pieces = _gunzip(file)
        self._piece, self._offset = b"", 0
        self._stored = 0  # the bytes of data that the current member has in the archive
        self.position = 0

    def __iter__(self) -> Iterator[Member]:
        while (header := self._read_up_to(RECORD)) != _END and (header or not self.position):
            checkpoint()
            yield self._member(header)
        # Only the real end has gzip's checksum.
        if self._read_up_to(MAX_PADDING).strip(b"\0") or self._read_up_to(1):
            raise ValueError("it has data after its last readable member")

    def data(self, member: Member) -> Iterator[tuple[int, bytes]]:
        """The position and data of each piece of a file, in order."""
        for start, end in [(0, member.size)] if member.sparse_map is None else self._extents(member):
            for position in range(start, end, BLOCK):
                yield position, self._read(min(BLOCK, end - position))
        self._read(-self._stored % RECORD)

    def _extents(self, member: Member) -> Iterator[tuple[int, int]]:
        numbers, end, total = iter(member.sparse_map or ()), 0, 0
        for start, length in paced(zip(numbers, numbers, strict=True)):
            if length:
                if not end <= start < start + length <= member.size:
                    raise ValueError("a sparse file's map is out of order")
                end, total = start + length, total + length
                yield start, end
        if total != self._stored:
            raise ValueError("a sparse file's map does not match its data")

    def _member(self, header: bytes) -> Member:
        extended: dict[bytes, bytes] = {}
        allowed = MAX_HEADER
        while True:
            name, mode, size, mtime, type, target, magic, prefix = _fields(header)
            if type in _KINDS:
                break
            length = _number(size)
            allowed -= RECORD + length
            if length < 0 or allowed < 0:
                raise BadRequest(f"A header in the archive is longer than {MAX_HEADER:,} bytes")
            content = self._read(length + -length % RECORD)[:length]
            if type in (b"x", b"X"):
                _read_pax(content, extended)
            elif type in (b"L", b"K"):
                extended.setdefault(b"path" if type == b"L" else b"linkpath", _text(content))
            else:  # a global header, a volume's label, or the like
                return Member("", "other", 0, 0, 0, "", None)
            header = self._read(RECORD)

        name = _text(name)
        if prefix[0] and magic == b"ustar\0":
            name = _text(prefix) + b"/" + name
        name = extended.get(b"GNU.sparse.name") or extended.get(b"path", name)
        kind = "directory" if type == b"\0" and name.endswith(b"/") else _KINDS[type]
        if b"mtime" in extended:
            seconds = Decimal(extended[b"mtime"].decode())
            mtime_ns = int(min(max(seconds, Decimal(0)), Decimal(LATEST_TIME)).scaleb(9))
        else:
            mtime_ns = min(max(_number(mtime), 0), LATEST_TIME) * 10**9
        length, sparse_map = 0, None
        if kind == "file":
            length = self._stored = int(extended[b"size"]) if b"size" in extended else _number(size)
            if type == b"S":
                length, sparse_map = _number(header[483:495]), _bounded(self._gnu_map(header))
            elif real_size := extended.get(b"GNU.sparse.realsize") or extended.get(b"GNU.sparse.size"):
                length, sparse_map = int(real_size), _bounded(self._pax_map(extended))
        target = extended.get(b"linkpath") or _text(target)
        return Member(_decode(name), kind, _number(mode), mtime_ns, length, _decode(target), sparse_map)

    def _gnu_map(self, header: bytes) -> Iterator[int]:
        """It starts in the header, and goes on in the records that follow."""
        fields, goes_on = header[386:482], header[482]
        while True:
            yield from (_number(fields[at : at + 12]) for at in range(0, len(fields), 12))
            if not goes_on:
                return
            record = self._read(RECORD)
            fields, goes_on = record[:504], record[504]

    def _pax_map(self, extended: dict[bytes, bytes]) -> Iterator[int]:
        """Versions 0.0 and 0.1 have it in the header. In 1.0 it comes before the data, a number a line."""
        if b"GNU.sparse.map" in extended:
            yield from map(int, extended[b"GNU.sparse.map"].split(b","))
            return
        lines = self._lines()
        for _ in range(2 * int(next(lines))):
            yield int(next(lines))

    def _lines(self) -> Iterator[bytes]:
        unfinished = b""
        while len(unfinished) < 32:
            self._stored -= RECORD
            *lines, unfinished = (unfinished + self._read(RECORD)).split(b"\n")
            yield from lines
        raise ValueError("a sparse file's map is broken")

    def _read(self, size: int) -> bytes:
        data = self._read_up_to(size)
        if len(data) < size:
            raise ValueError("it is cut short")
        return data

    def _read_up_to(self, size: int) -> bytes:
        data = self._piece[self._offset : self._offset + size]
        self._offset += size
        if len(data) < size:
            parts = bytearray(data)
            while len(parts) < size and (piece := next(self._pieces, None)):
                self._piece, self._offset = piece, size - len(parts)
                parts += memoryview(piece)[: self._offset]
            data = bytes(parts)
        self.position += len(data)
        return data


def _gunzip(file: IO[bytes]) -> Iterator[bytes]:
    """A gzip file may be several, end to end, with zeros between them."""
    inflater = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    while stored := file.read(64 << 10):
        while stored := stored.lstrip(b"\0") if inflater.eof else stored:
            checkpoint()
            if inflater.eof:
                inflater = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
            if data := inflater.decompress(stored, BLOCK):
                yield data
            stored = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        checkpoint()
    if not inflater.eof:
        raise ValueError("it is cut short")


def _fields(header: bytes) -> tuple[bytes, ...]:
    if len(header) < RECORD:
        raise ValueError("it is cut short")
    name, mode, size, mtime, checksum, *rest = _HEADER.unpack(header)
    # The sum takes its own field as spaces. Some old programs took the bytes as signed.
    excess = sum(header) - sum(checksum) + 8 * ord(" ") - _number(checksum)
    if excess and excess != 256 * sum(byte > 127 for byte in header):
        raise ValueError("a header's checksum is wrong")
    return name, mode, size, mtime, *rest


def _read_pax(content: bytes, extended: dict[bytes, bytes]) -> None:
    """Each record is "<its length> <key>=<value>\\n"."""
    start = 0
    while start < len(content) and content[start]:
        space = content.index(b" ", start)
        end = start + int(content[start:space])
        if end <= space or content[end - 1 : end] != b"\n":
            raise ValueError("an extended header is broken")
        key, _, value = content[space + 1 : end - 1].partition(b"=")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):  # version 0.0 repeats these keys
            key = b"GNU.sparse.map"
            value = extended[key] + b"," + value if key in extended else value
        extended[key], start = value, end


def _bounded(numbers: Iterable[int]) -> Sequence[int]:
    sparse_map = array("q")
    for number in paced(numbers):
        sparse_map.append(number)
        check_holes(len(sparse_map) // 2 - 32)  # a map may end in empty runs
    return sparse_map


def _number(field: bytes) -> int:
    """Octal text, or binary if the first bit is set."""
    if field[0] < 0x80:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    return int.from_bytes(field, signed=True) if field[0] == 0xFF else int.from_bytes(field[1:])


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _decode(text: bytes) -> str:
    return text.decode(errors="surrogateescape")
