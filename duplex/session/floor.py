"""Who holds the floor, when the server decides. Everything here is in input-sample time."""

from dataclasses import dataclass

from duplex.pipeline.payloads import LISTEN_RATE_HZ
from duplex.session import events
from duplex.session.dialogue import Dialogue
from duplex.session.effects import Context
from duplex.session.events import RefusedError
from duplex.session.listener import Listener
from duplex.session.tape import SAMPLES_PER_MS, Tape

_SHORTEST_COMMIT_MS = 100
# A detector's last voiced frame can fall inside a soft final consonant.
_TAIL_MS = 200


@dataclass
class _Turn:
    """The turn that the caller is in the middle of."""

    item_id: str
    start: int  # with its pre-roll
    voiced_until: int


class ServerFloor:
    def __init__(self, context: Context, dialogue: Dialogue) -> None:
        self._context = context
        self._dialogue = dialogue
        self._tape = Tape(context.settings.input_format)
        self.listener = Listener(context, self._tape, self._on_frame)
        self._turn: _Turn | None = None
        self._silent_until = 0
        self._overflowing = False

    @property
    def is_free(self) -> bool:
        return self._turn is None

    @property
    def _detects(self) -> bool:
        return self._context.settings.turn_detection != "manual"

    def append(self, audio: bytes) -> None:
        most_s = self._context.config.turns.max_buffer_s
        full = self._tape.end - self._tape.start > most_s * LISTEN_RATE_HZ
        newly_full, self._overflowing = full and not self._overflowing, full
        if newly_full:
            raise RefusedError(
                "input_audio_buffer_full",
                f"over {most_s:g} s of audio is waiting; more is dropped until a commit or a clear",
            )
        if not full:
            self._tape.append(audio)

    def commit(self) -> None:
        self._tape.flush()
        start, end = self._turn.start if self._turn else self._tape.start, self._tape.end
        # After a turn that the detector committed, all that is left on the tape is pre-roll.
        pre_roll_only = (
            self._detects
            and not self._turn
            and end - self.listener.heard < _SHORTEST_COMMIT_MS * SAMPLES_PER_MS
        )
        if pre_roll_only or end - start < _SHORTEST_COMMIT_MS * SAMPLES_PER_MS:
            raise RefusedError(
                "input_audio_buffer_commit_empty",
                f"there is no speech to commit; a turn needs at least {_SHORTEST_COMMIT_MS} ms",
            )
        item_id = self._stop_speech(end) or self._dialogue.new_item_id()
        self._dialogue.add_turn(item_id, self._tape.read(start, end), answer=False)
        self._restart_at(end)

    def clear(self) -> None:
        self._tape.flush()
        self._stop_speech(self._tape.end)
        self._restart_at(self._tape.end)
        self._context.emit(events.InputCleared())

    def advance(self) -> None:
        """Follow the settings, and keep the detector fed."""
        self._tape.set_format(self._context.settings.input_format)
        if self._detects:
            self.listener.keep_up()
        else:
            self._stop_speech(self._tape.end)
            self.listener.skip_to(self._tape.start)

    def _on_frame(self, start: int, end: int, probability: float) -> None:
        settings, config = self._context.settings, self._context.config.turns
        if (turn := self._turn) is None:
            if probability < settings.threshold:
                self._silent_until = end
                self._tape.forget_before(end - settings.pre_roll_ms * SAMPLES_PER_MS)
            elif (
                end - max(self._silent_until, self._tape.start)
                >= config.min_speech_ms * SAMPLES_PER_MS
            ):
                self._start_speech(end)
            return
        if probability >= max(settings.threshold - config.hysteresis, settings.threshold / 2):
            turn.voiced_until = end
        paused = end - turn.voiced_until >= max(1, settings.silence_ms * SAMPLES_PER_MS)
        if paused or end - turn.start >= config.max_turn_s * LISTEN_RATE_HZ:
            self._end_turn(turn, end)

    def _start_speech(self, voiced_until: int) -> None:
        self._turn = turn = _Turn(self._dialogue.new_item_id(), self._tape.start, voiced_until)
        self._context.emit(events.SpeechStarted(turn.item_id, turn.start // SAMPLES_PER_MS))
        if self._context.settings.interruptible:
            self._dialogue.interrupt()
        self._dialogue.read_ahead()

    def _end_turn(self, turn: _Turn, end: int) -> None:
        self._stop_speech(end)
        spoken_until = min(end, turn.voiced_until + _TAIL_MS * SAMPLES_PER_MS)
        pcm = self._tape.read(turn.start, spoken_until)
        self._dialogue.add_turn(turn.item_id, pcm, answer=self._context.settings.auto_respond)
        self._tape.forget_before(spoken_until)
        self._silent_until = end

    def _stop_speech(self, end: int) -> str | None:
        turn, self._turn = self._turn, None
        if turn:
            self._context.emit(events.SpeechStopped(turn.item_id, end // SAMPLES_PER_MS))
        return turn.item_id if turn else None

    def _restart_at(self, position: int) -> None:
        self._tape.forget_before(position)
        self.listener.skip_to(position)
