"""One builder makes a report from steps in their recorded form, in a live call and afterwards."""

import statistics
from datetime import UTC, datetime
from typing import Any

import msgspec

from duplex.recording.encoding import Fields
from duplex.recording.reader import Recording
from duplex.reports.report import Line, Omission, Report, Timings, ToolCall, Wait

_MAX_CHARS = 4_000_000  # many hours of talk
_ENTRY_CHARS = 150
_ENDINGS = {"hung_up": "agent_hung_up", "session_idle": "idle"}
_ROLES: dict[str, Any] = {"user": "caller", "assistant": "agent"}


def report_of(recording: Recording) -> Report:
    builder = ReportBuilder(recording.session.id, recording.session.started_at)
    for step in recording.steps:
        builder.take(step.now, step.input, step.effects)
    return builder.finish(recording.steps[-1].now)


class ReportBuilder:
    """A `ReportBuilder` keeps only words and times, and passes over steps that it does not know."""

    def __init__(self, session_id: str, started_at: float) -> None:
        self._report = Report(session_id=session_id)
        self._started_at = started_at
        self._began: float | None = None
        self._at_s = 0.0
        self._link_lost_s: float | None = None
        self._ended_s: float | None = None
        self._room_chars = _MAX_CHARS
        self._lines: dict[str, Line] = {}  # by the id of the item, and of the response too
        self._wordless: set[str] = set()  # spoken turns that await their transcripts
        self._playing: set[str] = set()
        self._silences: set[str] = set()
        self._tools: dict[str, ToolCall] = {}
        # For each turn with no answer yet: when it was added, and when the caller fell silent.
        self._added_s: dict[int, float] = {}
        self._silent_s: dict[int, float] = {}

    def take(self, now: float, given: Fields, effects: list[Fields]) -> None:
        self._began = now if self._began is None else self._began
        self._at_s = round(now - self._began, 3)
        self._on_input(given)
        for effect in effects:
            self._on_session(effect)
            if not self._report.truncated:
                self._on_item(effect)
                self._on_reply(effect)
                self._on_tool(effect, now)
                self._on_wait(effect, self._began)

    def finish(self, last_step_at: float) -> Report:
        report = self._report
        started_at = datetime.fromtimestamp(self._started_at, UTC)
        report.started_at = started_at.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        last_s = round(last_step_at - (self._began or 0), 3)
        report.duration_s = last_s if self._ended_s is None else self._ended_s
        for key in self._wordless:
            self._lines[key].error = "the turn was never transcribed"
        for key in self._playing:
            self._lines[key].interrupted = True
        for line in report.transcript:
            line.text = line.text.strip()
        report.transcript = [line for line in report.transcript if line.text or line.error]
        if waits := report.timings.waits:
            waits_ms = [wait.wait_ms for wait in waits]
            report.timings = Timings(waits, round(statistics.median(waits_ms)), max(waits_ms))
        return report

    def _on_input(self, given: Fields) -> None:
        report = self._report
        match given:
            case {"type": "open", "agent": {"name": str(name), "values": dict(values)} as agent}:
                report.agent, report.values = name, values
                self._started_at = agent.get("started_at") or self._started_at
                if agent.get("report_schema"):
                    report.fields_error = "the session ended before the model had answered"
            case {"type": "link", "up": bool(up)}:
                self._link_lost_s = None if up else self._at_s
            case {"type": "close", "reason": str(reason)}:
                self._end(reason)

    def _end(self, reason: str) -> None:
        """The first reason counts. Time spent waiting for a lost caller is not part of the call."""
        if self._ended_s is None:
            self._report.ended = _ENDINGS.get(reason, reason)
            self._ended_s = self._at_s if self._link_lost_s is None else self._link_lost_s

    def _on_session(self, effect: Fields) -> None:
        report = self._report
        match effect:
            case {"type": "ended", "reason": str(reason)}:
                self._end(reason)
                report.transferred_to = effect.get("to")
            case {"type": "hang_up"}:
                self._end("refused")
            case {"type": "extracted", "values": values, "message": message}:
                report.fields, report.fields_error = values and _parsed(values), message
            case {"type": "set_aside", "what": str(what), "reason": str(reason)}:
                if self._has_room(text := str(effect.get("text") or "")):
                    report.set_aside.append(Omission(self._at_s, what, reason, text))

    def _on_item(self, effect: Fields) -> None:
        match effect:
            case {"type": "timed_out", "item_id": str(key)}:
                self._silences.add(key)
            case {"type": "speech_started", "item_id": str(key)}:
                self._add(Line(role="caller", at_s=self._at_s), key)
                self._wordless.add(key)
            case {"type": "item_added", "item": {"id": str(key), "role": "user" | "assistant"}}:
                if key not in self._silences:
                    self._add_item(key, effect)
            case {"type": "restored", "items": list(items)}:
                for item in items:
                    match item:
                        case {"role": "user" | "assistant" as role, "text": str(text)}:
                            spoken = bool(item.get("spoken"))
                            self._add(Line(role=_ROLES[role], text=text, at_s=None, spoken=spoken))
            case {"type": "transcribed", "item_id": str(key), "text": str(text)}:
                if key in self._wordless and self._has_room(text):
                    self._wordless.remove(key)
                    self._lines[key].text = text
            case {"type": "transcription_failed", "item_id": str(key), "message": str(message)}:
                if key in self._wordless:
                    self._wordless.remove(key)
                    self._lines[key].error = message

    def _add_item(self, key: str, added: Fields) -> None:
        item = added["item"]
        if item.get("images") and not (item.get("spoken") or item.get("text")):
            return  # a camera's frame is no turn
        if key not in self._wordless:
            line = Line(
                role=_ROLES[item["role"]], text=str(item.get("text") or ""), at_s=self._at_s
            )
            line.spoken, line.from_client = bool(item.get("spoken")), not added.get("committed")
            self._add(line, key)
            if line.spoken:
                self._wordless.add(key)
        if item["role"] == "user" and isinstance(turn := added.get("turn"), int):
            self._added_s[turn] = self._at_s

    def _on_reply(self, effect: Fields) -> None:
        match effect:
            case {"type": "response_started", "response_id": str(key), "item_id": str(item_id)}:
                if (spoken := bool(effect.get("spoken"))) or not effect.get("out_of_band"):
                    self._add(Line(role="agent", at_s=self._at_s, spoken=spoken), key, item_id)
                    self._playing.add(key)
            case {"type": "text_delta", "response_id": str(key), "text": str(text)}:
                if key in self._playing and self._has_room(text, extra_chars=0):
                    line = self._lines[key]
                    line.at_s = line.at_s if line.text else self._at_s
                    line.text += text
            case {"type": "response_ended", "response_id": str(key), "text": str(text)}:
                if key in self._playing:
                    self._playing.remove(key)
                    line, status = self._lines[key], effect.get("status")
                    line.text, line.interrupted = text, status == "cancelled"
                    line.error = effect.get("reason") if status == "failed" else None
            case {"type": "truncated", "item_id": str(key), "text": str(text)}:
                # A client's truncation of a reply that then goes on was ignored by the session.
                is_playing = any(
                    self._lines[each] is self._lines.get(key) for each in self._playing
                )
                if key in self._lines and not is_playing:
                    line = self._lines[key]
                    line.interrupted |= len(text) < len(line.text)
                    line.text = text

    def _on_tool(self, effect: Fields, now: float) -> None:
        match effect:
            case {
                "type": "start_job",
                "payload": {"type": "tool_request", "values": {"tool_call": str(key)}} as request,
            }:
                self._call(key, request.get("name"), request.get("arguments"), "server")
            case {"type": "tool_ran", "call_id": str(key), "started_at": int() | float() as began}:
                call = self._call(key, effect.get("name"), effect.get("arguments"), "server")
                call.status = "failed" if effect.get("failed") else "completed"
                self._conclude(call, effect.get("result"), now - began)
            case {
                "type": "output_added",
                "item": {"role": "tool_call", "call_id": str(key)} as item,
            }:
                self._call(key, item.get("name"), item.get("text"), "client")
            case {
                "type": "item_added",
                "item": {"role": "tool_result", "call_id": str(key)} as item,
            }:
                if (asked := self._tools.get(key)) and asked.run_by == "client":
                    asked.status = "completed"
                    self._conclude(asked, item.get("text"), self._at_s - asked.at_s)

    def _call(self, key: str, name: object, arguments: object, run_by: Any) -> ToolCall:
        if key not in self._tools:
            given = _parsed(text := str(arguments or "{}"))
            call = ToolCall(id=key, name=str(name), arguments=given, run_by=run_by, at_s=self._at_s)
            self._tools[key] = call
            if self._has_room(text):
                self._report.tool_calls.append(call)
        return self._tools[key]

    def _conclude(self, call: ToolCall, result: object, took_s: float) -> None:
        call.duration_ms = round(took_s * 1000)
        if self._has_room(str(result)):
            call.result = str(result)

    def _on_wait(self, effect: Fields, began: float) -> None:
        """A reply that follows a tool counts its latency from the call, but the caller does not.

        The deadline of a turn's own prompt is the time at which the caller fell silent.
        """
        match effect:
            case {
                "type": "start_job",
                "turn": int(turn),
                "payload": {"type": "prompt", "max_tokens": max_tokens},
                "urgency": {"deadline": int() | float() as deadline},
            } if max_tokens != 0:
                if (silent_s := round(deadline - began, 3)) <= self._added_s.get(turn, self._at_s):
                    self._silent_s[turn] = silent_s
            case {"type": "latency", "turn": int(turn), "total_ms": int(wait_ms)}:
                if (added_s := self._added_s.pop(turn, None)) is not None:
                    silent_s = self._silent_s.pop(turn, added_s)
                    if any(call.at_s >= added_s for call in self._report.tool_calls[-1:]):
                        wait_ms = round((self._at_s - silent_s) * 1000)
                    self._report.timings.waits.append(Wait(turn, self._at_s, wait_ms))

    def _add(self, line: Line, *keys: str) -> None:
        self._lines |= dict.fromkeys(keys, line)
        if self._has_room(line.text):
            self._report.transcript.append(line)

    def _has_room(self, text: str, extra_chars: int = _ENTRY_CHARS) -> bool:
        self._room_chars -= len(text) + extra_chars
        self._report.truncated = self._room_chars < 0
        return not self._report.truncated


def _parsed(text: str) -> Any:
    """Return what some JSON means, or the text itself if a model has written something else."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return text
