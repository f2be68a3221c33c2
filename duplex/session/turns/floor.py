"""The floor is the right to speak. Here the server decides who holds it."""

import math

from duplex.session import events
from duplex.session.context import Context
from duplex.session.events import RefusedError
from duplex.session.languages.language import is_spelled
from duplex.session.listening.echo import Echo
from duplex.session.listening.foreground import Foreground
from duplex.session.listening.input_buffer import SAMPLES_PER_MS, Frame, InputBuffer
from duplex.session.listening.transcription import Transcription
from duplex.session.listening.vad import VadJob
from duplex.session.speaking.response import Response
from duplex.session.turns import end_of_turn
from duplex.session.turns.barge_in import is_symbols
from duplex.session.turns.continuation import Continuation, LastTurn
from duplex.session.turns.dialogue import Dialogue
from duplex.session.turns.overheard import Overheard, OverheardSound
from duplex.session.turns.turn import Turn
from duplex.stage.payloads import LISTEN_RATE_HZ

_MIN_COMMIT_MS = 100
# A sound with no words in it is over after this long. Less would cut "So... what about" in two.
_DISMISS_AFTER_MS = 300
# With this much audio waiting, the next frames will settle a pause sooner than a speculation could.
_BACKLOG = LISTEN_RATE_HZ
_FLOOD = 10 * LISTEN_RATE_HZ
_CALL_ENDED = "the call ended first"
_MAX_GATHERED_MS = 64


