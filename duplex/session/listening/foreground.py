"""The caller's speech is told from speech in the background."""

import math
from collections import deque

from duplex.audio.formats import Samples, from_pcm16
from duplex.session.context import Context
from duplex.session.listening.faint_speech import LONG_PAUSE_S, MIN_WORD_S, PAUSE_S, FaintSpeech
from duplex.session.listening.input_buffer import Frame
from duplex.session.listening.talker import MEMORY_FRAMES, Talker, level_of, loudest, pitches_of
from duplex.session.listening.voice import Voice
from duplex.stage.payloads import LISTEN_RATE_HZ

# Speech that is further than this below the caller's level is faint.
_MARGIN_DB = 13
# Over a known background the margin narrows to clear it, and its peaks, by this much.
_CLEARANCE_DB = 8
_MIN_MARGIN_DB = 9
# Faint speech belongs to the word before it for this long, or over a background only until a pause.
_HOLD_S = 0.8
# The level follows frames that the detector is sure of, and rises only with a few vowel frames,
# which a short word has and most noises lack.
_SURE = 0.9
_MIN_VOWELS_TO_RISE = 3
_OPENING_FRAMES = 12
# A word may have no clear pitch either, but it stays loud for longer than this.
_MAX_KNOCK_FRAMES = 2

# Faint speech is a background once there is this much, until the line has been without it so long.
_MIN_BACKGROUND_S = 0.4
_BACKGROUND_MEMORY_S = 6.0
# A caller who is not heard says a little, waits, and tries again. A television goes on.
_WAIT_S = 1.5
_MAX_TRY_S = 5.0
_TELEVISION_MEMORY_S = 20.0
_MAX_UNDETECTED_S, _MAX_UNDETECTED_DB = 2.0, 6
# Faint speech is more in doubt if it comes later than this after a reply, and less with each try.
_DUE_S = 4.0
_DOUBT_IF_LATE, _DOUBT_OVER_BACKGROUND, _TRUST_PER_TRY = 0.15, 0.4, 0.3
_NOISE_RATE = 0.04
_MIN_OVER_NOISE_DB = 6  # steady noise does not swing so far


