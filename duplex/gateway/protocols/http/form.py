"""The form of a request for a transcription is read, and its fields are checked."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, BinaryIO, Literal

import msgspec
from msgspec import Meta
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from duplex.config.schema import HttpConfig, Keyword
from duplex.gateway.protocols.http import segmenter
from duplex.gateway.protocols.http.exchange import Exchange
from duplex.gateway.protocols.http.transcript import TextFormat
from duplex.session.events import RefusedError

_UPLOAD_TIMEOUT_S = 900
_MAX_FIELDS = 1100  # each keyword is one
_MAX_FIELD_BYTES = 32 << 10
_LISTS = ("keywords", "languages", "timestamp_granularities")
_NO_SPEAKERS = "this server does not tell speakers apart (diarization)"
# By a field's name, and its value or None for any.
_UNSUPPORTED = {
    ("timestamp_granularities", "word"): "there are no word timestamps; ask for segment",
    ("include", "logprobs"): "there are no logprobs; verbose_json has each segment's avg_logprob",
    ("response_format", "diarized_json"): _NO_SPEAKERS,
    ("known_speaker_names", None): _NO_SPEAKERS,
    ("known_speaker_references", None): _NO_SPEAKERS,
}


class Fields(msgspec.Struct):
    """`Fields` are those of the form besides its file. Any others are ignored."""

    model: str = ""
    language: str = ""
    languages: tuple[str, ...] = ()
    prompt: str = ""
    keywords: Annotated[tuple[Keyword, ...], Meta(max_length=1000)] = ()
    response_format: TextFormat = "json"
    stream: bool = False
    timestamp_granularities: tuple[Literal["segment"], ...] = ()
    threshold: Annotated[float, Meta(ge=0, le=1)] = msgspec.field(
        default=segmenter.THRESHOLD, name="chunking_strategy[threshold]"
    )
    pre_roll_ms: Annotated[int, Meta(ge=0, le=5000)] = msgspec.field(
        default=segmenter.PRE_ROLL_MS, name="chunking_strategy[prefix_padding_ms]"
    )
    pause_ms: Annotated[int, Meta(ge=0, le=5000)] = msgspec.field(
        default=segmenter.PAUSE_MS, name="chunking_strategy[silence_duration_ms]"
    )

    def __post_init__(self) -> None:
        if self.stream and self.response_format not in ("json", "text"):
            raise ValueError("stream gives only text, so response_format must be json or text")


@asynccontextmanager
async def read_form(
    exchange: Exchange, limits: HttpConfig
) -> AsyncIterator[tuple[Fields, BinaryIO]]:
    """Give the fields and the file, which has no name on disk. Raises `RefusedError`."""
    headers = exchange.request.headers
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RefusedError("invalid_value", "the body must be multipart/form-data, with a file")
    body = exchange.body(limits.max_upload_mb << 20, _UPLOAD_TIMEOUT_S)
    parser = MultiPartParser(
        headers, body, max_files=1, max_fields=_MAX_FIELDS, max_part_size=_MAX_FIELD_BYTES
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        is_long = "maximum size" in error.message
        cause = "the prompt or another field is too long, or file has no filename. " * is_long
        raise RefusedError("invalid_value", f"{cause}{error.message}") from None
    try:
        if not isinstance(file := form.get("file"), UploadFile):
            raise RefusedError("invalid_value", "the form needs a file, in the field named file")
        yield _check(form), file.file
    finally:
        await form.close()


def _check(form: FormData) -> Fields:
    given: dict[str, object] = {}
    lists: dict[str, list[str]] = {name: [] for name in _LISTS}
    for key, value in form.multi_items():
        if not (value and isinstance(value, str)):
            continue
        name = key.removesuffix("[]")
        if cause := _UNSUPPORTED.get((name, value)) or _UNSUPPORTED.get((name, None)):
            raise RefusedError("unsupported_parameter", f"{name}: {cause}")
        if name in lists:
            lists[name].append(value)
        else:
            given[name] = value
    try:
        return msgspec.convert(given | lists, Fields, strict=False)
    except msgspec.ValidationError as error:
        raise RefusedError("invalid_value", str(error)[-500:]) from None
