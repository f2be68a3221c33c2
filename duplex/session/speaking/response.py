"""A response lasts from its request until its last sample has been played."""

import math
from collections import deque
from enum import Enum, auto

import msgspec

from duplex.config.schema import Settings
from duplex.pipeline.chunks import End, Failed
from duplex.session import events
from duplex.session.context import Context
from duplex.session.events import Event, Respond, Status
from duplex.session.history.conversation import ROOT, Conversation, Item
from duplex.session.languages.stock_phrases import Phrase
from duplex.session.listening.loudspeaker import Loudspeaker
from duplex.session.speaking.filler import Filler
from duplex.session.speaking.owed import SpokenTurn
from duplex.session.speaking.playback import Pacer
from duplex.session.speaking.source import Source
from duplex.stage.payloads import Speech, Text, ToolCall

_OVERRIDES = [name for name in Respond.__struct_fields__ if name in Settings.__struct_fields__]
_LAST_SYLLABLE_MS = 300
# A tool call overtakes the words before it, which go through the synthesiser. It waits this long
# for them, so that clients get the two in the order in which they were written.
_CALL_WAITS_S = 0.5
# A holding phrase in the middle of a sentence is worse than a gap, unless that is much longer.
_IN_SENTENCE_FACTOR = 3


class State(Enum):
    """A response goes through these states in order, and may be cancelled in any of them."""

    QUEUED = auto()
    """The client has not been told of it, because the response before it is still playing."""
    WAITING = auto()
    """It waits for its turn to speak, or for the caller's words."""
    GENERATING = auto()
    """Its source is giving output, which is sent as it falls due."""
    DRAINING = auto()
    """Its source has ended, and the rest is being played."""
    ENDED = auto()


