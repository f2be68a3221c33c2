"""Each clip goes to the Whisper model that is best for its language."""

from collections.abc import Sequence

from msgspec.structs import replace

from duplex.stage.payloads import Transcript
from duplex_stages.asr.sound_labels import split_labels
from duplex_stages.asr.speech_presence import SpeechPresence
from duplex_stages.asr.spoken_language import ENGLISH, min_odds
from duplex_stages.asr.whisper.checks import checked
from duplex_stages.asr.whisper.clips import Clip
from duplex_stages.asr.whisper.config import WhisperConfig
from duplex_stages.asr.whisper.engines.sources import WhisperSources
from duplex_stages.asr.whisper.model import Decoding, Whisper
from duplex_stages.asr.whisper.repetition import repeats

# Given another language, an English model either loops or is less confident than this.
_MIN_ENGLISH_CONFIDENCE = 0.55
_GUESS_CONFIDENCE = 0.2
_EVIDENCE_TOKENS = 4  # a confidence is that of one token, and a reading weighs as this many
_MAX_WEIGHT = 5  # so the readings cannot change the language unless the detector leans that way too
_MAX_NOISE_S, _MIN_NOISE_LABEL = 3, 0.45
_MIN_PAUSED_S = 2  # a shorter clip has no room for a long pause


class Recogniser:
    """A `Recogniser` holds one model, or an English one and a multilingual one."""

    def __init__(self, config: WhisperConfig) -> None:
        if not config.runs_on_onnx:
            from duplex_stages.asr.whisper.engines.ctranslate import check_device

            check_device(config)
        self._config = config
        main, *others = sources = [WhisperSources(each) for each in config.for_each_model()]
        self.languages = sources[-1].languages
        self._main = Whisper(main)
        # Any unclear English turn needs it, and to load it then would hold up every caller.
        self._multilingual = Whisper(others[0]) if others else self._main
        self._presence = SpeechPresence()

    def use_threads(self, *, alone: bool) -> None:
        self._main.use_threads(alone=alone)

    def warm(self, clip: Clip) -> None:
        self._main.decode([clip._replace(probe=True)])

    def transcribe(self, clips: Sequence[Clip]) -> list[Transcript]:
        no_words = Transcript("", 0, 1, thresholds=self._config.profile.thresholds)
        transcripts = [no_words] * len(clips)
        groups: dict[Whisper, dict[int, Clip]] = {}
        for index, clip in enumerate(clips):
            if not self._presence.has_speech(clip.samples):
                continue
            if clip.seconds > _MIN_PAUSED_S and not clip.probe:
                clip = clip._replace(samples=self._presence.shorten_pauses(clip.samples))
            whisper = self._main if clip.expected_language == ENGLISH else self._multilingual
            groups.setdefault(whisper, {})[index] = clip
        for whisper, group in groups.items():
            for index, decoding in zip(group, whisper.decode([*group.values()]), strict=True):
                transcripts[index] = self._transcript(whisper, group[index], decoding)
        return transcripts

    def _transcript(self, whisper: Whisper, clip: Clip, decoding: Decoding) -> Transcript:
        """Hand the clip to the other model if it turns out to be in that one's language."""
        if self._multilingual is not self._main and clip.needs_detection:
            if whisper is self._main:
                if other := self._in_another_language(clip, decoding):
                    whisper, decoding = self._multilingual, other
            elif decoding.language == ENGLISH:
                whisper, [decoding] = self._main, self._main.decode([clip])
        heard = checked(whisper, clip, decoding, self._presence)
        if heard.text and whisper is not self._main and self._is_noise(clip, heard):
            discarded = f"{heard.discarded} {heard.text}".strip()
            return replace(heard, text="", language=None, discarded=discarded)
        return heard

    def _is_noise(self, clip: Clip, heard: Transcript) -> bool:
        """In other languages Whisper seldom labels a sound, so the English model is asked."""
        is_guess = heard.confidence < _GUESS_CONFIDENCE
        is_doubtful = is_guess or heard.no_speech > heard.thresholds.no_speech
        if not (clip.is_final and clip.seconds <= _MAX_NOISE_S and is_doubtful):
            return False
        clip = Clip(clip.samples, ENGLISH)
        [english] = self._main.decode([clip])
        return self._main.label_and_word_probabilities(clip, english)[0] > _MIN_NOISE_LABEL

    def _in_another_language(self, clip: Clip, english: Decoding) -> Decoding | None:
        """Weigh the detector's odds by how well the clip reads in each of the two languages.

        The detector alone would take accented English for the speaker's first language.
        """
        if (confidence := _confidence(english)) >= _MIN_ENGLISH_CONFIDENCE:
            return None
        probabilities = self._multilingual.language_probabilities(clip)
        language = clip.prior.likeliest(probabilities)
        needed = min_odds(len(clip.samples)) * probabilities[ENGLISH]
        if _MAX_WEIGHT * probabilities[language] < needed:
            return None
        [other] = self._multilingual.decode([clip._replace(language=language)])
        weight = (_confidence(other) / max(confidence, _GUESS_CONFIDENCE)) ** _EVIDENCE_TOKENS
        return other if weight * probabilities[language] >= needed else None


def _confidence(decoding: Decoding) -> float:
    """A loop or a sound label counts as a guess, however sure of it the model is."""
    if decoding.ran_on or repeats(decoding.text) or not split_labels(decoding.text)[0]:
        return _GUESS_CONFIDENCE
    return decoding.confidence
