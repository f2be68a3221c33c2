"""With `server.trace_url`, each call is an OpenTelemetry trace that has none of its words."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, StatusCode, Tracer, set_span_in_context

from duplex.pipeline.chunks import Failed
from duplex.pipeline.priority import Priority
from duplex.server.observer import Observe
from duplex.session import events
from duplex.session.assignment import Assignment
from duplex.session.core import Close, Input, JobOutput, Open
from duplex.session.effects import CancelJob, Effect, StartJob, ToolRan
from duplex.stage import payloads

_EXPORT_TIMEOUT_S = 3  # a collector that is down must not hold up a shutdown for long
_STAGES: dict[type, str] = {
    payloads.Utterance: "asr",
    payloads.Pause: "end_of_turn",
    payloads.Prompt: "llm",
    payloads.Say: "tts",
}
_TRACED = {
    *(StartJob, CancelJob, ToolRan, events.SpeechStarted, events.ItemAdded),
    *(events.Transcribed, events.Latency, events.ResponseStarted, events.ResponseEnded),
}


@contextlib.asynccontextmanager
async def exporting(url: str) -> AsyncIterator[Observe]:
    """Give the maker of each session's observer. A thread sends the spans, from a bounded queue."""
    resource = Resource.create({"service.name": "duplex"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(
        BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_TIMEOUT_S))
    )
    tracer = provider.get_tracer("duplex")
    try:
        yield lambda session_id, _: CallTrace(tracer, session_id)
    finally:
        await asyncio.to_thread(provider.shutdown)


class CallTrace:
    """A `CallTrace` has a span for the call, for each turn, and for a turn's stages and tools.

    A stage's span ends at its first output, since the rest is paced by the playing of the reply.
    """

    def __init__(self, tracer: Tracer, session_id: str) -> None:
        self._tracer = tracer
        self._session_id = session_id
        self._agent: Assignment | None = None
        self._call: Span | None = None
        self._turn: Span | None = None
        self._spoken_id: str | None = None
        self._replies = 0  # that are in progress
        self._jobs: dict[int, Span] = {}
        self._offset_s = time.time() - time.monotonic()
        self._now = self._active_at = 0.0

    def note(self, given: Input, now: float, effects: Sequence[Effect]) -> None:
        self._now = now
        match given:
            case JobOutput(job, outcome) if job in self._jobs:
                self._on_output(job, outcome)
            case Open(agent=agent):
                self._agent, self._call = agent, self._start("call", None, now)
                self._call.set_attribute("session.id", self._session_id)
                if agent:
                    self._call.set_attribute("gen_ai.agent.name", agent.name)
            case Close(reason) if self._call:
                self._end_turn()
                self._call.set_attribute("duplex.ended", reason)
                if reason == "server_error":
                    self._call.set_status(StatusCode.ERROR)
        for effect in effects:
            if type(effect) in _TRACED:
                self._on_effect(effect)

    def close(self) -> None:
        self._end_turn()
        for span in (*self._jobs.values(), self._call):
            if span:
                span.end(self._ns(self._now))

    def _on_effect(self, effect: Effect) -> None:
        now, turn = self._now, self._turn
        match effect:
            case StartJob(payload=payloads.Prompt(max_tokens=0) | payloads.Utterance(partial=True)):
                return
            case StartJob(job, payload) if stage := _STAGES.get(type(payload)):
                is_early = effect.urgency.priority is Priority.SPECULATIVE
                self._jobs[job] = self._start(stage, turn or self._call, now, speculative=is_early)
            case CancelJob(job) if span := self._jobs.pop(job, None):
                span.set_attribute("duplex.cancelled", True)
                span.end(self._ns(now))
            case ToolRan(name=name, started_at=started_at):
                # A name that is not the agent's is the model's own text.
                name = name if self._agent and self._agent.runs(name) else "unknown"
                span = self._start(f"tool {name}", turn or self._call, started_at)
                span.set_attribute("gen_ai.tool.name", name)
                self._end(span, failed=effect.failed)
            case events.SpeechStarted(item_id):
                self._begin_turn()
                self._spoken_id = item_id
            case events.ItemAdded(item) if item.role == "user" and not item.is_frame:
                if item.id != self._spoken_id:
                    self._begin_turn()
                if self._turn:
                    self._turn.set_attribute("duplex.turn", effect.turn)
            case events.Latency(total_ms=total_ms) if turn:
                turn.set_attribute("duplex.first_audio_ms", total_ms)
            case events.ResponseStarted():
                self._replies += 1
            case events.ResponseEnded(status=status):
                self._replies -= 1
                if turn and status == "failed":
                    turn.set_status(StatusCode.ERROR)
        self._active_at = now

    def _on_output(self, job: int, outcome: object) -> None:
        if isinstance(outcome, payloads.Usage | payloads.Completeness):  # these precede an answer
            return
        span = self._jobs.pop(job)
        if isinstance(outcome, payloads.Speech):
            began = self._now - outcome.synthesis_ms / 1000
            self._end(self._start("synthesis", span, began), failed=False)
        self._end(span, failed=isinstance(outcome, Failed))

    def _begin_turn(self) -> None:
        self._end_turn()
        self._turn = self._start("turn", self._call, self._now)

    def _end_turn(self) -> None:
        if self._turn:
            self._turn.end(self._ns(self._now if self._replies else self._active_at))
            self._turn = None

    def _start(self, name: str, parent: Span | None, at: float, **facts: Any) -> Span:
        context = set_span_in_context(parent) if parent else Context()
        attributes = {f"duplex.{key}": value for key, value in facts.items()}
        return self._tracer.start_span(
            name, context, attributes=attributes, start_time=self._ns(at)
        )

    def _end(self, span: Span, *, failed: bool) -> None:
        """A failure's message stays out, since it may quote the conversation."""
        if failed:
            span.set_status(StatusCode.ERROR)
        span.end(self._ns(self._now))

    def _ns(self, at: float) -> int:
        return round((at + self._offset_s) * 1e9)
