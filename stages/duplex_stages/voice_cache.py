"""A stage that clones keeps what it has made of each clip, as that takes far longer than a step."""

import hashlib
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from duplex.stage.contract import StageError

Features = TypeVar("Features")


class ClonedVoice(Generic[Features]):
    """A `ClonedVoice` has its features taken in another thread. One with an error is not kept."""

    def __init__(self, features: Future[Features]) -> None:
        self.features = features
        self.users = 0
        self.error: Exception | None = None


Entry = TypeVar("Entry", bound=ClonedVoice[Any])


class VoiceCache(Generic[Entry]):
    """A `VoiceCache` keeps every voice that is in use, and the most recent others that fit."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._thread = ThreadPoolExecutor(1, "voices")
        self._voices: dict[bytes, Entry] = {}  # the least lately used first

    def hold(self, source: bytes, begin: Callable[[Executor], Entry]) -> Entry:
        """Return the voice that is made from `source`, which stays until it is given back.

        If it is new, `begin` starts it on the cache's thread. Raises `StageError` without room.
        """
        key = hashlib.sha256(source).digest()
        if key not in self._voices:
            self._make_room()
            self._voices[key] = begin(self._thread)
        voice = self._voices[key]
        voice.users += 1
        return voice

    def give_back(self, voice: Entry) -> None:
        voice.users -= 1
        if not voice.users:
            key = next(key for key, each in self._voices.items() if each is voice)
            del self._voices[key]
            if not voice.error:
                self._voices[key] = voice

    def _make_room(self) -> None:
        if len(self._voices) < self._capacity:
            return
        idle = next((key for key, voice in self._voices.items() if not voice.users), None)
        if idle is None:
            raise StageError(
                "every place for a cloned voice is in use: try later, or raise max_voices"
            )
        self._voices.pop(idle).features.cancel()
