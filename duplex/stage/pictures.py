"""These functions check a picture as it arrives, and decode it for a model.

Both take milliseconds and release the GIL, so code on an event loop calls them in a thread.
"""

import io
from typing import Final

from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from duplex.stage.contract import InputError
from duplex.stage.payloads.messages import Detail, ImagePart, digest_of

MAX_PICTURE_BYTES = 15 << 20
MAX_PIXELS = 4096 * 4096
MAX_PHOTO_PIXELS = 8192 * 6144
"""Phones take photos of this size. A JPEG of over `MAX_PIXELS` is decoded at half its size."""
MAX_ASPECT = 20
"""Models scale a picture by its area, so a very thin one would become very many patches."""

_PIXEL_LIMITS = f"a picture may have {MAX_PIXELS} pixels, or {MAX_PHOTO_PIXELS} as a baseline JPEG"
_FORMATS: Final = ("JPEG", "PNG", "WEBP", "GIF")
_UPRIGHT_BY = {  # EXIF's orientations
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = [_UPRIGHT_BY[orientation] for orientation in (5, 6, 7, 8)]


def read_picture(data: bytes, detail: Detail = "auto") -> ImagePart:
    """Return a file as a part, once it is known to decode. Raises `InputError`."""
    if len(data) > MAX_PICTURE_BYTES:
        raise InputError(f"a picture may have {MAX_PICTURE_BYTES} bytes, not {len(data)}")
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as file:
            _check_size(file)
            width, height = (-(-side // _reduction(file)) for side in file.size)
            # A phone's photo with a depth map is read as MPO, which is a JPEG with more after it.
            media_type = "image/" + str(file.format).lower().replace("mpo", "jpeg")
            file.draft(None, (1, 1))  # a JPEG is then read to its end, but at an eighth of its size
            _upright_rgb(file)
            if _righting(file) in _SIDEWAYS:
                width, height = height, width
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{_PIXEL_LIMITS}, and this has more") from None
    except UnidentifiedImageError:
        raise InputError("the picture is not a JPEG, PNG, WebP or GIF file") from None
    except Exception:  # bad bytes raise almost anything in Pillow's decoders
        raise InputError("the picture is damaged or cut short") from None
    return ImagePart(data, digest_of(data), width, height, media_type, detail)


def decode_picture(image: ImagePart) -> Image.Image:
    """Return the picture in RGB, upright, on white, and without its metadata."""
    with Image.open(io.BytesIO(image.data), formats=_FORMATS) as file:
        file.draft(None, (file.width // _reduction(file), file.height // _reduction(file)))
        return _upright_rgb(file)


def _upright_rgb(file: Image.Image) -> Image.Image:
    file.load()
    picture = file if (righting := _righting(file)) is None else file.transpose(righting)
    if picture.mode == "I;16":  # a plain conversion would clip it to white
        picture = picture.point(lambda level: level / 257).convert("L")
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info = {}
    return picture


def _righting(file: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on any that is odd."""
    try:
        return _UPRIGHT_BY.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata do the pixels no harm
        return None


def _reduction(file: Image.Image) -> int:
    return 2 if file.width * file.height > MAX_PIXELS else 1


def _check_size(file: Image.Image) -> None:
    width, height = file.size
    # At any scale, a progressive JPEG takes the memory of its full size.
    is_photo = isinstance(file, JpegImagePlugin.JpegImageFile) and "progressive" not in file.info
    if width * height > (MAX_PHOTO_PIXELS if is_photo else MAX_PIXELS):
        raise InputError(f"{_PIXEL_LIMITS}, and this is {width} by {height}")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise InputError(
            f"a picture's long side may be {MAX_ASPECT} times its short one, "
            f"and this is {width} by {height}"
        )
