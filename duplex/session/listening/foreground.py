"""The caller's speech is told from speech in the background."""

import math
from collections import deque

from duplex.audio.formats import Samples, from_pcm16
from duplex.session.context import Context
from duplex.session.listening.input_buffer import Frame
from duplex.session.listening.talker import (
    MEMORY_FRAMES,
    Talker,
    Voice,
    level_of,
    loudest,
    pitches_of,
)
from duplex.stage.payloads import LISTEN_RATE_HZ

# Speech that is further than this below the caller's level is faint.
_MARGIN_DB = 13
# Over a known background the margin narrows to clear it, and its peaks, by this much.
_CLEARANCE_DB = 8
_MIN_MARGIN_DB = 9
# Faint speech belongs to the word before it for this long, or over a background only until a pause.
_HOLD_S = 0.8
_PAUSE_S = 0.2
# The level follows frames that the detector is sure of, and rises only with more vowel frames than
# a cough has.
_SURE = 0.9
_MIN_VOWELS_TO_RISE = 6
_OPENING_FRAMES = 12

# Faint speech is a background once there is this much, until the line has been without it so long.
_MIN_BACKGROUND_S = 0.4
_BACKGROUND_MEMORY_S = 6.0
_MIN_WORD_S = 0.15
# A caller who is not heard says a little, waits, and tries again. A television goes on.
_WAIT_S = 1.5
_MAX_TRY_S = 5.0
# Faint speech that raises any doubt is heard out, up to a pause like that at the end of a turn.
_LONG_PAUSE_S = 0.45
_MAX_UNDECIDED_S = 2.5
# Faint speech is doubted if it comes later than this after a reply, if its voice is further than
# this from the caller's, or if its level never falls this far in two frames.
_DUE_S = 4.0
_MAX_VOICE_DISTANCE = 21.5
_MIN_FALL_DB = 17
# A word or two of the caller's may be unlike their voice. A second of speech hardly ever is.
_MIN_STRANGER_FRAMES = 30
# Babble trips the detector only now and then. Unlike a caller, it is no louder when it does.
_MIN_OVER_NOISE_DB = 14
_NOISE_RATE = 0.04