class ServerFloor:
    """The `ServerFloor` follows the input frame by frame, and begins and ends the turns.

    It counts in samples, so a turn is the same however fast its audio arrives. Only a recogniser
    that falls behind a live caller can make one turn of two.
    """

    def __init__(self, context: Context, dialogue: Dialogue) -> None:
        self._context = context
        self._dialogue = dialogue
        self._responder = dialogue.responder
        self._buffer = InputBuffer(context.settings.input_format)
        self._vad = VadJob(context, self._buffer)
        self._echo = Echo(self._responder.speaker)
        self._foreground = Foreground(context)
        self._overheard = Overheard(context)
        self._turn: Turn | None = None
        self._last_turn = LastTurn(context, dialogue)
        self._position = 0  # how far the input buffer has been decided
        self._silent_until = 0
        self._idle_since = 0
        self._input_at = 0.0
        # With a leading model and no detector, this floor never advances.
        self._has_caught_up = not context.config.abilities.detects_speech

    @property
    def is_free(self) -> bool:
        """The agent does not speak over what the caller has said, though it be still unheard."""
        return self._turn is None and (self._has_caught_up or not self._context.has_backlog)

    @property
    def is_taken(self) -> bool:
        return bool(self._turn and self._turn.item_id)

    @property
    def is_contested(self) -> bool:
        """A sound over the reply may be an interruption. Endless noise does not stay one."""
        turn, max_ms = self._turn, self._context.config.turns.max_pause_ms
        if not turn or turn.item_id or self._responder.is_uninterruptible:
            return False
        return turn.over is not None and turn.wordless_ms < max_ms

    @property
    def is_waiting(self) -> bool:
        """Something other than new input may give it work."""
        return bool(self._overheard.sounds) or self._vad.retry_at < math.inf

    @property
    def wake_at(self) -> float:
        stops_at = self._input_stops_at()
        if self._turn and self._turn.deferred and not self._responder.is_uninterruptible:
            return self._context.now
        if self._overheard.sounds and not self._responder.current:
            return self._context.now
        return min(self._vad.retry_at, stops_at if stops_at > self._context.now else math.inf)

    @property
    def is_pausing(self) -> bool:
        return self._turn is not None and self._position != self._turn.voiced_until

    @property
    def may_end_turn(self) -> bool:
        """The input that has not been decided yet may complete the pause that ends the turn."""
        turn, settings = self._turn, self._context.settings
        if turn is None or not self.is_pausing:
            return False
        pause_ms = (self._buffer.end - turn.voiced_until) / SAMPLES_PER_MS
        return settings.turn_detection == "semantic" or pause_ms >= settings.silence_ms

    @property
    def is_between_turns(self) -> bool:
        is_detecting = self._context.settings.turn_detection != "manual"
        return is_detecting and self._turn is None and self._position == self._silent_until

    @property
    def missing_samples(self) -> int:
        """No turn can begin, pause or end until this much more input has come."""
        config, turn = self._context.config.turns, self._turn
        if turn is None:
            since, wait_ms = self._silent_until, config.min_speech_ms
        else:
            first_look_ms = min(config.look_after_ms, self._context.settings.silence_ms)
            is_plain = turn.item_id and self._position == turn.voiced_until
            since, wait_ms = turn.voiced_until, first_look_ms if is_plain else 0
        return self._vad.missing_samples(since, min(wait_ms, _MAX_GATHERED_MS) * SAMPLES_PER_MS)

    @property
    def _is_live(self) -> bool:
        """Hardly any of the input is waiting to be decided."""
        return self._buffer.end - self._position < _BACKLOG // 4

    def append(self, audio: bytes) -> None:
        self._input_at = self._context.now
        self._buffer.append_within(audio, self._context.config.turns.max_buffer_s)

    def commit(self) -> None:
        self._buffer.flush()
        turn, start, end = self._turn, self._buffer.start, self._buffer.end
        # What the detector has passed over is only pre-roll, as just after a turn that it ended.
        if end - (start if turn else self._position) < _MIN_COMMIT_MS * SAMPLES_PER_MS:
            raise RefusedError(
                "input_audio_buffer_commit_empty",
                f"there is no speech to commit; a turn needs at least {_MIN_COMMIT_MS} ms",
            )
        if turn and not (turn.item_id or self._responder.is_uninterruptible):
            self._confirm(turn)
        samples, opening = range(start, end), turn.opening if turn else b""
        transcription = Transcription(self._context, self._buffer, samples, opening=opening)
        self._restart_at(end)
        self._dialogue.add_turn(
            turn.item_id if turn else None, transcription, self._context.now, answer=False
        )

    def close(self) -> None:
        """The caller has gone. What they were saying is still transcribed."""
        self._take_answers()
        turn = self._turn
        if turn and (turn.item_id or turn.takes_floor(self._echo, any_word=True) is not False):
            transcription = turn.take_transcription(self._position)
            self._let_go(turn)
            self._dialogue.add_turn(turn.item_id, transcription, turn.voiced_at, answer=False)
        self._vad.stop()

    def abandon(self) -> None:
        """The call is over. Whatever has not become a turn by now is set aside."""
        self._overheard.abandon(_CALL_ENDED)
        self._foreground.end_stretch()
        if turn := self._turn:
            span_ms = turn.start // SAMPLES_PER_MS, self._position // SAMPLES_PER_MS
            self._overheard.set_aside(turn.transcription, span_ms, _CALL_ENDED)

    def clear(self) -> None:
        self._buffer.flush()
        self._restart_at(self._buffer.end)
        self._context.emit(events.InputCleared())

    def advance(self) -> None:
        """Follow the settings, decide what can be decided, and keep the detector fed."""
        self._buffer.set_format(self._context.settings.input_format)
        if self._input_at == math.inf or not self._context.link_up:
            self._input_at = self._context.now if self._context.link_up else math.inf
        is_manual = self._context.settings.turn_detection == "manual"
        self._context.is_flooding = not is_manual and self._buffer.end - self._position > _FLOOD
        if self._overheard.sounds and not self._responder.current:
            self._take_answers()
        if is_manual:
            self._restart_at(self._buffer.start)
            self._has_caught_up |= self._context.link_up
            return
        self._review()
        while self._vad.frames and not (self._turn and self._must_wait(self._turn)):
            self._on_frame(*self._vad.frames.popleft())
            self._review()
        if self._turn:
            self._turn.report_partials()
        self._vad.keep_up()
        self._has_caught_up |= self._is_live and self._context.link_up

    def _on_frame(self, end: int, probability: float) -> None:
        context = self._context
        settings, config = context.settings, context.config.turns
        start, self._position = self._position, end
        threshold = settings.threshold
        if self._turn:
            threshold = max(threshold - config.hysteresis, threshold / 2)
        frame = Frame(
            self._buffer,
            start,
            end,
            probability,
            is_speech=probability >= threshold,
            in_turn=self._turn is not None,
            is_taken=self.is_taken,
            agent_speaks=self._responder.is_speaking,
            agent_is_busy=self._dialogue.is_busy,
        )
        is_echo = self._echo.masks(frame, context.now)
        self._foreground.forget_faint(until=self._echo.found_until)
        voiced = self._foreground.admits(frame, is_echo=is_echo)
        if self._turn or frame.agent_is_busy:
            self._idle_since = end
        if not (self._turn or voiced) and self._foreground.is_undecided:
            return
        if not self._turn and not voiced:
            self._silent_until = end
            self._buffer.forget_before(end - settings.pre_roll_ms * SAMPLES_PER_MS)
            self._check_idle()
        elif not self._turn and self._ms_since(self._silent_until) >= config.min_speech_ms:
            may_stop = self._responder.is_uninterruptible or settings.interruptible
            over = self._responder.current if may_stop else None
            may_be_echo = self._echo.is_possible(context.now)
            continuation = self._last_turn.continuation(end, over)
            expectation = self._last_turn.expectation(end, over, continuation)
            self._turn = Turn(
                context,
                self._buffer,
                self._silent_until,
                over,
                continuation,
                may_be_echo,
                expectation,
            )
            if not (over or may_be_echo):
                self._confirm(self._turn)
        if self._turn and voiced:
            self._turn.voice(end)
            self._responder.speculator.drop()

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
                turn.transcribe(self._position, judged=semantic and config.audio_judge)
            elif config.speculate and self._buffer.end - self._position < _BACKLOG:
                turn.transcribe(self._position, speculative=True)

        if not turn.item_id:
            responder = self._responder
            verdict = turn.deferred or turn.takes_floor(
                self._echo, any_word=not responder.is_speaking
            )
            # Clients stop playing when they learn of the caller's speech, so that news waits too.
            turn.deferred = bool(verdict) and responder.is_uninterruptible
            if turn.deferred:
                return
            if verdict:
                self._confirm(turn)
            else:
                has_paused = pause_ms >= min(_DISMISS_AFTER_MS, settings.silence_ms)
                if verdict is False or (turn.is_transcribed and has_paused):
                    self._pass_over(turn, is_echo=verdict is False)
                return

        answers = self._context.answers_turns
        if turn.transcription and turn.transcription.done and answers and config.speculate:
            self._dialogue.speculate(turn.transcription, turn.voiced_at)
        if not pause_ms or (self._foreground.may_go_on and not must_end):
            return
        speculation = self._responder.speculator.speculation
        if pause_ms >= turn.required_pause_ms(speculation, self._dialogue.last_words):
            transcription = turn.take_transcription(self._position)
            self._last_turn.note_turn(turn.pcm, turn.voiced_until)
            self._let_go(turn)
            self._dialogue.add_turn(turn.item_id, transcription, turn.voiced_at, answer=answers)

    def _pass_over(self, turn: Turn, *, is_echo: bool) -> None:
        """The sound does not take the floor, but it may still prove to be an answer."""
        span_ms = turn.start // SAMPLES_PER_MS, self._position // SAMPLES_PER_MS
        if is_echo or not (turn.transcription and turn.over):
            self._overheard.set_aside(turn.transcription, span_ms, "it was the agent's own voice")
        else:
            heard, follows_turn = turn.transcription, turn.continuation is not None
            sound = OverheardSound(heard, span_ms, turn.over, turn.over_ms, turn.pcm, follows_turn)
            self._overheard.keep(sound)
            self._last_turn.note_sound(sound, turn.voiced_until)
        self._let_go(turn)

    def _take_answers(self) -> None:
        context, dialogue = self._context, self._dialogue
        for sound in self._overheard.take_answers():
            item_id = dialogue.conversation.new_id()
            context.emit(events.SpeechStarted(item_id, sound.span_ms[0]))
            dialogue.yield_floor()
            context.emit(events.SpeechStopped(item_id, sound.span_ms[1]))
            dialogue.add_turn(item_id, sound.heard, context.now, answer=context.answers_turns)

    def _must_wait(self, turn: Turn) -> bool:
        """Whether the next frame waits: for a reply, or for words that may end the turn."""
        if turn.deferred or not turn.transcription or turn.is_transcribed:
            return turn.deferred
        settings = self._context.settings
        pause_ms: float = settings.silence_ms
        if turn.item_id:
            # A live caller may go on before the words come, and each wait would put us behind.
            shortest_ms = min(pause_ms, end_of_turn.wait_ms("question", settings))
            pause_ms = math.inf if self._is_live else shortest_ms
        paused = self._ms_since(turn.voiced_until) >= pause_ms
        return self._hangs_on_words(turn) and (paused or self._is_overlong(turn))

    def _hangs_on_words(self, turn: Turn) -> bool:
        return self._context.settings.turn_detection == "semantic" or not turn.item_id

    def _is_overlong(self, turn: Turn) -> bool:
        return self._ms_since(turn.start) >= self._context.config.turns.max_turn_s * 1000

    def _confirm(self, turn: Turn) -> None:
        turn.stop_probing()
        goes_on, words = turn.continuation not in (None, Continuation.RECENT), turn.latest_words
        if turn.over and is_symbols(words, self._context.language):
            # The sounds just before a letter or a digit were probably others, misheard as hums.
            if run := self._overheard.take_run(turn.start // SAMPLES_PER_MS, turn.over):
                turn.open_with(run)
            goes_on |= bool(turn.continuation and (run or is_spelled(words)))
        self._take_answers()
        if goes_on and turn.over and turn.over.item.sent_ms and not turn.over.is_played:
            self._withdraw(turn.over, words)
        turn.item_id = self._dialogue.conversation.new_id()
        self._context.emit(events.SpeechStarted(turn.item_id, turn.start // SAMPLES_PER_MS))
        self._dialogue.yield_floor()

    def _withdraw(self, reply: Response, words: str) -> None:
        """We cut in. Unless the caller is objecting to the reply, the model is not shown it."""
        if words and not self._context.language.begins_with_stop_word(words):
            reply.item.cut_in = True
            what, reason = "a reply was left out of the prompt", "the caller had only paused"
            self._context.set_aside(what, reason, (reply.item.id,))

    def _let_go(self, turn: Turn) -> None:
        turn.drop()
        if turn.item_id:
            self._foreground.note_turn()
            self._context.emit(events.SpeechStopped(turn.item_id, self._position // SAMPLES_PER_MS))
        self._buffer.forget_before(turn.voiced_until)
        self._turn, self._silent_until = None, self._position

    def _restart_at(self, position: int) -> None:
        if turn := self._turn:
            self._position = max(self._position, position)
            turn.voiced_until = position
            self._let_go(turn)
            self._responder.speculator.drop()
        self._buffer.forget_before(position)
        self._foreground.forget_faint(until=position)
        self._vad.skip_to(position)
        self._position = self._silent_until = self._idle_since = position

    def _check_idle(self) -> None:
        timeout_ms = self._context.settings.idle_timeout_ms
        if (
            timeout_ms
            and self._responder.has_responded
            and self._ms_since(self._idle_since) >= timeout_ms
        ):
            self._dialogue.add_silence(
                self._idle_since // SAMPLES_PER_MS, self._position // SAMPLES_PER_MS
            )
            self._idle_since = self._position

    def _input_stops_at(self) -> float:
        """A client may stop sending in mid-turn, as when it mutes. The clock then ends the turn."""
        if not (self._turn and self._is_live):
            return math.inf
        return self._input_at + self._context.config.turns.input_timeout_s

    def _ms_since(self, position: int) -> float:
        return (self._position - position) / SAMPLES_PER_MS
