"""Faint speech is either a caller who has got quieter, or somebody else."""

from duplex.audio.formats import Samples
from duplex.session.listening.input_buffer import Frame
from duplex.session.listening.talker import Talker
from duplex.session.listening.voice import Voice
from duplex.stage.payloads import LISTEN_RATE_HZ

MIN_WORD_S = 0.15
# Faint speech is judged at a short pause, or when it has lasted a while. If it is in doubt then, it
# is heard out, up to a pause like that at the end of a turn.
PAUSE_S, LONG_PAUSE_S = 0.2, 0.45
_FIRST_LOOK_S, _MAX_UNDECIDED_S = 1.5, 2.5
# Over a reply or at the end of a turn it is judged once, when there is this much. While it is held,
# it would become the start of whatever the caller said.
_MAX_OVERLAPPING_S = 0.8
# Babble trips the detector only now and then. Unlike a caller, it is no louder when it does.
_MIN_OVER_NOISE_DB = 14

# Doubt is measured like the distance between two voices, and the other signs add to that.
_MAX_DOUBT, _MAX_EARLY_DOUBT, _MAX_OVERLAPPING_DOUBT = 0.95, 0.7, 0.8
# A word or two of the caller's may be unlike their voice, but a sentence seldom is.
_DOUBT_PER_S, _TELLING_S = 0.2, 1.5
_DOUBT_PER_DB, _NEUTRAL_DROP_DB = 0.03, 20
_DOUBT_IF_INTERRUPTING = 0.3
_DOUBT_AFTER_TURN = 0.15  # a television that ran through the turn is part of its voice
_DOUBT_IF_REVERBERANT, _MIN_FALL_DB = 0.15, 17


class FaintSpeech:
    """`FaintSpeech` is one stretch of it, with no long gap. Times are seconds of input."""

    def __init__(
        self,
        frame: Frame,
        talker: Talker,
        caller: Voice,
        *,
        caller_db: float,
        prior_doubt: float,
        noise_db: float,
    ) -> None:
        """`talker` has the faint frames that a turn took in before this one, if there are any."""
        self.start_s = self.end_s = self.detected_until_s = frame.start / LISTEN_RATE_HZ
        self.speech_s = 0.0
        self.talker = talker
        self.overlaps = self.is_reported = False
        self.is_undecided = True
        self._caller, self._caller_db = caller, caller_db
        self.follows_turn = frame.in_turn
        self._prior_doubt, self._noise_db = prior_doubt, noise_db
        self._fall_db = 0.0  # the most that the level has fallen in two frames
        self._distance: float | None = None  # None until the latest frames have been compared

    @property
    def is_alone(self) -> bool:
        """It is being heard out, with nobody else speaking."""
        return self.is_undecided and not self.overlaps

    def add(self, frame: Frame, samples: Samples, level_db: float) -> None:
        self.end_s = frame.end / LISTEN_RATE_HZ
        self.speech_s += (frame.end - frame.start) / LISTEN_RATE_HZ
        self.overlaps |= frame.agent_speaks or frame.in_turn
        if not frame.is_speech:
            return
        self.detected_until_s = self.end_s
        if self.is_undecided:
            self.talker.add(samples, level_db)
            self._distance = None

    def proves_to_be_caller(self, frame: Frame, fall_db: float) -> bool:
        """Return whether this is now known to be the caller. It is asked after every frame."""
        if not self.is_undecided:
            return False
        self._fall_db = max(self._fall_db, fall_db)
        now_s = frame.end / LISTEN_RATE_HZ
        age_s, pause_s = now_s - self.start_s, now_s - self.end_s
        is_heard_out = pause_s >= LONG_PAUSE_S or age_s >= _MAX_UNDECIDED_S
        is_word = self.speech_s >= MIN_WORD_S
        if frame.agent_speaks or self.follows_turn:
            is_long = max(self.end_s - self.start_s, self.talker.seconds) > _MAX_OVERLAPPING_S
            is_due = is_heard_out or (is_long and is_word)
            self.is_undecided, early_doubt = not is_due, _MAX_OVERLAPPING_DOUBT
        else:
            is_due = age_s >= _FIRST_LOOK_S or pause_s >= PAUSE_S
            self.is_undecided, early_doubt = age_s < _MAX_UNDECIDED_S, _MAX_EARLY_DOUBT
        if not (is_due and is_word and self.talker.level_db >= self._noise_db + _MIN_OVER_NOISE_DB):
            return False
        doubt = self._doubt() + _DOUBT_IF_INTERRUPTING * frame.agent_speaks
        return doubt < (_MAX_DOUBT if is_heard_out else early_doubt)

    def _doubt(self) -> float:
        talker, caller_db = self.talker, self._caller_db
        if self._distance is None:
            self._distance = self._caller.distance(talker.loud_frames)
        # A room lets a sound die away only slowly. Noise hides the fall too, so less is asked then.
        is_reverberant = self._fall_db < min(_MIN_FALL_DB, (talker.level_db - self._noise_db) / 2)
        # The loudest tenth of the frames give the level, since a short word has few that are loud.
        peak_db = sorted(talker.levels_db, reverse=True)[len(talker.levels_db) // 10]
        return (
            self._prior_doubt
            + self._distance
            + _DOUBT_AFTER_TURN * self.follows_turn
            + _DOUBT_PER_S * min(self.speech_s, _TELLING_S)
            + _DOUBT_PER_DB * (caller_db - peak_db - _NEUTRAL_DROP_DB)
            + _DOUBT_IF_REVERBERANT * is_reverberant
        )
