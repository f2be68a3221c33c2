"""These functions check a picture as it arrives, and decode it for a model.

Both take milliseconds and release the GIL, so code on an event loop calls them in a thread.
"""

import io
from typing import Final

from PIL import Image, ImageOps, UnidentifiedImageError

from duplex.stage.contract import InputError
from duplex.stage.payloads import Detail, ImagePart, digest_of

MAX_PICTURE_BYTES = 5 << 20
MAX_PIXELS = 4096 * 4096
MAX_ASPECT = 20
"""Models scale a picture by its area, so a very thin one would become very many patches."""

_FORMATS: Final = ("JPEG", "PNG", "WEBP", "GIF")
_ORIENTATION_TAG = 0x0112
_SIDEWAYS = (5, 6, 7, 8)


def read_picture(data: bytes, detail: Detail = "auto") -> ImagePart:
    """Return a file as a part, once it is known to decode. Raises `InputError`."""
    if len(data) > MAX_PICTURE_BYTES:
        raise InputError(f"a picture may have {MAX_PICTURE_BYTES} bytes, not {len(data)}")
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as file:
            width, height = file.size
            _check_size(width, height)
            # A phone's photo with a depth map is read as MPO, which is a JPEG with more after it.
            media_type = "image/" + str(file.format).lower().replace("mpo", "jpeg")
            if file.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS:
                width, height = height, width
            file.draft(None, (1, 1))  # a JPEG is then read to its end, but at an eighth of its size
            _upright_rgb(file)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"a picture may have {MAX_PIXELS} pixels, and this has more") from None
    except UnidentifiedImageError:
        raise InputError("the picture is not a JPEG, PNG, WebP or GIF file") from None
    except Exception:  # bad bytes raise almost anything in Pillow's decoders
        raise InputError("the picture is damaged or cut short") from None
    return ImagePart(data, digest_of(data), width, height, media_type, detail)


def decode_picture(image: ImagePart) -> Image.Image:
    """Return the picture in RGB, upright, and with white behind whatever is transparent."""
    with Image.open(io.BytesIO(image.data), formats=_FORMATS) as file:
        return _upright_rgb(file)


def _upright_rgb(file: Image.Image) -> Image.Image:
    picture = ImageOps.exif_transpose(file)
    if picture.mode == "I;16":  # a plain conversion would clip it to white
        picture = picture.point(lambda level: level / 257).convert("L")
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"a picture may have {MAX_PIXELS} pixels, not {width} by {height}")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise InputError(
            f"a picture's long side may be {MAX_ASPECT} times its short one, "
            f"and this is {width} by {height}"
        )
