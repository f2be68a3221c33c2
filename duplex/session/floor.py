"""Who holds the floor, when the server decides. Turns are decided in samples of input."""

import math

from duplex.pipeline.payloads import LISTEN_RATE_HZ
from duplex.session import events
from duplex.session.dialogue import Dialogue
from duplex.session.effects import Context
from duplex.session.events import RefusedError
from duplex.session.foreground import Foreground
from duplex.session.frame import Frame
from duplex.session.listener import Listener
from duplex.session.tape import SAMPLES_PER_MS, Tape
from duplex.session.transcription import Transcription
from duplex.session.turn import Turn

_SHORTEST_COMMIT_MS = 100
# A sound with no words in it is over after this long. Less would cut "So... what about" in two.
_DISMISS_AFTER_MS = 300
# With this much audio waiting, the next frames will settle a pause sooner than a guess could.
_BACKLOG = LISTEN_RATE_HZ
_FLOOD = 10 * LISTEN_RATE_HZ


class ServerFloor:
    def __init__(self, context: Context, dialogue: Dialogue) -> None:
        self._context = context
        self._dialogue = dialogue
        self._responder = dialogue.responder
        self._tape = Tape(context.settings.input_format)
        self._listener = Listener(context, self._tape)
        self._foreground = Foreground(context)
        self._turn: Turn | None = None
        self._position = 0  # how far the tape has been decided
        self._silent_until = 0
        self._idle_since = 0
        self._input_at = 0.0

    @property
    def is_free(self) -> bool:
        return self._turn is None

    @property
    def is_taken(self) -> bool:
        return bool(self._turn and self._turn.item_id)

    @property
    def is_contested(self) -> bool:
        """A sound over the reply may be an interruption. Endless noise does not stay one."""
        turn, most_ms = self._turn, self._context.config.turns.max_pause_ms
        if not turn or turn.item_id or self._responder.is_uninterruptible:
            return False
        return turn.over_reply and turn.wordless_ms < most_ms

    @property
    def wake_at(self) -> float:
        stops_at = self._input_stops_at()
        if self._turn and self._turn.deferred and not self._responder.is_uninterruptible:
            return self._context.now
        return min(self._listener.retry_at, stops_at if stops_at > self._context.now else math.inf)

    def append(self, audio: bytes) -> None:
        self._input_at = self._context.now
        self._tape.append_within(audio, self._context.config.turns.max_buffer_s)

    def commit(self) -> None:
        self._tape.flush()
        turn, start, end = self._turn, self._tape.start, self._tape.end
        # What the detector has passed over is only pre-roll, as just after a turn that it ended.
        if end - (start if turn else self._position) < _SHORTEST_COMMIT_MS * SAMPLES_PER_MS:
            raise RefusedError(
                "input_audio_buffer_commit_empty",
                f"there is no speech to commit; a turn needs at least {_SHORTEST_COMMIT_MS} ms",
            )
        if turn and not (turn.item_id or self._responder.is_uninterruptible):
            self._confirm(turn)
        reading = Transcription(self._context, self._tape.read(start, end))
        self._restart_at(end)
        self._dialogue.add_turn(
            turn.item_id if turn else None, reading, self._context.now, answer=False
        )

    def clear(self) -> None:
        self._tape.flush()
        self._restart_at(self._tape.end)
        self._context.emit(events.InputCleared())

    def advance(self) -> None:
        """Follow the settings, decide what can be decided, and keep the detector fed."""
        self._tape.set_format(self._context.settings.input_format)
        if self._input_at == math.inf or not self._context.link_up:
            self._input_at = self._context.now if self._context.link_up else math.inf
        is_manual = self._context.settings.turn_detection == "manual"
        self._context.is_flooding = not is_manual and self._tape.end - self._position > _FLOOD
        if is_manual:
            self._restart_at(self._tape.start)
            return
        self._review()
        while self._listener.frames and not self._must_wait():
            self._on_frame(*self._listener.frames.popleft())
            self._review()
        if self._turn:
            self._turn.caption()
        self._listener.keep_up()

    def _on_frame(self, end: int, probability: float) -> None:
        context = self._context
        settings, config = context.settings, context.config.turns
        start, self._position = self._position, end
        threshold = settings.threshold
        if self._turn:
            threshold = max(threshold - config.hysteresis, threshold / 2)
        frame = Frame(
            self._tape,
            start,
            end,
            probability,
            is_speech=probability >= threshold,
            in_turn=self._turn is not None,
            is_taken=self.is_taken,
            agent_speaks=self._responder.is_speaking,
            agent_is_busy=self._dialogue.is_busy,
        )
        is_echo = self._responder.echo.masks(frame, context.now)
        voiced = self._foreground.admits(frame, is_echo=is_echo)
        if self._turn or self._dialogue.is_busy:
            self._idle_since = end
        if not self._turn and not voiced:
            self._silent_until = end
            self._tape.forget_before(end - settings.pre_roll_ms * SAMPLES_PER_MS)
            self._check_idle()
        elif not self._turn and self._ms_since(self._silent_until) >= config.min_speech_ms:
            over_reply = self._responder.is_uninterruptible or (
                self._responder.reply is not None and settings.interruptible
            )
            may_be_echo = self._responder.echo.is_possible(context.now)
            self._turn = Turn(
                context,
                self._tape,
                self._silent_until,
                over_reply=over_reply,
                may_be_echo=may_be_echo,
            )
            if not (over_reply or may_be_echo):
                self._confirm(self._turn)
        if self._turn and voiced:
            self._turn.voice(end)
            self._responder.drop_speculation()

    def _review(self) -> None:
        """Act on the turn in progress, after a frame or a job's result."""
        if (turn := self._turn) is None:
            return
        settings, config = self._context.settings, self._context.config.turns
        semantic = settings.turn_detection == "semantic"
        must_end = self._context.now >= self._input_stops_at() or self._is_overlong(turn)
        pause_ms = math.inf if must_end else self._ms_since(turn.voiced_until)
        if pause_ms and pause_ms >= min(config.look_after_ms, settings.silence_ms):
            if self._hangs_on_words(turn):
                turn.read(self._position, judged=semantic and config.audio_judge)
            elif config.speculate and self._tape.end - self._position < _BACKLOG:
                turn.read(self._position, speculative=True)

        if not turn.item_id:
            responder = self._responder
            verdict = turn.deferred or turn.is_meant(
                responder.echo, any_word=not responder.is_speaking
            )
            # Clients stop playing when they learn of the caller's speech, so that news waits too.
            turn.deferred = bool(verdict) and responder.is_uninterruptible
            if turn.deferred:
                return
            if verdict:
                self._confirm(turn)
            else:
                over = turn.is_read and pause_ms >= min(_DISMISS_AFTER_MS, settings.silence_ms)
                if verdict is False or over:
                    self._let_go(turn)
                return

        answers = self._context.answers_turns
        if pause_ms and pause_ms >= turn.patience_ms():
            reading = turn.take_reading(self._position)
            self._let_go(turn)
            self._dialogue.add_turn(turn.item_id, reading, turn.voiced_at, answer=answers)
        elif turn.reading and turn.reading.done and answers and config.speculate:
            self._dialogue.speculate(turn.reading, turn.voiced_at)

    def _must_wait(self) -> bool:
        """Whether the next frame waits: for a reply, or for words that may end the turn."""
        if (turn := self._turn) is None:
            return False
        if turn.deferred or not turn.reading or turn.is_read:
            return turn.deferred
        paused = self._ms_since(turn.voiced_until) >= self._context.settings.silence_ms
        return self._hangs_on_words(turn) and (paused or self._is_overlong(turn))

    def _hangs_on_words(self, turn: Turn) -> bool:
        return self._context.settings.turn_detection == "semantic" or not turn.item_id

    def _is_overlong(self, turn: Turn) -> bool:
        return self._ms_since(turn.start) >= self._context.config.turns.max_turn_s * 1000

    def _confirm(self, turn: Turn) -> None:
        turn.stop_glancing()
        turn.item_id = self._dialogue.conversation.new_id()
        self._context.emit(events.SpeechStarted(turn.item_id, turn.start // SAMPLES_PER_MS))
        self._dialogue.yield_floor()

    def _let_go(self, turn: Turn) -> None:
        turn.drop()
        if turn.item_id:
            self._foreground.note_turn()
            self._context.emit(events.SpeechStopped(turn.item_id, self._position // SAMPLES_PER_MS))
        self._tape.forget_before(turn.voiced_until)
        self._turn, self._silent_until = None, self._position

    def _restart_at(self, position: int) -> None:
        if turn := self._turn:
            self._position = max(self._position, position)
            turn.voiced_until = position
            self._let_go(turn)
            self._responder.drop_speculation()
        self._tape.forget_before(position)
        self._listener.skip_to(position)
        self._position = self._silent_until = self._idle_since = position

    def _check_idle(self) -> None:
        timeout_ms = self._context.settings.idle_timeout_ms
        if (
            timeout_ms
            and self._responder.has_replied
            and self._ms_since(self._idle_since) >= timeout_ms
        ):
            self._dialogue.add_silence(
                self._idle_since // SAMPLES_PER_MS, self._position // SAMPLES_PER_MS
            )
            self._idle_since = self._position

    def _input_stops_at(self) -> float:
        """A client may stop sending in mid-turn, as when it mutes. The clock then ends the turn."""
        if not self._turn or self._tape.end - self._position >= _BACKLOG // 4:
            return math.inf
        return self._input_at + self._context.config.turns.input_timeout_s

    def _ms_since(self, position: int) -> float:
        return (self._position - position) / SAMPLES_PER_MS
