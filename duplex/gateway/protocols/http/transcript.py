"""A file's transcript is written as JSON, as plain text or as subtitles."""

import html
import math
import zlib
from collections import Counter
from typing import Literal, NamedTuple

import msgspec
from starlette.responses import PlainTextResponse, Response

from duplex.stage.payloads import Transcript

TextFormat = Literal["json", "text", "verbose_json", "srt", "vtt"]

_WITHOUT_SPACES = ("zh", "ja", "yue")
_MIN_CONFIDENCE = 1e-9  # JSON has no infinity for the logarithm of 0


class Segment(NamedTuple):
    """A `Segment` is what was said between two times."""

    start_s: float
    end_s: float
    heard: Transcript


class FileTranscript:
    """A `FileTranscript` gathers the segments of one file."""

    def __init__(self) -> None:
        self._segments: list[Segment] = []
        self._deltas: list[str] = []

    def add(self, segment: Segment) -> str:
        """Return what the segment adds to the text."""
        is_joined = not self._segments or segment.heard.language in _WITHOUT_SPACES
        self._segments.append(segment)
        self._deltas.append(segment.heard.text if is_joined else f" {segment.heard.text}")
        return self._deltas[-1]

    def summary(self) -> dict[str, object]:
        languages = [{"code": code} for code in self._languages()]
        return {"text": "".join(self._deltas), "languages": languages}

    def response(self, text_format: TextFormat, duration_s: float, language: str) -> Response:
        """`language` is the one to report if the recogniser has named none."""
        text, usage = "".join(self._deltas), {"type": "duration", "seconds": math.ceil(duration_s)}
        match text_format:
            case "text":
                return PlainTextResponse(f"{text}\n")
            case "srt":
                cues = (
                    f"{number}\n{_span(each, ',')}\n{each.heard.text.replace('-->', '->')}\n\n"
                    for number, each in enumerate(self._segments, 1)
                )
                return PlainTextResponse("".join(cues))
            case "vtt":
                cues = (
                    f"{_span(each, '.')}\n{html.escape(each.heard.text, quote=False)}\n\n"
                    for each in self._segments
                )
                return Response(f"WEBVTT\n\n{''.join(cues)}", media_type="text/vtt")
            case "json":
                body = self.summary()
            case "verbose_json":
                body = {
                    "task": "transcribe",
                    "language": next(iter(self._languages()), language),
                    "duration": round(duration_s, 3),
                    "text": text,
                    "segments": [*map(self._describe, range(len(self._segments)))],
                }
        return Response(msgspec.json.encode(body | {"usage": usage}), media_type="application/json")

    def _languages(self) -> list[str]:
        """The one that is spoken for longest is first."""
        spoken = Counter[str]()
        for start_s, end_s, heard in self._segments:
            if heard.language:
                spoken[heard.language] += round(1000 * (end_s - start_s))
        return [code for code, _ in spoken.most_common()]

    def _describe(self, index: int) -> dict[str, object]:
        start_s, end_s, heard = self._segments[index]
        written = heard.text.encode()
        return {
            "id": index,
            "seek": round(100 * start_s),
            "start": round(start_s, 3),
            "end": round(end_s, 3),
            "text": self._deltas[index],
            "tokens": [],
            "temperature": 0.0,
            "avg_logprob": math.log(max(heard.confidence, _MIN_CONFIDENCE)),
            "compression_ratio": len(written) / len(zlib.compress(written)),
            "no_speech_prob": heard.no_speech,
        }


def _span(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, ms = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{ms:03}"

    return f"{clock(segment.start_s)} --> {clock(segment.end_s)}"