class Foreground:
    """The `Foreground` follows the caller's voice, and sets aside faint speech by others."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._level_db = -math.inf  # as of the last turn
        self._voice = Voice()
        self._turn_db = -math.inf  # as of this frame
        self._talker = Talker()
        self._tail = Talker()  # the faint frames that the turn has taken in since its last loud one
        self._opening_db: list[float] = []
        self._background_db: deque[float] = deque(maxlen=MEMORY_FRAMES)
        self._background_until_s = self._near_at_s = self._due_until_s = -math.inf
        self._stretch: FaintSpeech | None = None
        self._ignored_tries = 0
        self._talked_on_until_s = -math.inf  # the end of the last stretch too long for a try
        self._loud_frames = 0  # in a row, up to the latest
        self._noise_db = -100.0
        self._recent_db = deque([self._noise_db], maxlen=3)
        self._now_s = 0.0

    @property
    def is_undecided(self) -> bool:
        """The latest frames may yet be admitted as the start of a turn, so they must be kept."""
        return bool(self._stretch and self._stretch.is_undecided)

    @property
    def may_go_on(self) -> bool:
        """The turn has run into faint speech, which may yet prove to be more of it."""
        return bool(self._stretch and self._stretch.is_undecided and self._stretch.follows_turn)

    def admits(self, frame: Frame, *, is_echo: bool) -> bool:
        """Return whether a frame is the caller's speech. Every frame must be shown, in order."""
        self._now_s = now_s = frame.end / LISTEN_RATE_HZ
        if frame.agent_is_busy or is_echo:
            self._due_until_s = now_s + _DUE_S
        if stretch := self._stretch:
            max_gap_s = _WAIT_S if stretch.speech_s >= MIN_WORD_S else LONG_PAUSE_S
            if now_s - stretch.end_s >= max_gap_s:
                self.end_stretch()
        if not frame.in_turn and now_s - self._near_at_s > PAUSE_S:
            self._turn_db, self._near_at_s = self._level_db, -math.inf
            if not self._talker.is_empty:
                self._talker, self._opening_db = Talker(), []
        if is_echo:
            return False
        samples = from_pcm16(frame.pcm)
        level_db = level_of(samples)
        self._recent_db.append(level_db)
        is_near = frame.is_speech and self._is_near(frame)
        self._loud_frames = self._loud_frames + 1 if is_near else 0
        if not frame.is_speech:
            self._noise_db += _NOISE_RATE * (level_db - self._noise_db)
            if self._goes_on_undetected(level_db):
                self._add_faint(frame, samples, level_db)
        # With held speech before it, one loud frame would be long enough to begin a turn.
        elif is_near and (self._loud_frames > 1 or frame.in_turn or not self.is_undecided):
            return self._follow(frame, samples, level_db)
        elif frame.in_turn and now_s - self._near_at_s <= self._hold_s:
            self._tail.add(samples, level_db)
            return True
        else:
            self._add_faint(frame, samples, level_db)
        return self._stretch is not None and self._admits_faint(self._stretch, frame)

    def forget_faint(self, until: int) -> None:
        """Faint speech that was echo, or has left the buffer, must not be admitted later."""
        stretch = self._stretch
        if stretch and stretch.is_undecided and stretch.end_s <= until / LISTEN_RATE_HZ:
            self._stretch = None

    def end_stretch(self) -> None:
        """Set aside the faint speech in progress, if there is any."""
        stretch, self._stretch = self._stretch, None
        if stretch is None or stretch.speech_s < MIN_WORD_S:
            return
        self._report(stretch)
        is_long = stretch.detected_until_s - stretch.start_s > _MAX_TRY_S
        if is_long:
            self._talked_on_until_s = stretch.end_s
        self._ignored_tries = 0 if is_long or stretch.overlaps else self._ignored_tries + 1

    def note_turn(self) -> None:
        """Keep the level and voice of the speech admitted last, which has been committed."""
        heard_db = self._heard_db() if self._talker.levels_db else self._level_db
        if self._level_db == -math.inf:  # what opened a first turn may have been the background
            heard_db = self._talker.level_db
        if self._has_background:
            lowest_db = loudest(self._background_db) + _MARGIN_DB
            heard_db = max(heard_db, min(self._level_db, lowest_db))
        self._level_db = self._turn_db = heard_db
        self._voice.learn(self._talker.frames)  # the loud frames alone may be all of a cough
        self._ignored_tries = 0
        self._near_at_s, self._due_until_s = -math.inf, self._now_s + _DUE_S

    @property
    def _has_background(self) -> bool:
        return self._now_s < self._background_until_s

    @property
    def _hold_s(self) -> float:
        return PAUSE_S if self._has_background else _HOLD_S

    def _is_near(self, frame: Frame) -> bool:
        """Whether the latest frame is loud enough to be the caller's."""
        level_db = self._recent_db[-1]
        is_opening = not frame.in_turn and self._near_at_s == -math.inf
        if is_opening and level_db < self._turn_db - _MIN_MARGIN_DB:
            # A distant talker's stressed syllable gets this far too, but only for an instant.
            level_db = sum(self._recent_db) / len(self._recent_db)
        return level_db >= self._gate_db()

    def _goes_on_undetected(self, level_db: float) -> bool:
        """The detector loses a distant voice for seconds at a time, but its sound does not stop."""
        stretch = self._stretch
        if stretch is None or stretch.speech_s < MIN_WORD_S:
            return False
        if self._now_s - stretch.detected_until_s > _MAX_UNDETECTED_S:
            return False  # it may be music, which must not join a caller's tries into one stretch
        is_alike = abs(level_db - stretch.talker.level_db) < _MAX_UNDETECTED_DB
        return is_alike and level_db > self._noise_db + _MIN_OVER_NOISE_DB

    def _gate_db(self) -> float:
        gate_db = self._turn_db - _MARGIN_DB
        if self._has_background:
            clear_db = loudest(self._background_db) + _CLEARANCE_DB
            return max(gate_db, min(clear_db, self._turn_db - _MIN_MARGIN_DB))
        if self._stretch and self._stretch.is_alone and self._stretch.speech_s >= MIN_WORD_S:
            return self._turn_db - _MIN_MARGIN_DB  # a stressed syllable is no change of talker
        return gate_db

    def _follow(self, frame: Frame, samples: Samples, level_db: float) -> bool:
        """Take in a frame that is loud enough, and return whether it is the caller's."""
        if not frame.in_turn:
            # The detector is already tripped by a background, so a door would pass for speech.
            may_be_knock = self._has_background and self._loud_frames <= _MAX_KNOCK_FRAMES
            if may_be_knock and math.isnan(*pitches_of([samples])):
                return False
            if not (frame.agent_speaks or self._has_background):
                self._turn_db = -math.inf  # each turn on a quiet line is measured afresh
        self._near_at_s = self._now_s
        if not self._tail.is_empty:
            self._tail = Talker()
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
            self._stretch = self._begin_stretch(frame)
            if not self._has_background:
                self._background_db.clear()
        stretch = self._stretch
        stretch.add(frame, samples, level_db)
        self._background_db.append(level_db)
        if not stretch.is_alone and stretch.speech_s >= _MIN_BACKGROUND_S:
            self._background_until_s = self._now_s + _BACKGROUND_MEMORY_S
            if not stretch.is_undecided:
                self._report(stretch)

    def _begin_stretch(self, frame: Frame) -> FaintSpeech:
        talker, caller, caller_db = Talker(), self._voice, self._level_db
        if frame.in_turn:
            talker, self._tail = self._tail, talker
            caller, caller_db = caller.including(self._talker.frames), self._turn_db
        doubt, noise_db = self._prior_doubt(), self._noise_db
        return FaintSpeech(
            frame, talker, caller, caller_db=caller_db, prior_doubt=doubt, noise_db=noise_db
        )

    def _prior_doubt(self) -> float:
        """Return what is held against faint speech that begins now, before it is heard."""
        if self._now_s - self._talked_on_until_s < _TELEVISION_MEMORY_S:
            return _DOUBT_OVER_BACKGROUND - _TRUST_PER_TRY * self._ignored_tries
        if self._ignored_tries:
            return -_TRUST_PER_TRY * self._ignored_tries
        if self._has_background:
            return _DOUBT_OVER_BACKGROUND
        return _DOUBT_IF_LATE if self._now_s > self._due_until_s else 0

    def _admits_faint(self, stretch: FaintSpeech, frame: Frame) -> bool:
        """If a stretch proves to be the caller's, follow the caller at its level."""
        fall_db = self._recent_db[0] - self._recent_db[-1]
        if not stretch.proves_to_be_caller(frame, fall_db):
            return False
        if frame.in_turn:
            self._voice.learn(self._talker.frames)
        else:
            self._opening_db = list(stretch.talker.levels_db)
        self._talker = stretch.talker
        self._turn_db, self._near_at_s = stretch.talker.level_db, self._now_s
        self._stretch, self._tail, self._background_until_s = None, Talker(), -math.inf
        return True

    def _report(self, stretch: FaintSpeech) -> None:
        if stretch.is_reported:
            return
        stretch.is_reported = True
        below_db = self._turn_db - loudest(self._background_db)
        reason = f"it is {below_db:.0f} dB below the caller"
        span_ms = round(1000 * stretch.start_s), round(1000 * stretch.end_s)
        self._context.set_aside("background speech", reason, span_ms=span_ms)
