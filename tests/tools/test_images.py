import asyncio
import base64
import io
import random
import struct
import threading
import zlib

import pytest
from PIL import Image

from delphi_agent.agent.tools import ToolError
from delphi_agent.tools import images
from delphi_agent.tools.files import READ, WRITE
from delphi_agent.tools.images import fit_image
from tests.support.toolbench import open_bench, put


def saved(picture, kind, **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def red(kind, size=(40, 20), **options):
    return saved(Image.new("RGB", size, "red"), kind, **options)


def opened(image):
    picture = Image.open(io.BytesIO(base64.b64decode(image.data)))
    assert picture.get_format_mimetype() == image.media_type
    return picture


@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp"])
def test_a_small_image_is_sent_as_it_is(kind):
    image = fit_image(red(kind))
    assert (image.media_type, base64.b64decode(image.data)) == (f"image/{kind}", red(kind))


def test_bitmaps_and_animations_become_png():
    animated = red("gif", save_all=True, append_images=[Image.new("RGB", (40, 20), "blue")])
    for data in (red("bmp"), animated):
        picture = opened(fit_image(data))
        assert (picture.format, picture.getpixel((0, 0))[:3]) == ("PNG", (255, 0, 0))


@pytest.mark.parametrize("kind", ["png", "jpeg"])
def test_a_large_image_is_shrunk(kind):
    picture = opened(fit_image(red(kind, (4000, 100))))
    assert (picture.format.lower(), picture.size) == (kind, (2000, 50))


def test_a_heavy_image_is_compressed():
    noise = Image.frombytes("RGB", (1300, 1300), random.Random(1).randbytes(1300 * 1300 * 3))
    image = fit_image(saved(noise, "png", compress_level=0))
    assert len(image.data) <= 4.5 * 1024 * 1024
    assert opened(image).size == (1300, 1300)


def test_a_photograph_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert opened(fit_image(red("jpeg", exif=exif))).size == (20, 40)


def test_sixteen_bit_grey_keeps_its_tone():
    grey = saved(Image.new("I;16", (2100, 10), 257 * 100), "png")
    assert opened(fit_image(grey)).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("side", [8000, 60_000])
def test_a_bomb_is_refused(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    png = red("png")
    with pytest.raises(ValueError, match="more than 50 million pixels"):
        fit_image(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp", "bmp"])
def test_damage_gives_a_value_error_or_a_sound_image(kind):
    rng, whole = random.Random(1), red(kind)
    with pytest.raises(ValueError, match="damaged or cut short"):
        fit_image(whole[: len(whole) // 2])
    for _ in range(100):
        data = bytearray(whole)
        data[rng.randrange(min(len(data), 200))] = rng.randrange(8)
        try:
            image = fit_image(bytes(data))
        except ValueError:
            continue
        opened(image).load()


def test_other_formats_are_refused():
    with pytest.raises(ValueError, match="not a JPEG, PNG"):
        fit_image(red("tiff"))


async def test_read_shows_images_by_their_content(tmp_path):
    async with open_bench(tmp_path) as bench:
        put(bench.root / "chart.txt", red("png"))
        put(bench.root / "cut.png", red("png")[:30])
        assert (await bench.call(READ, path="chart.txt")).images == [fit_image(red("png"))]
        with pytest.raises(ToolError, match="cannot be shown: the PNG image is damaged"):
            await bench.call(READ, path="cut.png")
        bench.context.images = False
        output = await bench.call(READ, path="chart.txt")
        assert output.images == []
        assert "cannot see images" in output.text


async def test_waiting_images_hold_up_no_other_tool_and_take_turns(tmp_path, monkeypatch):
    go, threads, decode = threading.Event(), set(), images._decode

    def slow_decode(*args):
        threads.add(threading.get_ident())
        go.wait(20)
        return decode(*args)

    monkeypatch.setattr(images, "_decode", slow_decode)
    async with open_bench(tmp_path) as bench:
        put(bench.root / "a.png", red("png"))
        reads = asyncio.gather(*(bench.call(READ, path="a.png") for _ in range(80)))
        try:
            async with asyncio.timeout(10):
                while not threads:
                    await asyncio.sleep(0.01)
                await bench.call(WRITE, path="b", content="text")
                assert await bench.text(READ, path="b") == "text"
                assert len(threads) == 1
        finally:
            go.set()
        assert [len(output.images) for output in await reads] == [1] * 80


def test_base64_is_decoded_across_pieces_and_white_space():
    data = bytes(range(256)) * 2000 + b"x"
    assert images.decode_base64(" " + base64.encodebytes(data).decode()) == data
    for bad in ("QQ", "QQ=?", "QQ==字"):
        with pytest.raises(ValueError, match=r"padding|base64|ASCII"):
            images.decode_base64(bad)
