"""A job's voice is one that the config names, or a clone of the session's own clip."""

from concurrent.futures import Executor
from pathlib import Path

import structlog

from duplex.audio.files import AudioFileError, read_audio
from duplex.audio.formats import from_pcm16
from duplex.stage.contract import StageError
from duplex.stage.payloads import CLIP_RATE_HZ, Voice
from duplex_stages.tts.qwen3.cloning import Clone
from duplex_stages.tts.qwen3.config import NamedVoice, Qwen3TalkerConfig
from duplex_stages.tts.qwen3.model import Opening, Qwen3Tts
from duplex_stages.tts.spoken.pronouncer import SpokenWord
from duplex_stages.voice_cache import ClonedVoice, VoiceCache
from duplex_stages.word_times import letters

_MIN_CLIP_S, _MAX_CLIP_S = 1, 30
_MIN_LETTERS_PER_S, _MAX_LETTERS_PER_S = 5, 35  # speech has about 15
_MISMATCH = "the transcript is far too short or too long to be all that the clip says"


class Voices(VoiceCache[ClonedVoice[Clone]]):
    """`Voices` clones the config's clips at the start, and a session's when they first come."""

    def __init__(self, model: Qwen3Tts, config: Qwen3TalkerConfig) -> None:
        super().__init__(config.max_voices)
        self._model, self._config = model, config
        self._named = {name: self._load(name, each) for name, each in config.named_voices.items()}

    def take(self, voice: Voice) -> ClonedVoice[Clone] | None:
        """Return the clone of the voice's clip, if it has one, which must be given back."""
        if not (voice.clip and (cloner := self._model.cloner)):
            return None

        def begin(thread: Executor) -> ClonedVoice[Clone]:
            clip, transcript = from_pcm16(voice.clip), voice.transcript.strip()
            if not _could_say(transcript, len(clip)):
                structlog.get_logger().warning(f"{_MISMATCH}, so the clip is cloned without it")
                transcript = ""
            return ClonedVoice(thread.submit(cloner, clip, transcript))

        return self.hold(f"{voice.transcript!r}".encode() + voice.clip, begin)

    def language(self, voice: Voice) -> str | None:
        languages = self._config.languages_by_voice()
        return voice.language or (
            None if voice.clip else languages[voice.choose(languages)] or None
        )

    def opening(self, voice: Voice, cloned: ClonedVoice[Clone] | None) -> Opening:
        """A clone must be done by now. Raises `StageError` if it failed."""
        if cloned is None:
            name = voice.choose(self._config.languages_by_voice())
            instructions = self._config.named_voices[name].instructions
            return self._model.opening(self._named[name], instructions, self.language(voice))
        try:
            clone = cloned.features.result()
        except Exception as error:
            cloned.error = error
            structlog.get_logger().error("cloning failed", exc_info=error)
            raise StageError("the voice cannot be cloned: the server's log says why") from error
        return self._model.opening(clone, "", voice.language)

    def _load(self, name: str, voice: NamedVoice) -> Clone | str:
        if not self._model.cloner:
            return (voice.speaker or name).lower() if self._config.task == "CustomVoice" else ""
        try:
            clip = read_audio(Path(voice.clip).expanduser(), CLIP_RATE_HZ)
        except AudioFileError as error:
            raise StageError(f"voices.{name}.clip: {error}") from None
        if not _MIN_CLIP_S <= (seconds := len(clip) / CLIP_RATE_HZ) <= _MAX_CLIP_S:
            raise StageError(
                f"voices.{name}.clip must last {_MIN_CLIP_S} to {_MAX_CLIP_S} s, not {seconds:.1f}"
            )
        if not _could_say(voice.transcript, len(clip)):
            raise StageError(f"voices.{name}.transcript: {_MISMATCH}")
        return self._model.cloner(clip, voice.transcript.strip())


def _could_say(transcript: str, samples: int) -> bool:
    """Whether a clip might say just this. The model babbles after a transcript of only a part."""
    pace = letters(SpokenWord(transcript, transcript)) * CLIP_RATE_HZ / samples
    return not transcript or _MIN_LETTERS_PER_S <= pace <= _MAX_LETTERS_PER_S
