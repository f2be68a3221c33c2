"""While a caller speaks, remote stages are told to expect work, so that they can connect."""

import math
from collections.abc import Callable, Sequence

from duplex.config.schema import Config
from duplex.server.observer import Observer
from duplex.session import events
from duplex.session.core import Input, JobOutput
from duplex.session.effects import Effect
from duplex.stage.contract import EXPECT_EVERY_S
from duplex.stage.payloads import Activity

_MIN_SPEECH_PROBABILITY = 0.5


class Herald(Observer):
    """A `Herald` announces one session's speech. Where no detector listens, any audio counts."""

    def __init__(self, config: Config, announce: Callable[[], None]) -> None:
        self._announce = announce
        self._has_detector = self._is_detecting = config.abilities.detects_speech
        self._announced_at = -math.inf

    def note(self, given: Input, now: float, effects: Sequence[Effect]) -> None:
        if now >= self._announced_at + EXPECT_EVERY_S and self._is_speech(given):
            self._announced_at = now
            self._announce()
        for effect in effects:
            if isinstance(effect, events.Opened | events.Configured):
                is_manual = effect.settings.turn_detection == "manual"
                self._is_detecting = self._has_detector and not is_manual

    def _is_speech(self, given: Input) -> bool:
        match given:
            case JobOutput(outcome=Activity(probabilities=probabilities)):
                return max(probabilities, default=0) >= _MIN_SPEECH_PROBABILITY
        return isinstance(given, events.AppendAudio) and not self._is_detecting
