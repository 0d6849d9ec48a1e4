"""Cuts a file into chunks, and compresses them.

The content decides where the cuts fall (FastCDC), so an insertion changes only the chunks around it.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import zstandard
from pyfastcdc import FastCDC

from delphi_agent.capacity.file_work import checkpoint
from delphi_agent.errors import Unavailable
from delphi_agent.workspace.tree import BLOCK, Chunk

# A chunk has about 100 KB. With other values here, an edited file would share little with its past.
MIN_CHUNK, MAX_CHUNK = 64 << 10, 256 << 10
MIN_COMPRESSED = 512  # a smaller chunk gains too little to be worth the time

Blocks = Iterable[tuple[int, bytes]]  # the position and data of each part of a file that is not a hole


def digest_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def cut(blocks: Blocks, earlier: Sequence[Chunk]) -> Iterator[Chunk | tuple[int, memoryview]]:
    """Yields the chunks of `earlier` for as long as the file matches them, then positions with new data.

    So an unchanged file keeps its chunks, even if format 1 cut it in other places.
    """
    start, pending, matched = 0, bytearray(), 0
    for position, data in chain(blocks, [(-1, b"")]):
        at_end = position != start + len(pending)  # of the file, or of the data before a hole
        if at_end or len(pending) > 3 * BLOCK:
            rest = memoryview(pending)
            # Until the end, keep enough in hand for the longest chunk of either format.
            while len(rest) > (0 if at_end else BLOCK):
                checkpoint()
                if matched < len(earlier) and _comes_next(earlier, matched, start, rest):
                    yield earlier[matched]
                    length, matched = earlier[matched].length, matched + 1
                else:
                    length, earlier = _first_cut(rest), ()
                    yield start, rest[:length]
                start, rest = start + length, rest[length:]
            start, pending = position if at_end else start, bytearray(rest)
        pending += data


def _comes_next(chunks: Sequence[Chunk], index: int, position: int, data: memoryview) -> bool:
    chunk = chunks[index]
    was_last = index + 1 == len(chunks) or chunks[index + 1].position != chunk.end
    # Where the data used to end is no place for a cut, once more has been appended.
    fits = chunk.length == len(data) if was_last else chunk.length <= len(data)
    return chunk.position == position and fits and digest_of(data[: chunk.length]) == chunk.digest


def _first_cut(data: memoryview) -> int:
    if len(data) <= MIN_CHUNK:
        return len(data)
    return next(FastCDC(MIN_CHUNK, min_size=MIN_CHUNK, max_size=MAX_CHUNK).cut_buf(data)).length


def compress(data: bytes | memoryview, compressor: zstandard.ZstdCompressor) -> bytes | memoryview:
    """The data itself, unless compression makes it shorter."""
    if len(data) < MIN_COMPRESSED:
        return data
    compressed = compressor.compress(data)
    return compressed if len(compressed) < len(data) else data


def decompress(chunk: Chunk, stored: bytes, decompressor: zstandard.ZstdDecompressor) -> bytes:
    """The chunk's data, checked against its digest."""
    data = stored
    if chunk.stored < chunk.length:
        try:
            # The library allocates whatever size the frame claims, so the claim is checked first.
            is_right_size = zstandard.frame_content_size(stored) == chunk.length
            data = decompressor.decompress(stored) if is_right_size else b""
        except zstandard.ZstdError:
            data = b""
    if digest_of(data) != chunk.digest:
        raise damaged(chunk.pack)
    return data


def damaged(pack: str) -> Unavailable:
    return Unavailable(f"The stored object {pack} is damaged")
