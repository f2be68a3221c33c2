"""Pictures are checked as they arrive, and decoded alike for every model."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from duplex import InputError, decode_picture
from duplex.stage.pictures import read_picture
from tests.support.pictures import colour_of, painted, saved

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8))


def claiming(width, height):
    """A small PNG whose header has another size."""
    png = painted(kind="PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def jpeg_claiming(width, height, **options):
    size = struct.pack(">HH", NOISE.height, NOISE.width)
    return saved(NOISE, **options).replace(size, struct.pack(">HH", height, width), 1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_each_format_is_named_by_its_content_and_decodes_to_rgb(kind):
    part = read_picture(painted("blue", kind=kind))
    picture = decode_picture(part)
    assert (part.media_type, picture.mode) == (f"image/{kind.lower()}", "RGB")
    assert picture.size == (part.width, part.height) == (64, 48)
    assert picture.getpixel((5, 5))[2] > 240


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_upright_however_it_was_taken_and_no_model_turns_it_again(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    picture = decode_picture(part := read_picture(file := saved(NOISE, exif=exif)))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert picture.size == (part.width, part.height) == upright.size
    assert picture.tobytes() == upright.tobytes()
    assert not picture.getexif()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_odd_or_damaged_metadata_do_not_cost_the_picture(kind):
    sideways, resolution_as_text = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (sideways, resolution_as_text))
    odd = b"II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    for exif, size in (odd, (96, 128)), (b"not a TIFF header", (128, 96)):
        part = read_picture(saved(NOISE, kind, exif=b"Exif\0\0" + exif))
        assert decode_picture(part).size == (part.width, part.height) == size


def test_a_phones_photo_of_24_megapixels_is_read_at_half_size():
    part = read_picture(saved(Image.new("L", (5713, 4284))))
    assert decode_picture(part).size == (part.width, part.height) == (2857, 2142)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "MPO"])
def test_of_several_frames_the_first_is_shown(kind):
    blue, red = (Image.new("RGB", (8, 8), colour) for colour in ("blue", "red"))
    assert colour_of(read_picture(saved(blue, kind, save_all=True, append_images=[red]))) == "blue"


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
        (painted() + bytes(15 << 20), "15728640 bytes"),
        (jpeg_claiming(8200, 6150), "8200 by 6150"),
        (jpeg_claiming(5712, 4284, progressive=True), "baseline JPEG"),
    ],
    ids=range(10),
)
def test_a_bad_picture_is_refused_with_its_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        read_picture(data)