class Response:
    """A `Response` plays what its source gives, and leaves its items in the conversation.

    Where the line would be silent, it plays a stock phrase.
    """

    def __init__(
        self,
        context: Context,
        conversation: Conversation,
        speaker: Loudspeaker,
        request: Respond,
        turn: SpokenTurn | None = None,
    ) -> None:
        """`turn` is the caller's last speech. Raises `RefusedError`."""
        self._context = context
        self._conversation = conversation
        self._speaker = speaker
        self.request = request
        self.given = None if request.context is None else conversation.resolve(request.context)
        """These items are shown to the model in place of the conversation."""
        changes = {k: value for k in _OVERRIDES if (value := getattr(request, k)) is not None}
        if request.max_tokens == "inf":
            changes["max_tokens"] = None
        self.settings = msgspec.structs.replace(context.settings, **changes)
        self.id = context.new_id("resp")
        self.item = Item(conversation.new_id(), "assistant", self.settings.speak, "", "in_progress")
        self.state = State.QUEUED
        self.epoch = context.epoch
        self.wake_at = math.inf
        self.due_at = -math.inf
        """Before this time it has nothing to do, unless it is given something."""
        self.is_aside = request.out_of_band and not self.item.spoken
        """It needs neither the voice nor the history, so nothing waits for it or interrupts it."""
        self.is_answer = not (request.out_of_band or request.say)
        """It answers the turns so far."""
        self.has_answered = False
        """Some of the answer itself has been sent, and not only a stock phrase."""
        self.has_called = False
        self.calls_to_run: deque[Item] = deque()
        """These calls are for the server's tools, and the client is not told of them."""
        self.is_played = False
        """It has been played to its end."""
        self._turn = turn if self.is_answer else None
        self._turn_number = context.turn
        self.awaited_since = self._turn.ended_at if self._turn else context.now
        self.quiet_since: float | None = None
        """The caller began, or will begin, to wait with nothing to hear at this time."""
        self._source = Source()
        self._pacer = Pacer(context, self.settings.output_format, speaker)
        self._filler = Filler(context, self.settings)
        self._is_announced = False
        self._after: str | None = None  # the last item that the model saw
        self._last_id: str | None = None  # the last of its own items
        self._has_content = False
        self._outcome: End | Failed | None = None  # how it will end, once it is draining
        self._dry_at = math.inf  # when all that has been generated will have been played
        self._stalled_s = 0.0

    @property
    def is_begun(self) -> bool:
        return self.state not in (State.QUEUED, State.WAITING)

    @property
    def is_nearly_over(self) -> bool:
        return self._has_everything and self._pacer.unplayed_ms < _LAST_SYLLABLE_MS

    @property
    def played_ms(self) -> float:
        return self._pacer.played_ms

    def start(self) -> None:
        """Tell the client of the response, unless it knows already."""
        if self.state is State.QUEUED:
            self.state, item, request = State.WAITING, self.item, self.request
            details = item.spoken, request.metadata, request.out_of_band
            self._emit(events.ResponseStarted(self.id, item.id, *details))

    def take_place(self) -> None:
        """Its items will follow what the conversation holds now, which is what the model sees."""
        self._after = self._conversation.last_id

    def announce_message(self) -> None:
        """The message goes before the tool calls, even if one of them came first."""
        if not self._is_announced:
            self._is_announced = True
            self._add(self.item, self._after)
            self._last_id = self._last_id or self.item.id

    def follow(self, source: Source) -> None:
        assert self.state is State.WAITING
        self.state, self._source, self.epoch = State.GENERATING, source, self._context.epoch
        self._pacer.schedule(by=self._context.now)

    def fail(self, message: str) -> None:
        """There will be no answer. The response ends once the caller has been told so."""
        if self.state is State.WAITING:
            self.state, self._source = State.GENERATING, Source(Failed(message))

    def acknowledge(self, played_ms: int) -> None:
        self._pacer.acknowledge(played_ms)

    def advance(self, *, contested: bool, listening: bool) -> None:
        """Take what was generated, send what is due, and end if all has been played."""
        now, pacer = self._context.now, self._pacer
        was_paused, changed = pacer.is_paused, pacer.hold(contested)
        if pacer.is_paused != was_paused:
            self._emit(events.Resumed() if was_paused else events.Paused())
        if changed or pacer.is_held:
            self._dry_at = math.inf
        if self.quiet_since is None or changed or pacer.is_held or listening:
            self.quiet_since = max(self.quiet_since or 0, now)
        if self._gather() or changed or now >= pacer.earliest_at:
            unplayed_ms = self._play()
            if unplayed_ms < 1 and self._has_everything:
                self._finish()
                return
        if self._source.calls and (now >= self._calls_at or self._is_played_out):
            self._release_calls()
        if now >= (holding_at := self._holding_at):
            self._say("holding_phrase")
            holding_at = self._holding_at
        self.wake_at = min(pacer.latest_at, holding_at)
        self.due_at = min(pacer.earliest_at, self.wake_at)
        if pacer.is_held or self._source.calls or self._filler.is_active:
            self.wake_at = min(self.wake_at, self._calls_at, self._filler.wake_at)
            self.due_at = now

    def cancel(self, reason: str, played_ms: int | None = None) -> None:
        """Stop at once. The history keeps what the client says it played, or else had time to."""
        self._source.stop()
        self._filler.stop()
        was_sent = bool(self.item.sent_ms or self.item.text) and not self.is_aside
        self.item.keep_heard(int(self.played_ms) if played_ms is None else played_ms)
        for _, call in self._source.calls:
            self._drop_call(call, "the response was cancelled before a word of it")
        if isinstance(self._outcome, Failed) and not self._context.model_leads:
            self._end("failed", self._outcome.message)  # only its apology was cut short
        else:
            self._end("cancelled", reason)
        if was_sent:
            self._speaker.pause(self._context.now)
            self._context.begin_epoch()

    @property
    def _has_everything(self) -> bool:
        return self.state is State.DRAINING and not self._filler.is_active

    @property
    def _is_played_out(self) -> bool:
        return self._has_everything and self._pacer.unplayed_ms < 1

    @property
    def _holding_at(self) -> float:
        if self.state is State.DRAINING or self._filler.is_active or self.quiet_since is None:
            return math.inf
        words = self.item.words
        is_in_sentence = words and not words[-1].is_filler and words[-1].text[-1:].isalnum()
        patience = _IN_SENTENCE_FACTOR if is_in_sentence else 1
        return self.quiet_since + self._filler.holding_after_s * patience

    @property
    def _calls_at(self) -> float:
        """The tool calls that are waiting go to the client at this time."""
        source = self._source
        if not source.calls:
            return math.inf
        if self.has_answered or (source.outcome and not (self._has_content or source.outputs)):
            return self._context.now
        # The caller may only have paused, and be about to change what they asked for.
        return math.inf if self._pacer.is_held else source.calls[0][0] + _CALL_WAITS_S

    def _gather(self) -> bool:
        """Take the output of the filler and of the source. Return whether there was any."""
        source, filler, playback = self._source, self._filler, self._pacer.playback
        if changed := filler.is_active:
            for speech in filler.take():
                self.announce_message()
                playback.add(speech, is_filler=True)
            if filler.is_active:
                return True
            playback.begin_sentence()
            self.quiet_since = self._context.now
        if self.state is State.GENERATING:
            changed |= bool(source.outputs or source.outcome)
            while source.outputs:
                self._take(source.outputs.popleft())
            if source.outcome:
                self._drain(source.outcome)
        if changed and self._has_everything:
            playback.finish()
        return changed

    def _take(self, output: Speech | Text) -> None:
        self.announce_message()
        if isinstance(output, Text):
            self.item.add_text(output.text)
            self._emit(events.TextDelta(self.id, output.text))
            self.has_answered = self._has_content = self._has_content or bool(output.text.strip())
            return
        self._has_content = True
        self._stalled_s += max(0, self._context.now - self._dry_at)
        self._dry_at = math.inf
        self._pacer.playback.add(output, is_filler=False)

    def _drain(self, outcome: End | Failed) -> None:
        source = self._source
        is_empty = source.prompt and not (self._has_content or source.calls or self.has_called)
        if is_empty and isinstance(outcome, End) and outcome.reason == "complete":
            outcome = Failed("the language model gave no answer")
        self.state, self._outcome = State.DRAINING, outcome
        if is_empty or isinstance(outcome, Failed):
            self._say("apology")

    def _say(self, phrase: Phrase) -> None:
        self._pacer.playback.begin_sentence()
        self._filler.say(phrase)

    def _play(self) -> float:
        """Send what is due. Tell the source how many milliseconds are left, and return that."""
        pacer = self._pacer
        if not pacer.is_held:
            self._send()
        pacer.unschedule()
        if (unplayed_ms := pacer.unplayed_ms) >= 1:
            self.quiet_since = self._context.now + unplayed_ms / 1000
            pacer.schedule(by=self.quiet_since)
            if self.has_answered and not pacer.is_held:
                self._dry_at = self.quiet_since
        playing = self.has_answered and self.item.spoken
        self._source.pace(unplayed_ms, playing=playing, held=pacer.is_held)
        return unplayed_ms

    def _send(self) -> None:
        piece = self._pacer.release()
        if piece.audio:
            self._emit(events.AudioDelta(self.id, piece.audio, piece.is_filler))
            if not (piece.is_filler or self.has_answered):
                self.has_answered = True
                self._report_latency()
        for word in piece.words:
            self._emit(events.TextDelta(self.id, word.text, word.start_ms))
        self.item.add_speech(piece.words, math.ceil(self._pacer.playback.sent_ms))

    def _report_latency(self) -> None:
        def ms(at: float) -> int:
            return round((at - self.awaited_since) * 1000)

        if not (phases := self._source.phases()):
            return
        if self._turn:
            ended_at, committed_at, heard = self._turn
            phases[:0] = ("turn", ended_at, committed_at), ("asr", heard.started_at, heard.ended_at)
        spans = [events.Span(stage, ms(start), ms(end)) for stage, start, end in phases]
        total_ms = ms(self._context.now)
        self._emit(events.Latency(self.id, total_ms, spans, self._source.was_speculative))

    def _release_calls(self) -> None:
        while self._source.calls:
            _, call = self._source.calls.popleft()
            agent = self._context.agent
            is_agents = bool(agent and (agent.is_locked or agent.runs(call.name)))
            rules = agent if agent and agent.is_locked else self.settings
            if self.has_called and not rules.parallel_tool_calls:
                self._drop_call(call, "parallel_tool_calls is off")
            elif is_agents and self.request.out_of_band:
                self._drop_call(call, "the response is out of band")
            else:
                self._add_call(call, is_agents=is_agents)

    def _add_call(self, call: ToolCall, *, is_agents: bool) -> None:
        item = Item(self._conversation.new_id(), "tool_call", False, call.arguments, call=call)
        item.call_id, item.name = self._context.new_id("call"), call.name
        if is_agents:
            item.is_hidden, item.status = True, "incomplete"
            self.calls_to_run.append(item)
        self._add(item, self._last_id or self._after)
        self.has_called, self._last_id = True, item.id

    def _drop_call(self, call: ToolCall, reason: str) -> None:
        text = f"{call.name} {call.arguments}"
        self._context.set_aside("a tool call was not made", reason, text=text)

    def _finish(self) -> None:
        self.is_played = True
        self.item.keep_heard(math.inf)
        if self._pacer.is_paused:
            self._emit(events.Resumed())
        self._release_calls()
        match self._outcome:
            case Failed(message):
                self._end("failed", message)
            case End("length"):
                self._end("incomplete", "max_output_tokens")
            case _:
                self._end("completed", None)

    def _end(self, status: Status, reason: str | None) -> None:
        assert self.state is not State.ENDED
        self.start()
        self.state = State.ENDED
        self.item.status = "completed" if status == "completed" else "incomplete"
        counts = msgspec.structs.asdict(self._source.usage)
        counts["stalled_ms"] = round(self._stalled_s * 1000)
        self._emit(events.ResponseEnded(self.id, status, reason, self.item.text or "", **counts))

    def _add(self, item: Item, after: str | None) -> None:
        """An item goes last if the one that it should follow is no longer there."""
        previous_id = None
        if not self.request.out_of_band:
            placed = after == ROOT or (after is not None and after in self._conversation)
            previous_id = self._conversation.add(item, after if placed else None)
        if not item.is_hidden:
            self._emit(events.OutputAdded(self.id, item.view(), previous_id))

    def _emit(self, event: Event) -> None:
        self._context.emit(event, self._turn_number)