class Stretch:
    """A `Stretch` is faint speech with no long gap in it. Times are seconds of input."""

    def __init__(self, frame: Frame, *, was_due: bool, noise_db: float) -> None:
        self.start_s = self.end_s = frame.start / LISTEN_RATE_HZ
        self.speech_s = self.fall_db = 0.0
        self.was_due, self.noise_db = was_due, noise_db
        self.talker = Talker()
        self.is_other_voice: bool | None = None
        """This is None until the latest frames have been compared with the caller's."""
        self.overlaps = frame.agent_speaks or frame.in_turn
        self.is_undecided = not self.overlaps
        self.is_reported = False

    def doubts(self, caller_db: float, caller: Voice, *, is_first_try: bool) -> int:
        """Count the signs that this is somebody else."""
        # A room lets a sound die away only slowly. Noise hides the fall too, so less is asked then.
        visible_db = (self.talker.level_db - self.noise_db) / 2
        is_distant = self.fall_db < min(_MIN_FALL_DB, visible_db)
        if self.is_other_voice is None:
            self.is_other_voice = caller.distance(self.talker) > _MAX_VOICE_DISTANCE
        is_sure = is_first_try and len(self.talker.loud_frames) >= _MIN_STRANGER_FRAMES
        # Callers hardly ever drop this far, so it is enough by itself. The loudest tenth of the
        # frames must show it, since a short word has only one or two that are loud.
        levels_db = sorted(self.talker.levels_db, reverse=True)
        is_very_faint = levels_db[len(levels_db) // 10] < caller_db - 2 * _MARGIN_DB
        voice_doubts = self.is_other_voice * (2 if is_sure else 1)
        return is_distant + voice_doubts + 2 * is_very_faint + (not self.was_due)


class Foreground:
    """The `Foreground` follows the caller's voice, and sets aside faint speech by others."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._level_db = -math.inf  # as of the last turn
        self._voice = Voice()
        self._turn_db = -math.inf  # as of this frame
        self._talker = Talker()
        self._opening_db: list[float] = []
        self._background_db: deque[float] = deque(maxlen=MEMORY_FRAMES)
        self._background_until_s = self._near_at_s = self._due_until_s = -math.inf
        self._stretch: Stretch | None = None
        self._ignored_tries = 0
        self._noise_db = -100.0
        self._recent_db = deque([self._noise_db], maxlen=3)
        self._now_s = 0.0

    @property
    def is_undecided(self) -> bool:
        """The latest frames may yet be admitted as the start of a turn, so they must be kept."""
        return bool(self._stretch and self._stretch.is_undecided)

    def admits(self, frame: Frame, *, is_echo: bool) -> bool:
        """Return whether a frame is the caller's speech. Every frame must be shown, in order."""
        self._now_s = now_s = frame.end / LISTEN_RATE_HZ
        if frame.agent_is_busy or is_echo:
            self._due_until_s = now_s + _DUE_S
        if self._stretch and now_s - self._stretch.end_s >= _WAIT_S:
            self.end_stretch()
        if not frame.in_turn and now_s - self._near_at_s > _PAUSE_S:
            self._turn_db, self._near_at_s = self._level_db, -math.inf
            if not self._talker.is_empty:
                self._talker, self._opening_db = Talker(), []
        if is_echo:
            return False
        samples = from_pcm16(frame.pcm)
        level_db = level_of(samples)
        self._recent_db.append(level_db)
        if not frame.is_speech:
            self._noise_db += _NOISE_RATE * (level_db - self._noise_db)
        elif self._is_near(frame):
            return self._follow(frame, samples, level_db)
        elif frame.in_turn and now_s - self._near_at_s <= self._hold_s:
            return True
        else:
            self._add_faint(frame, samples, level_db)
        return self._stretch is not None and self._judge(self._stretch)

    def forget_faint(self, until: int) -> None:
        """Faint speech that has proved to be echo must not be admitted as the caller's."""
        stretch = self._stretch
        if stretch and stretch.is_undecided and stretch.end_s <= until / LISTEN_RATE_HZ:
            self._stretch = None

    def end_stretch(self) -> None:
        """Set aside the faint speech in progress, if there is any."""
        stretch, self._stretch = self._stretch, None
        if stretch is None or stretch.speech_s < _MIN_WORD_S:
            return
        self._report(stretch)
        is_try = not stretch.overlaps and stretch.end_s - stretch.start_s <= _MAX_TRY_S
        self._ignored_tries = self._ignored_tries + 1 if is_try else 0
        if is_try and stretch.was_due:
            self._due_until_s = self._now_s + _DUE_S

    def note_turn(self) -> None:
        """Keep the level and voice of the speech admitted last, which has been committed."""
        heard_db = self._heard_db() if self._talker.levels_db else self._level_db
        if self._level_db == -math.inf:  # what opened a first turn may have been the background
            heard_db = self._talker.level_db
        if self._has_background:
            lowest_db = loudest(self._background_db) + _MARGIN_DB
            heard_db = max(heard_db, min(self._level_db, lowest_db))
        self._level_db = self._turn_db = heard_db
        self._voice.learn(self._talker)
        self._ignored_tries = 0
        self._near_at_s, self._due_until_s = -math.inf, self._now_s + _DUE_S

    @property
    def _has_background(self) -> bool:
        return self._now_s < self._background_until_s

    @property
    def _hold_s(self) -> float:
        return _PAUSE_S if self._has_background else _HOLD_S

    def _is_near(self, frame: Frame) -> bool:
        """Whether the latest frame is loud enough to be the caller's."""
        level_db = self._recent_db[-1]
        is_opening = not frame.in_turn and self._near_at_s == -math.inf
        if is_opening and level_db < self._turn_db - _MIN_MARGIN_DB:
            # A distant talker's stressed syllable gets this far too, but only for an instant.
            level_db = sum(self._recent_db) / len(self._recent_db)
        return level_db >= self._gate_db()

    def _gate_db(self) -> float:
        gate_db = self._turn_db - _MARGIN_DB
        if self._has_background:
            clear_db = loudest(self._background_db) + _CLEARANCE_DB
            return max(gate_db, min(clear_db, self._turn_db - _MIN_MARGIN_DB))
        if self._stretch and self._stretch.is_undecided and self._stretch.speech_s >= _MIN_WORD_S:
            return self._turn_db - _MIN_MARGIN_DB  # a stressed syllable is no change of talker
        return gate_db

    def _follow(self, frame: Frame, samples: Samples, level_db: float) -> bool:
        """Take in a frame that is loud enough, and return whether it is the caller's."""
        if not frame.in_turn:
            # The detector is already tripped by a background, so a door would pass for speech.
            if self._has_background and math.isnan(*pitches_of([samples])):
                return False
            if not (frame.agent_speaks or self._has_background):
                self._turn_db = -math.inf  # each turn on a quiet line is measured afresh
        self._near_at_s = self._now_s
        if self._stretch and not self._stretch.is_reported:
            self._stretch = None  # it was the soft start of this speech
        is_sure = frame.probability >= _SURE
        self._talker.add(samples, level_db, is_sure=is_sure)
        if not is_sure:
            return True
        if len(self._opening_db) < _OPENING_FRAMES:
            self._opening_db.append(level_db)
        heard_db = self._heard_db()
        is_settled = len(self._talker.levels_db) == MEMORY_FRAMES
        self._turn_db = heard_db if is_settled else max(heard_db, self._turn_db)
        if max(self._opening_db) < heard_db - _MARGIN_DB and not self._has_background:
            # What opened this turn was the background, and only now has the caller come in.
            self._background_db = deque(self._opening_db, MEMORY_FRAMES)
            self._background_until_s = self._now_s + _BACKGROUND_MEMORY_S
        return True

    def _heard_db(self) -> float:
        """Return the level of the sound in progress, which only a voice can raise."""
        heard_db = self._talker.level_db
        known_db = self._level_db if self._level_db > -math.inf else loudest(self._opening_db)
        if heard_db <= (ceiling_db := max(known_db, self._turn_db)):
            return heard_db
        vowels = sum(each >= heard_db - _MARGIN_DB for each in self._talker.vowels_db)
        return heard_db if vowels >= _MIN_VOWELS_TO_RISE else ceiling_db

    def _add_faint(self, frame: Frame, samples: Samples, level_db: float) -> None:
        if self._stretch is None:
            is_television = self._has_background and not self._ignored_tries
            is_due = self._now_s < self._due_until_s and not is_television
            self._stretch = Stretch(frame, was_due=is_due, noise_db=self._noise_db)
            if not self._has_background:
                self._background_db.clear()
        stretch = self._stretch
        stretch.end_s = self._now_s
        stretch.speech_s += (frame.end - frame.start) / LISTEN_RATE_HZ
        stretch.overlaps |= frame.agent_speaks or frame.in_turn
        self._background_db.append(level_db)
        if stretch.is_undecided:
            stretch.talker.add(samples, level_db)
            stretch.is_other_voice = None
        elif stretch.speech_s >= _MIN_BACKGROUND_S:
            self._background_until_s = self._now_s + _BACKGROUND_MEMORY_S
            self._report(stretch)

    def _judge(self, stretch: Stretch) -> bool:
        """Return whether a stretch is now admitted. It may have one doubt, and one for each try."""
        if not stretch.is_undecided:
            return False
        stretch.fall_db = max(stretch.fall_db, self._recent_db[0] - self._recent_db[-1])
        age_s, pause_s = self._now_s - stretch.start_s, self._now_s - stretch.end_s
        stretch.is_undecided = age_s < _MAX_UNDECIDED_S
        if age_s < _WAIT_S and pause_s < _PAUSE_S:
            return False
        is_heard_out = pause_s >= _LONG_PAUSE_S or not stretch.is_undecided
        tries = self._ignored_tries
        if (
            stretch.speech_s < _MIN_WORD_S
            or stretch.talker.level_db < stretch.noise_db + _MIN_OVER_NOISE_DB
            or stretch.doubts(self._level_db, self._voice, is_first_try=not tries)
            > is_heard_out + tries
        ):
            return False
        self._talker, self._opening_db = stretch.talker, list(stretch.talker.levels_db)
        self._turn_db, self._near_at_s = stretch.talker.level_db, self._now_s
        self._stretch, self._background_until_s = None, -math.inf
        return True

    def _report(self, stretch: Stretch) -> None:
        if stretch.is_reported:
            return
        stretch.is_reported = True
        below_db = self._turn_db - loudest(self._background_db)
        reason = f"from {stretch.start_s:.1f} s, it is {below_db:.0f} dB below the caller"
        self._context.set_aside("background speech", reason)
