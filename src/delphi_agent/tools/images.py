"""Makes an image fit to send to a model. A provider that refuses one would refuse the whole session."""

import asyncio
import base64
import io
import re
import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from delphi_agent.capacity.budget import current_tenant
from delphi_agent.capacity.file_work import checkpoint, in_thread
from delphi_agent.llm.messages import Image

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_IMAGE_BYTES = 32 << 20
MAX_PIXELS = 50_000_000
LARGE_PIXELS = 1_000_000  # decoding more takes much memory: up to 200 MB
BASE64_PIECE = 128 << 10
MAX_SIDE = 2000
MAX_SENT_BYTES = (4608 << 10) * 3 // 4  # 4.5 MB as base64

_SIGNATURE = re.compile(
    rb"(?P<jpeg>\xff\xd8\xff)|(?P<png>\x89PNG\r\n\x1a\n)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)"
    rb"|(?P<bmp>BM.{12}[\x0c-\x7c]\0\0\0)",
    re.DOTALL,
)
_ORIENTATION = 0x0112
# A tenant's images take turns, so that they leave threads for its other file work.
_turns: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock] = WeakValueDictionary()


def image_format(data: bytes) -> str | None:
    """The format that the first 18 bytes announce, if it is one that we read."""
    found = _SIGNATURE.match(data)
    return found.lastgroup if found else None


async def load_image(read: Callable[[], bytes]) -> Image:
    """Raises ValueError with the cause. `read` is called in its turn, so waiting images take no memory."""
    async with _turns.setdefault((asyncio.get_running_loop(), current_tenant.get()), asyncio.Lock()):
        return await in_thread(lambda: fit_image(read()))


def decode_base64(text: str) -> bytes:
    """Ignores white space, and raises ValueError. It works in pieces, to let other threads run between."""
    data, rest = bytearray(), ""
    for start in range(0, len(text), BASE64_PIECE):
        checkpoint()
        piece = rest + "".join(text[start : start + BASE64_PIECE].split())
        whole = len(piece) - len(piece) % 4
        data += base64.b64decode(piece[:whole], validate=True)
        rest = piece[whole:]
    return bytes(data + base64.b64decode(rest, validate=True))


def fit_image(data: bytes) -> Image:
    """Checks an image, and shrinks or converts it if need be."""
    kind = image_format(data)
    if not kind:
        raise ValueError("it is not a JPEG, PNG, GIF, WebP or BMP image")
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"the image is larger than {MAX_IMAGE_BYTES >> 20} MiB")
    picture, as_is = _decode(data, kind)
    if not as_is:
        kind, data = next(found for found in _encodings(picture, kind) if len(found[1]) <= MAX_SENT_BYTES)
    return Image(media_type=f"image/{kind}", data=base64.b64encode(data).decode())


def _decode(data: bytes, kind: str) -> tuple["Picture", bool]:
    """The first frame, upright and within the size limit, and whether the original can be sent instead."""
    from PIL import Image as Pillow
    from PIL import ImageOps

    try:
        picture: Picture = Pillow.open(io.BytesIO(data), formats=[kind])
        if picture.width * picture.height > MAX_PIXELS:
            raise Pillow.DecompressionBombError
        as_is = (
            kind != "bmp"
            and len(data) <= MAX_SENT_BYTES
            and max(picture.size) <= MAX_SIDE
            and not getattr(picture, "is_animated", False)
            and picture.getexif().get(_ORIENTATION, 1) == 1
        )
        picture.draft("RGB", (MAX_SIDE, MAX_SIDE))
        checkpoint(long=picture.width * picture.height > LARGE_PIXELS)
        picture.load()
        if picture.mode == "I;16":  # converting would clip 16 bits to white
            picture = picture.point(lambda value: value / 257)
        mode = "RGBA" if picture.has_transparency_data else "RGB"
        picture = picture if picture.mode == mode else picture.convert(mode)
        picture.thumbnail((MAX_SIDE, MAX_SIDE))
        ImageOps.exif_transpose(picture, in_place=True)
    except Pillow.DecompressionBombError:
        raise ValueError(f"the image has more than {MAX_PIXELS // 10**6} million pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error):
        raise ValueError(f"the {kind.upper()} image is damaged or cut short") from None
    return picture, as_is


def _encodings(picture: "Picture", kind: str) -> Iterator[tuple[str, bytes]]:
    """Ever smaller encodings. PNG comes first, to keep text and lines sharp, except for photographs."""
    from PIL import Image as Pillow

    picture.info.clear()  # metadata could be of any size
    if kind != "jpeg":
        yield "png", _save(picture, "png", compress_level=3)
    flat = Pillow.new("RGB", picture.size, "white")
    flat.paste(picture, mask=picture if picture.mode == "RGBA" else None)
    for quality in (85, 60, 30):
        yield "jpeg", _save(flat, "jpeg", quality=quality)


def _save(picture: "Picture", kind: str, **options: int) -> bytes:
    checkpoint()
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()
