"""The page shows and plays a call in one HTML file, which asks nothing of the network."""

import base64
import hashlib
import io
import json
from importlib import resources
from string import Template

import numpy as np
from msgspec.structs import astuple

from duplex.recording.encoding import Fields
from duplex.recording.reader import Recording
from duplex.recording.views import printout
from duplex.recording.views.mixdown import RATE_HZ, Stereo, sound_file
from duplex.recording.views.timeline import Entry, Timeline
from duplex.stage.contract import InputError
from duplex.stage.pictures import decode_picture, read_picture

_PEAKS_HZ = 100
_THUMBNAIL = 320, 320
_SLOW_MS = 1500  # the default goal of `duplex load`


def html_page(recording: Recording, timeline: Timeline, stereo: Stereo) -> str:
    call = {
        "id": recording.session.id,
        "began": printout.began(recording),
        "version": recording.session.version,
        "seed": recording.session.seed,
        "flaw": recording.flaw,
        "length": timeline.length_s,
        "medianMs": printout.median_latency_ms(timeline.entries),
        "slowMs": _SLOW_MS,
        "entries": [*map(_entry, timeline.entries)],
        "epochs": timeline.epochs,
        "pauses": timeline.pauses,
        "peaksHz": _PEAKS_HZ,
        "peaks": [_base64(_peaks(stereo[:, channel])) for channel in (0, 1)],
        "sound": _base64(sound_file(stereo, "MP3")),
    }
    script = _asset("page.js")
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        call=json.dumps(call).replace("<", "\\u003c"),  # or a caller could say "</script>"
    )


def _entry(entry: Entry) -> Fields:
    wait_ms = _wait_ms(entry)
    marks = {
        "failed": entry.is_failed or entry.role == "error",
        "slow": (wait_ms or 0) > _SLOW_MS,
        "stalled": entry.stalled_s > 0,
        "interrupted": entry.is_interrupted,
    }
    return {
        "role": entry.role,
        "label": printout.label(entry),
        "turn": entry.turn,
        "start": entry.start,
        "end": max(entry.start, entry.end),
        "text": entry.text.strip(),
        "notes": entry.notes,
        "pictures": [*filter(None, map(_thumbnail, entry.pictures))],
        "latencyMs": entry.latency_ms,
        "spans": [*map(astuple, entry.spans)],
        "awaitedSince": entry.awaited_since,
        "waitMs": wait_ms,
        "marks": [name for name, applies in marks.items() if applies],
    }


def _thumbnail(file: bytes) -> str | None:
    """A recording may come from anyone, so its pictures are checked as a caller's are."""
    try:
        picture = decode_picture(read_picture(file))
    except InputError:
        return None
    picture.thumbnail(_THUMBNAIL)
    picture.save(small := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{_base64(small.getvalue())}"


def _wait_ms(entry: Entry) -> int | None:
    """Return how long the caller waited for a reply's answer, or until they gave up on it."""
    if entry.awaited_since is None or (entry.is_failed and entry.answered_at is None):
        return None
    until = entry.end if entry.answered_at is None else entry.answered_at
    return round((until - entry.awaited_since) * 1000)


def _peaks(samples: Stereo) -> bytes:
    size = RATE_HZ // _PEAKS_HZ
    peaks = samples[: len(samples) // size * size].reshape(-1, size).max(axis=1).clip(0) / 32768
    scaled: bytes = (np.sqrt(peaks) * 255).astype(np.uint8).tobytes()
    return scaled


def _asset(name: str) -> str:
    return (resources.files("duplex.recording.views") / "page" / name).read_text("utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
