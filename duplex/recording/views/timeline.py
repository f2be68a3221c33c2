"""A timeline is the course of a call, built from its steps. Unknown steps are passed over."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec

from duplex.audio.formats import AudioFormat
from duplex.recording.encoding import Fields
from duplex.recording.reader import Step
from duplex.recording.views.sound import ClientPlayer, Microphone, MixTrack
from duplex.session.events import CANNOT_SEE, Span
from duplex.stage.payloads import CLIP_RATE_HZ

_AUDIBLE_GAP_S = 0.02


@dataclass(eq=False)
class Entry:
    """An `Entry` is a turn, a reply, another item or an error, timed from the start of the call."""

    role: str
    start: float
    end: float
    turn: int = 0
    text: str = ""
    notes: list[str] = field(default_factory=list)
    latency_ms: int | None = None
    spans: list[Span] = field(default_factory=list)
    """They count from `awaited_since`."""
    awaited_since: float | None = None
    """Of a reply, it says when the caller began to wait."""
    answered_at: float | None = None
    """The answer itself began then, after any holding phrase."""
    is_interrupted: bool = False
    is_failed: bool = False
    stalled_s: float = 0.0
    """For so long the reply had run out of audio, with nobody holding it back."""
    track: MixTrack | None = None
    pictures: list[bytes] = field(default_factory=list)
    """The files that the caller showed."""
    doubt: str | None = None
    """In a what-if, it says why the recording cannot vouch for this entry."""


@dataclass
class Timeline:
    """A `Timeline` holds all that the views show of a call."""

    entries: list[Entry]
    epochs: list[float]
    """When each began."""
    pauses: list[tuple[float, float]]
    caller: list[MixTrack]
    agent: list[MixTrack]
    length_s: float


def timeline_of(steps: Sequence[Step]) -> Timeline:
    builder = _Builder()
    for step in steps:
        builder.take(step, step.now - steps[0].now)
    return builder.finish()


def audio_format(fields: object, otherwise: AudioFormat) -> AudioFormat:
    if isinstance(fields, dict):
        with contextlib.suppress(msgspec.ValidationError):
            known = {name: fields[name] for name in fields.keys() & {"encoding", "rate_hz"}}
            return msgspec.convert(known, AudioFormat)
    return otherwise


def _ran_dry_s(track: MixTrack, since: float, voiced_at: set[float]) -> float:
    """Add up the gaps that only new speech could end. A pause for the caller ends without any."""
    gaps = ((one.at + one.length_s, other.at) for one, other in itertools.pairwise(track.heard))
    return sum(end - start for start, end in gaps if start >= since and end in voiced_at)


def _is_idle_cancel(given: Fields, event: Fields) -> bool:
    """A client cancels before it types, since it cannot know whether a reply has just begun."""
    return event.get("code") == "response_cancel_not_active" and not given.get("response_id")


class _Builder:
    """A `_Builder` takes the steps in order, and keeps what a client would have known."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._by_id: dict[str, Entry] = {}
        self._unended: set[Entry] = set()
        self._uncommitted: Entry | None = None  # the caller's speech, until it is an item
        self._spoken_s: dict[Entry, list[float]] = {}  # where in the input it starts and ends
        self._arrivals: list[tuple[float, AudioFormat, bytes]] = []
        self._input_format = self._output_format = AudioFormat()
        self._player = ClientPlayer()
        self._ambience: list[MixTrack] = []
        self._voiced_at: set[float] = set()  # when a stage gave speech
        self._epochs = [0.0]
        self._pause_edges: list[float] = []
        self._now = self._origin = 0.0
        self._closed_at = math.inf

    def take(self, step: Step, now: float) -> None:
        self._now, self._origin = now, step.now - now
        self._player.play_until(now)
        match step.input:
            case {"type": "append_audio", "audio": bytes(audio)} if audio:
                self._arrivals.append((now, self._input_format, audio))
            case {"type": "job_output", "outcome": {"type": "speech"}}:
                self._voiced_at.add(now)
            case {"type": "add_item", "images": [_, *_] as images}:
                codes = {
                    each.get("code") for each in step.effects if each.get("type") == "rejected"
                }
                if codes <= {CANNOT_SEE}:
                    self._add_pictures(images)
            case {"type": "close"}:
                self._closed_at = now  # the session goes on for a while, to finish its report
            case {"type": "link", "up": bool(up)}:
                self._add("link").text = "resumed" if up else "the connection dropped"
            case {"type": "clone_voice", "audio": bytes(pcm)}:
                if not any(effect.get("type") == "rejected" for effect in step.effects):
                    self._add("voice").text = f"a clip of {len(pcm) / 2 / CLIP_RATE_HZ:.1f} s"
        for event in step.effects:
            if not _is_idle_cancel(step.input, event):
                self._on_session(event)
            self._on_item(event)
            self._on_response(event, step.input)

    def finish(self) -> Timeline:
        self._pause(False)
        microphone = Microphone(self._arrivals)
        for entry, (start_s, *end_s) in self._spoken_s.items():
            entry.start = microphone.time_of(start_s)
            entry.end = microphone.time_of(end_s[0]) if end_s else self._now
        for entry in self._spoken_s:
            if entry.role == "dropped":
                self._move_back(entry)
        for entry in self._unended:
            entry.end = self._now
            entry.notes.append("unfinished when the recording ends")
        agent = [*self._ambience, *(entry.track for entry in self._entries if entry.track)]
        ends = (each.at + each.length_s for track in microphone.tracks for each in track.heard)
        pauses = list(zip(self._pause_edges[::2], self._pause_edges[1::2], strict=True))
        for entry in self._entries:
            # The session, which knows when it held a reply, reports a stall only at its end.
            if entry in self._unended and entry.track and entry.answered_at is not None:
                entry.stalled_s = _ran_dry_s(entry.track, entry.answered_at, self._voiced_at)
            if entry.is_interrupted:
                entry.notes.append("interrupted")
            if entry.stalled_s < _AUDIBLE_GAP_S:
                entry.stalled_s = 0.0
            else:
                entry.notes.append(f"stalled for {entry.stalled_s:.2f} s")
        length_s = max(min(self._now, self._closed_at), max(ends, default=0))
        return Timeline(self._entries, self._epochs, pauses, microphone.tracks, agent, length_s)

    def _move_back(self, entry: Entry) -> None:
        """A sound is set aside only when the reply has ended, but it is shown where it was made."""
        entries = self._entries
        at = entries.index(entry)
        while at and entries[at - 1].start > entry.start:
            entries[at - 1], entries[at] = entry, entries[at - 1]
            at -= 1

    def _add_pictures(self, images: list[Fields]) -> None:
        """Pictures that follow each other share an entry."""
        last = self._entries[-1] if self._entries else None
        entry = last if last and last.role == "camera" else self._add("camera")
        for image in images:
            match image:
                case {"data": bytes(data)}:
                    entry.pictures.append(data)
        count, entry.end = len(entry.pictures), self._now
        entry.text = "1 picture" if count == 1 else f"{count} pictures"

    def _on_session(self, event: Fields) -> None:
        match event:
            case {"type": "opened" | "configured", "settings": dict(settings)}:
                self._input_format = audio_format(settings.get("input_format"), AudioFormat())
                self._output_format = audio_format(settings.get("output_format"), AudioFormat())
            case {"type": "rejected", "message": str(message)}:
                self._add("error").text = message
            case {"type": "set_aside", "what": str(what), "reason": str(reason)}:
                entry = self._add("dropped")
                entry.text = str(event.get("text") or what)
                entry.notes.append(f"{what}: {reason}" if event.get("text") else reason)
                match event.get("span_ms"):
                    case [int(start_ms), int(end_ms)]:
                        self._spoken_s[entry] = [start_ms / 1000, end_ms / 1000]
                for key in event.get("item_ids") or ():
                    if isinstance(key, str) and key in self._by_id:
                        self._by_id[key].notes.append(f"set aside later: {reason}")
            case {"type": "tool_ran", "name": str(name), "started_at": int() | float() as began}:
                call = self._add("tool_call")
                call.text = f"{name} {event.get('arguments')}"
                call.start = max(0, min(began - self._origin, self._now))
                result = self._add("tool_result")
                result.text = str(event.get("result"))
                outcome = "failed" if event.get("failed") else "run"
                result.notes.append(f"{outcome} on the server in {call.end - call.start:.2f} s")
            case {"type": "ended", "reason": str(reason)}:
                self._add("end").text = "the agent hung up" if reason == "hung_up" else reason
            case {"type": "lagging", "dropped_ms": int(dropped_ms)}:
                self._add("lag").text = f"the model missed {dropped_ms / 1000:.2f} s of the caller"
            case {"type": "ambience", "audio": bytes(audio)}:
                if not self._ambience or self._ambience[-1].format != self._output_format:
                    self._ambience.append(MixTrack(self._output_format))
                self._player.add(self._ambience[-1], audio)
            case {"type": "paused" | "resumed" as kind}:
                self._pause(kind == "paused")
            case {"type": "cleared"}:
                self._pause(False)
                self._player.clear()
                self._epochs.append(self._now)

    def _on_item(self, event: Fields) -> None:
        match event:
            case {"type": "speech_started", "item_id": str(key), "start_ms": int(start_ms)}:
                self._by_id[key] = self._uncommitted = entry = self._add("user")
                self._spoken_s[entry] = [start_ms / 1000]
                self._unended.add(entry)
            case {"type": "input_cleared"} if cleared := self._uncommitted:
                cleared.role, cleared.text = "dropped", cleared.text or "speech"
                cleared.notes.append("the client cleared it")
                self._uncommitted = None
            case {"type": "item_added", "item": {"images": [_, *_], "spoken": False, "text": ""}}:
                pass  # a frame is shown as it arrives
            case {"type": "item_added" | "output_added", "item": {"id": str(key)} as item}:
                if key not in self._by_id:
                    self._by_id[key] = entry = self._add(str(item.get("role")))
                    entry.text = " ".join(str(item[k]) for k in ("name", "text") if item.get(k))
                    if item.get("role") in ("user", "assistant") and not item.get("spoken"):
                        entry.notes.append("written")
                if self._by_id[key] is self._uncommitted:
                    self._uncommitted = None
                if isinstance(turn := event.get("turn"), int):
                    self._by_id[key].turn = turn
            case {"item_id": str(key)} if key in self._by_id:
                self._amend_item(self._by_id[key], event)

    def _amend_item(self, entry: Entry, event: Fields) -> None:
        match event:
            case {"type": "speech_stopped", "end_ms": int(end_ms)} if entry in self._spoken_s:
                self._spoken_s[entry].append(end_ms / 1000)
                self._unended.discard(entry)
            case {"type": "transcribed" | "partial_transcript", "text": str(text)}:
                entry.text = text
                if isinstance(language := event.get("language"), str):
                    entry.notes.append(f"language {language}")
            case {"type": "transcription_failed", "message": str(message)}:
                entry.is_failed = True
                entry.notes.append(f"not transcribed: {message}")
            case {"type": "truncated", "played_ms": int(played_ms), "text": str(text)}:
                # A truncation is ignored if the reply went on: the client sent it too late.
                if entry.track and entry not in self._unended:
                    entry.is_interrupted |= len(text) < len(entry.text)
                    entry.text = text
                    entry.track.cut(played_ms / 1000)
            case {"type": "item_deleted"}:
                entry.notes.append("deleted later")

    def _on_response(self, event: Fields, given: Fields) -> None:
        match event:
            case {"type": "response_started", "response_id": str(key), "item_id": str(item_id)}:
                self._by_id[key] = self._by_id[item_id] = entry = self._add("assistant")
                entry.awaited_since = self._now
                entry.track = MixTrack(
                    audio_format(given.get("output_format"), self._output_format)
                )
                if isinstance(turn := event.get("turn"), int):
                    entry.turn = turn
                if event.get("out_of_band"):
                    entry.notes.append("out of band")
                self._unended.add(entry)
            case {"response_id": str(key)} if key in self._by_id:
                self._amend_response(self._by_id[key], event)

    def _amend_response(self, entry: Entry, event: Fields) -> None:
        match event:
            case {"type": "audio_delta", "audio": bytes(audio)} if entry.track:
                if not entry.track.data:
                    entry.start = self._now
                if entry.answered_at is None and not event.get("filler"):
                    entry.answered_at = self._now
                self._player.add(entry.track, audio)
            case {"type": "text_delta", "text": str(text)}:
                entry.text += text
                if entry.answered_at is None and event.get("start_ms") is None:
                    entry.answered_at = self._now
            case {"type": "latency", "total_ms": int(total_ms), "spans": list(spans)}:
                entry.latency_ms, entry.awaited_since = total_ms, self._now - total_ms / 1000
                for span in spans:
                    match span:
                        case {"stage": str(stage), "start_ms": int(start), "end_ms": int(end)}:
                            entry.spans.append(Span(cast(Any, stage), start, end))
            case {"type": "response_ended", "status": str(status), "text": str(text)}:
                entry.text, entry.end = text, self._now
                self._unended.discard(entry)
                entry.is_failed = status == "failed"
                if isinstance(stalled_ms := event.get("stalled_ms"), int):
                    entry.stalled_s = stalled_ms / 1000
                if (reason := event.get("reason")) in ("turn_detected", "client_cancelled"):
                    entry.is_interrupted = True
                elif status != "completed":
                    entry.notes.append(f"{status}: {reason}")

    def _pause(self, paused: bool) -> None:
        if paused != self._player.paused:
            self._pause_edges.append(self._now)
        self._player.paused = paused

    def _add(self, role: str) -> Entry:
        self._entries.append(entry := Entry(role, self._now, self._now))
        return entry
