"""A generation is the job that answers a prompt, or voices an exact text."""

from duplex.pipeline.chunks import End, Failed
from duplex.pipeline.priority import Priority, Urgency
from duplex.session.context import Context, JobHandle
from duplex.session.history.prompting import Draft
from duplex.session.speaking.source import Phase, Source
from duplex.stage.payloads import Completeness, Payload, Prompt, Say, Speech, Text, ToolCall, Usage

# Enough to start playing at once, and little to throw away.
_SPECULATIVE_MS = 1200


class Generation(JobHandle, Source):
    """A `Generation` keeps its output unseen until a response takes it.

    A prompt that the model finds too long is cut and sent again.
    """

    def __init__(
        self, context: Context, request: Draft | Say | Text, *, speculative: bool, since: float
    ) -> None:
        """The caller has been waiting `since` then, and those who have waited longest go first."""
        JobHandle.__init__(self, context)
        Source.__init__(self)
        self._request = request
        self.may_end: bool | None = None
        """Whether the model thinks that the caller's turn can end where the prompt has it end."""
        self.is_accepted = False
        """The model has taken the prompt as it is."""
        self.first_output_at: float | None = None
        self.was_speculative = self._speculative = speculative
        self._since = since
        self._generated_ms = 0
        self._synthesis_s: float | None = None  # of the first speech
        self._turn = context.turn
        if self.prompt and self.prompt.max_tokens == 0:
            self._urgency = Urgency(since, Priority.IDLE)
        elif speculative:
            self._urgency = Urgency(since, Priority.SPECULATIVE, _SPECULATIVE_MS)
            self._turn += 1
        else:
            self._urgency = Urgency(since, Priority.INTERACTIVE)
        if isinstance(request, Text):  # an exact text that is not spoken needs no model
            self.take(request)
            self.take(End())
        else:
            self._send()

    @property
    def prompt(self) -> Prompt | None:
        return self._request.prompt if isinstance(self._request, Draft) else None

    def phases(self) -> list[Phase]:
        voiced_at = self.first_output_at or self._context.now
        written_at = max(self.started_at, voiced_at - (self._synthesis_s or 0))
        return [("llm", self.started_at, written_at), ("tts", written_at, voiced_at)]

    def take(self, outcome: Payload | End | Failed) -> None:
        if isinstance(draft := self._request, Draft) and not self.is_accepted:
            if not isinstance(outcome, Failed):
                self.is_accepted = True
                draft.accept()
            elif outcome.share_that_fits is not None and draft.shrink(outcome.share_that_fits):
                self.stop()
                self._send()
                return
        super().take(outcome)

    def pace(self, unplayed_ms: float, *, playing: bool, held: bool) -> None:
        """Tell the stages how urgent more is. From now on this is real work."""
        context, self._speculative = self._context, False
        if self.outcome is not None:
            return
        # While the reply is held, the cores are better spent on hearing why.
        room_ms = 0 if held else context.config.playback.run_ahead_ms - int(unplayed_ms)
        if playing:
            self._urgency = Urgency(context.now + unplayed_ms / 1000, Priority.REALTIME, room_ms)
        else:
            self._urgency = Urgency(self._since, Priority.INTERACTIVE, room_ms)
        self._steer(self._urgency)

    def _send(self) -> None:
        request = self._request
        payload = request.prompt if isinstance(request, Draft) else request
        self._start(payload, self._urgency, turn=self._turn)

    def _on_output(self, payload: Payload) -> None:
        match payload:
            case Usage():
                self.usage = payload
            case Completeness(probability, threshold):
                self.may_end = probability >= threshold
            case ToolCall():
                self.calls.append((self._context.now, payload))
            case Speech() | Text():
                self.outputs.append(payload)
                if self.first_output_at is None:
                    self.first_output_at = self._context.now
        if self._synthesis_s is None and isinstance(payload, Speech):
            self._synthesis_s = payload.synthesis_ms / 1000
        if self._speculative and isinstance(payload, Speech):
            self._generated_ms += len(payload.pcm) * 500 // payload.rate_hz
            room_ms = _SPECULATIVE_MS - self._generated_ms
            self._steer(Urgency(self._since, Priority.SPECULATIVE, room_ms))
