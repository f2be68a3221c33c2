"""Real speech for tests: synthesised here, or recorded by people if those files are at hand."""

import csv
import json
import os
import re
from functools import cache
from pathlib import Path

import jiwer
import numpy as np

from duplex.audio.files import read_audio
from duplex.audio.formats import from_pcm16
from duplex.audio.resample import resample
from duplex_stages.asr.whisper.clips import Clip
from duplex_stages.asr.whisper.config import WhisperConfig
from duplex_stages.hub import ModelFiles

RECORDINGS = Path(os.environ.get("DUPLEX_SPEECH", Path(__file__).parents[3] / "shared" / "speech"))
SENTENCES = (
    "How old is the tallest building in the city?",
    "Please remind me to water the plants on Sunday.",
    "The train was late, so we walked along the river.",
    "Should I bring a coat or an umbrella today?",
)


@cache
def voice(name="en_US-john-medium"):
    from duplex_stages.tts.piper.stage import PiperConfig
    from duplex_stages.tts.piper.voice import Piper

    return Piper(PiperConfig(kind="piper", threads=1), name)


@cache
def synthesise(text, rate_hz=24000, name="en_US-john-medium", speed=1.0):
    piper = voice(name)
    words = [f" {word}" for word in text.split()]
    speech = piper.voice(piper.plan(words, speed, np.random.default_rng(1)), max_s=1e3)
    return resample(from_pcm16(speech.pcm), speech.rate_hz, rate_hz)


@cache
def whisper(**options):
    from duplex_stages.asr.whisper.recogniser import Recogniser

    return Recogniser(WhisperConfig(kind="whisper", **options))


def transcribe(samples, rate_hz=24000):
    """With no silence around the speech, Whisper is much less sure of its words."""
    padded = np.pad(resample(samples, rate_hz, 16000), 4800)
    return whisper().transcribe([Clip(padded, "en")])[0].text


def labelled_clips(rate_hz=24000):
    """Pairs of samples and what is said in them."""
    if not (RECORDINGS / "manifest.tsv").exists():
        return [(synthesise(text, rate_hz), text) for text in SENTENCES]
    with (RECORDINGS / "manifest.tsv").open() as manifest:
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if row["transcript"]]
    return [(read_audio(RECORDINGS / row["file"], rate_hz), row["transcript"]) for row in rows]


@cache
def _normaliser():
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    spellings = ModelFiles("openai/whisper-base").get("normalizer.json")
    return EnglishTextNormalizer(json.loads(spellings.read_text()))


def _words(text, language, letters):
    if language != "en":
        words = re.findall(r"\w" if language == "zh" else r"\w+", text.lower())
        return " ".join(words)
    # The normaliser deletes what is in brackets, and reads "5, 5" otherwise than "5-5".
    text = re.sub(r"[()]|(?<=\d)(?:\.00\b|[.,-](?=\s*\d))", " ", text)
    # It would also drop the first digit of "07922".
    text = _normaliser()(re.sub(r"\b0\d+", lambda number: " ".join(number[0]), text))
    text = re.sub(r"\bone\b", "1", text)  # the one digit that it writes as a word
    return " ".join(re.findall(r"\w" if letters else r"\d|[^\W\d]+", text))


def word_error_rate(said, heard, language="en", letters=False):
    """Compare lists of texts, English after Whisper's normaliser. Each digit counts as a word.

    So does each Chinese character, and with `letters` each letter.
    """
    return jiwer.wer(
        *([_words(text, language, letters) for text in each] for each in (said, heard))
    )
