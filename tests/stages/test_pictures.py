"""Pictures are checked as they arrive, and decoded alike for every model."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from duplex import InputError, decode_picture
from duplex.stage.pictures import read_picture
from tests.support.pictures import painted, saved

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8))


def claiming(width, height):
    """A small PNG whose header has another size."""
    png = painted(kind="PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_each_format_is_named_by_its_content_and_decodes_to_rgb(kind):
    part = read_picture(painted("blue", kind=kind))
    picture = decode_picture(part)
    assert (part.media_type, picture.mode) == (f"image/{kind.lower()}", "RGB")
    assert picture.size == (part.width, part.height) == (64, 48)
    assert picture.getpixel((5, 5))[2] > 240


def test_a_photo_that_was_taken_sideways_is_upright():
    sideways, exif = Image.new("RGB", (64, 32), "blue"), Image.Exif()
    sideways.paste("red", (0, 0, 32, 32))
    exif[0x0112] = 6  # its left side is the top
    picture = decode_picture(part := read_picture(saved(sideways, exif=exif)))
    assert picture.size == (part.width, part.height) == (32, 64)
    assert picture.getpixel((16, 8))[0] > 240


@pytest.mark.parametrize(
    ("picture", "kind", "pixel"),
    [
        (Image.new("RGBA", (8, 8)), "PNG", (255, 255, 255)),
        (Image.new("I;16", (8, 8), 257 * 100), "PNG", (100, 100, 100)),
        (Image.new("CMYK", (8, 8), (0, 0, 0, 255)), "JPEG", (0, 0, 0)),
    ],
)
def test_other_modes_look_as_they_would_on_a_page(picture, kind, pixel):
    assert decode_picture(read_picture(saved(picture, kind))).getpixel((0, 0)) == pixel


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a JPEG"),
        (saved(NOISE, "BMP"), "not a JPEG"),
        (saved(NOISE)[:-2000], "cut short"),
        (saved(NOISE, "PNG")[:-2000], "cut short"),
        (claiming(5000, 5000), "5000 by 5000"),
        (claiming(60_000, 60_000), "16777216 pixels"),
        (claiming(2100, 100), "20 times"),
        (painted() + bytes(5 << 20), "5242880 bytes"),
    ],
    ids=range(8),
)
def test_a_bad_picture_is_refused_with_its_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        read_picture(data)
