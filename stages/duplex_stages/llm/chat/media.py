"""Chat models are given pictures no larger than they need, and speech long enough to encode."""

from typing import Annotated

from msgspec import Meta
from PIL import Image

from duplex.stage.contract import ContextError
from duplex.stage.payloads import LISTEN_RATE_HZ, AudioPart, ImagePart
from duplex.stage.pictures import decode_picture

PictureSide = Annotated[int, Meta(ge=64, le=8192)]
MAX_SIDE = 1024
"""Most models charge by area, and a frame of 1920 by 1080 would take over three times as much."""
_LOW_DETAIL_SIDE = 512
# A model refuses less, and would then refuse every later prompt of the call too.
_MIN_SAMPLES = LISTEN_RATE_HZ // 5


def fitted(image: ImagePart, max_side: int) -> Image.Image:
    """Decode a picture, and shrink it if its longer side is over the limit."""
    side = min(max_side, _LOW_DETAIL_SIDE) if image.detail == "low" else max_side
    picture = decode_picture(image)
    picture.thumbnail((side, side))
    return picture


def padded(audio: AudioPart) -> bytes:
    return audio.data.ljust(2 * _MIN_SAMPLES, b"\0")


def fewer_pictures(message: str) -> ContextError:
    """Return the error that has a session leave out pictures, which are the first thing to go."""
    return ContextError(message, size=1, room=0)
