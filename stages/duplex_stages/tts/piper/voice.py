"""A Piper voice plans a clause whole, and then voices it in slices."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from piper import PiperConfig, PiperVoice

from duplex.audio.formats import Samples, to_pcm16
from duplex.stage.contract import StageError
from duplex.stage.payloads import Speech, Word
from duplex_stages.hub import ModelFiles
from duplex_stages.options import ModelConfig
from duplex_stages.tts.piper.network import converted, open_network

_Speaker = str | int | None  # a name, a number, or the default

_MIN_SLICE_FRAMES = 15  # a shorter one would spend most of its time on context
_QUIET = 0.004
_MAX_NAMES_SHOWN = 20
_VOICE_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(.+)-(\w+)")


@dataclass
class PlannedClause:
    """A planned clause holds the frames that are to be voiced, and where its words lie."""

    latent: Samples  # [frames, channels]
    words: list[tuple[str, int, int]]  # text, first frame, frame after its last
    voiced: int
    end: int
    ends_in_pause: bool


class Piper:
    """A `Piper` holds one voice's network and its phonemiser."""

    def __init__(self, config: ModelConfig, name: str, speaker: _Speaker = None) -> None:
        file, self._config, self.language = find_voice(ModelFiles(config.model), name)
        folder = converted(config, file, find_speaker(name, self._config, speaker))
        self.network = open_network(folder, config)
        self._phonemiser = PiperVoice(None, self._config)  # it needs no session for that

    def plan(
        self, words: Sequence[str], speed: float, generator: np.random.Generator
    ) -> PlannedClause:
        config = self._config
        text = "".join(words)
        phonemes = self._phonemes(text)
        ids = self._phonemiser.phonemes_to_ids(phonemes)
        scales = config.noise_scale, config.length_scale / speed, config.noise_w_scale
        latent, durations = self.network.plan(ids, scales, generator)
        edges = self._word_edges(words, durations).tolist()
        timed = list(zip(words, edges, edges[1:], strict=False))
        return PlannedClause(latent, timed, 0, len(latent), ends_in_pause=not text[-1:].isalnum())

    def voice(self, clause: PlannedClause, max_s: float) -> Speech:
        """Synthesise the clause's next slice."""
        hop, rate_hz = self._config.hop_length, self._config.sample_rate
        start = clause.voiced
        end = start + round(max_s * rate_hz / hop)
        if clause.end - end < _MIN_SLICE_FRAMES:
            end = clause.end
        samples = self.network.voice(clause.latent, start, end)
        clause.voiced = end
        # The voice pads a clause with silence. Before it, that is delay; after it, unless the
        # text has a pause there, it is a hole in the middle of a phrase.
        loud = np.flatnonzero(np.abs(samples) > _QUIET)
        if len(loud) and end == clause.end and not clause.ends_in_pause:
            samples = samples[: loud[-1] + hop]
        skipped = max(0, int(loud[0]) - hop // 2) if len(loud) and start == 0 else 0
        origin = start * hop + skipped
        words = []
        while clause.words and (clause.words[0][1] < end or end == clause.end):
            text, begins, ends = clause.words.pop(0)
            words.append(Word(text, max(0, begins * hop - origin), ends * hop - origin))
        return Speech(to_pcm16(samples[skipped:]), rate_hz, words)

    def count_phonemes(self, word: str) -> int:
        """Count a word's phonemes, with one for the space before it."""
        return len(self._phonemes(word)) + 1

    def _phonemes(self, text: str) -> list[str]:
        known = self._config.phoneme_id_map
        sentences = self._phonemiser.phonemize(text)
        return [each for sentence in sentences for each in (" ", *sentence) if each in known][1:]

    def _word_edges(self, words: Sequence[str], durations: NDArray[np.int64]) -> NDArray[np.int64]:
        """The frame where each word starts, and where the last one ends.

        The phonemiser joins "of the" and makes four words of "98.6", so its spaces are no guide.
        Each word gets the share of the clause's phonemes that it has when spelt out alone.
        """
        shares = np.cumsum([0] + [self.count_phonemes(word) for word in words])
        frames = np.concatenate(([0], np.cumsum(durations)))
        # Two ids open a clause and one closes it.
        ids = 2 + np.rint(shares / shares[-1] * (len(durations) - 3)).astype(np.int64)
        edges: NDArray[np.int64] = frames[ids]
        return edges


def find_voice(files: ModelFiles, name: str) -> tuple[str, PiperConfig, str]:
    """Return the file of a voice's graph, its config, and its language, such as "en_US"."""
    file = _voice_file(files, name)
    if not files.find(f"{file}.json"):
        files.check_not_refused(f"{file}.json")
    with files.reading(f"{file}.json") as path:
        table = json.loads(path.read_bytes())
        config = PiperConfig.from_dict(table)
        # The phonemiser's name is the last resort: some American voices use its British "en".
        named = _VOICE_NAME.fullmatch(name)
        language = table.get("language", {}).get("code") or (named and named[1])
        return file, config, language or config.espeak_voice


def find_speaker(name: str, config: PiperConfig, speaker: _Speaker) -> int:
    """Return the number of a voice's speaker, who is given by name or by number."""
    if speaker is None:
        return config.default_speaker_id
    # Some voices have numerals for names, so a name comes first.
    if isinstance(speaker, str) and speaker in config.speaker_id_map:
        return config.speaker_id_map[speaker]
    if isinstance(speaker, int) and 0 <= speaker < config.num_speakers:
        return speaker
    if config.num_speakers == 1:
        raise StageError(f'the voice "{name}" has only one speaker, so it takes no `speaker`')
    choices = f"a number from 0 to {config.num_speakers - 1}"
    if names := [f'"{each}"' for each in config.speaker_id_map]:
        more = ", and more in its .onnx.json file" if len(names) > _MAX_NAMES_SHOWN else ""
        choices += f", or one of {', '.join(names[:_MAX_NAMES_SHOWN])}{more}"
    raise StageError(f'the voice "{name}" has no speaker {json.dumps(speaker)}: give {choices}')


def _voice_file(files: ModelFiles, name: str) -> str:
    """A folder may hold its voices side by side; the makers' repository nests them by language."""
    if files.folder and files.find(f"{name}.onnx"):
        return f"{name}.onnx"
    if parts := _VOICE_NAME.fullmatch(name):
        locale, language, speaker, quality = parts.groups()
        if files.find(nested := f"{language}/{locale}/{speaker}/{quality}/{name}.onnx"):
            return nested
        files.check_not_refused(nested)
    raise StageError(f'"{files.name}" has no voice "{name}"; names are like en_US-john-medium')
