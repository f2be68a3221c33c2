"""A message with speech or pictures is written as a list of content parts."""

import base64
import io
import threading
from typing import Any

from cachetools import LRUCache, cached
from PIL import Image

from duplex.stage.payloads import LISTEN_RATE_HZ, AudioPart, ImagePart, Message, Part
from duplex.stage.pictures import read_picture
from duplex_stages.endpoint.wav import wav_file
from duplex_stages.llm.chat.media import fitted, padded

_KEPT_BYTES = 64 << 20
_JPEG_QUALITY = 88


def content_of(message: Message, max_side: int) -> str | list[dict[str, Any]]:
    if all(isinstance(part, str) for part in message.parts):
        return message.text
    return [_written(part, max_side) for part in message.parts]


def probe_question(*, hears: bool, sees: bool) -> Message:
    """It has each kind of part that calls will have, so a model that lacks a sense is found out."""
    Image.new("RGB", (64, 64), "grey").save(file := io.BytesIO(), "JPEG")
    picture, silence = read_picture(file.getvalue()), AudioPart.of(bytes(LISTEN_RATE_HZ))
    return Message.of("user", [*[picture] * sees, *[silence] * hears, "Hello."])


def _written(part: Part, max_side: int) -> dict[str, Any]:
    match part:
        case AudioPart():
            data = base64.b64encode(wav_file(padded(part))).decode()
            return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
        case ImagePart(detail=detail):
            asked = {} if detail == "auto" else {"detail": detail}
            return {"type": "image_url", "image_url": {"url": _data_uri(part, max_side), **asked}}
    return {"type": "text", "text": part}


@cached(
    LRUCache(_KEPT_BYTES, getsizeof=len),
    key=lambda image, max_side: (image.digest, image.detail, max_side),
    lock=threading.Lock(),
)
def _data_uri(image: ImagePart, max_side: int) -> str:
    """Every server reads JPEG. A new file is upright, and does not say where it was taken."""
    fitted(image, max_side).save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
