"""Cloned voices are cached once primed. All that is made from a clip lives in its one entry."""

import time
from collections.abc import Generator
from concurrent.futures import Executor, Future

from duplex.audio.formats import Samples
from duplex_stages.minicpmo.code2wav.config import RATE_HZ
from duplex_stages.minicpmo.code2wav.features import FeatureExtractor, Features
from duplex_stages.minicpmo.code2wav.vocoder import Vocoder, VocoderState
from duplex_stages.voice_cache import ClonedVoice, VoiceCache


class CachedVoice(ClonedVoice[Features]):
    """A `CachedVoice` has its features taken in another thread, and is then primed in slices."""

    def __init__(self, features: Future[Features], vocoder: Vocoder) -> None:
        super().__init__(features)
        self.stream: VocoderState | None = None
        """Each turn begins with this, once the voice is primed."""
        self.vocoder = vocoder
        self._priming: Generator[None, None, VocoderState] | None = None

    def prime(self, until: float) -> None:
        """Work for at least one of the DiT's blocks, and stop soon after this monotonic time."""
        try:
            self._priming = self._priming or self.vocoder.prime(self.features.result())
            next(self._priming)
            while time.monotonic() < until:
                next(self._priming)
        except StopIteration as stop:
            self.stream = stop.value
        except Exception as error:
            self.error = error


class Voices(VoiceCache[CachedVoice]):
    """`Voices` caches Code2Wav's voices by the part of the clip that it uses."""

    def __init__(
        self, vocoder: Vocoder, extractor: FeatureExtractor, seconds: int, capacity: int
    ) -> None:
        super().__init__(capacity)
        self._vocoder, self._extractor, self._seconds = vocoder, extractor, seconds

    def take(self, clip: Samples) -> CachedVoice:
        """The voice stays until it is given back. Raises `StageError` if there is no room."""
        clip = clip[: self._seconds * RATE_HZ]

        def begin(thread: Executor) -> CachedVoice:
            return CachedVoice(thread.submit(self._extractor, clip, self._seconds), self._vocoder)

        return self.hold(clip.tobytes(), begin)
