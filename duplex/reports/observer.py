"""An observer feeds a live call's few telling steps to the builder, and so never sees audio."""

import time
from collections.abc import Callable, Sequence

import msgspec
import structlog
from msgspec.structs import replace

from duplex.config.schema import Config
from duplex.recording.encoding import Fields, encode, named
from duplex.recording.privacy import Censor
from duplex.reports.builder import ReportBuilder
from duplex.reports.report import Report
from duplex.server.actor import CRASHED
from duplex.server.observer import Observe
from duplex.session import effects, events
from duplex.session.core import Close, Input, Link, Open
from duplex.session.effects import Effect, StartJob
from duplex.stage.payloads import Prompt, ToolRequest

_INPUTS = {Open, Link, Close}
_EFFECTS = {
    *(effects.Extracted, effects.HangUp, effects.SetAside, effects.ToolRan, StartJob),
    *(events.Ended, events.ItemAdded, events.Latency, events.OutputAdded, events.ResponseEnded),
    *(events.ResponseStarted, events.Restored, events.SpeechStarted, events.TextDelta),
    *(events.TimedOut, events.Transcribed, events.TranscriptionFailed, events.Truncated),
}


class Drafts:
    """`Drafts` has the reports of the open calls. A server has one, which outlives a gateway."""

    def __init__(self, deliver: Callable[[Report], None]) -> None:
        self._deliver = deliver
        self._open: dict[str, tuple[int, ReportBuilder]] = {}

    def begin(self, gateway: int, session_id: str) -> None:
        self._open[session_id] = gateway, ReportBuilder(session_id, time.time())

    def take(self, session_id: str, now: float, given: Fields, effects: list[Fields]) -> None:
        self._open[session_id][1].take(now, given, effects)

    def finish(self, session_id: str, last_step_at: float) -> None:
        if (report := self._open.pop(session_id)[1].finish(last_step_at)).agent:
            self._deliver(report)

    def forget(self, gateway: int) -> None:
        """Report the calls of a gateway that has died, as far as they had come."""
        now = time.monotonic()
        for session_id in [each for each, (at, _) in self._open.items() if at == gateway]:
            self.take(session_id, now, named(Close(CRASHED)), [])
            self.finish(session_id, now)


def call_reporters(config: Config, drafts: Drafts, gateway: int = 0) -> list[Observe]:
    """Give the observers that the agents ask for, maybe none."""
    if not (wanted := {name for name, agent in config.agents.items() if agent.report_url}):
        return []
    censor = Censor(config)
    return [lambda session, _: CallReporter(session, censor, wanted.__contains__, drafts, gateway)]


class CallReporter:
    """A `CallReporter` keeps the draft of a session's report up to date, if its agent wants one."""

    def __init__(
        self,
        session_id: str,
        censor: Censor,
        is_wanted: Callable[[str], bool],
        drafts: Drafts,
        gateway: int = 0,
    ) -> None:
        self._session_id = session_id
        self._censor = censor
        self._is_wanted = is_wanted
        self._drafts = drafts
        self._gateway = gateway
        self._has_draft = False
        self._now = 0.0

    def note(self, given: Input, now: float, effects: Sequence[Effect]) -> None:
        if type(given) is Open and given.agent and self._is_wanted(given.agent.name):
            self._has_draft = True
            self._drafts.begin(self._gateway, self._session_id)
        if not self._has_draft:
            return
        self._now, is_telling = now, type(given) in _INPUTS
        if (telling := [each for each in effects if type(each) in _EFFECTS]) or is_telling:
            try:
                fields = self._as_recorded(given) if is_telling else {}
                self._drafts.take(self._session_id, now, fields, [*map(self._as_recorded, telling)])
            except Exception:  # an observer must not raise
                structlog.get_logger(session=self._session_id).exception("report lacks a step")

    def close(self) -> None:
        if self._has_draft:
            self._drafts.finish(self._session_id, self._now)

    def _as_recorded(self, value: msgspec.Struct) -> Fields:
        match value:
            case StartJob(payload=Prompt(max_tokens=max_tokens)):
                value = replace(value, payload=Prompt([], max_tokens=max_tokens))
            case StartJob(payload=payload) if not isinstance(payload, ToolRequest):
                return {}
            case Open(agent=agent) if agent:
                value = Open(agent=replace(agent, instructions=None, tools=()))
        self._censor.clean(fields := named(value))
        recorded: Fields = msgspec.msgpack.decode(encode(fields))
        return recorded
