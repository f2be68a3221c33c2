"""These are numbers said one digit at a time, joined from recordings or else synthesised."""

import re
from functools import cache

import numpy as np

from duplex.audio.files import read_audio
from duplex.stage.payloads import LISTEN_RATE_HZ
from tests.support import people, speech

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
NUMBERS = ("4155550132", "19335", "2000077", "4111111111111111")
PAUSES_S = (1.2, 0.6, 0.15)
_FIGURES = {name: str(digit) for digit, name in enumerate(NAMES)} | {"oh": "0"}


@cache
def _recordings(word):
    rows = [row for row in people.rows("words") if row["file"].startswith("digit_")]
    return [read_audio(row["path"], LISTEN_RATE_HZ) for row in rows if row["transcript"] == word]


def digit(word, take=0, recorded=True):
    found = _recordings(word) if recorded else []
    samples = found[take % len(found)] if found else speech.synthesise(f"{word}.", LISTEN_RATE_HZ)
    return samples * (0.5 / np.abs(samples).max())


def dictated(digits, take=0, recorded=True):
    """Return "My number is" and the digits, as samples and text. Each take has its own pace."""
    pause = np.zeros(int(PAUSES_S[take] * LISTEN_RATE_HZ), np.float32)
    words = [NAMES[int(each)] for each in digits]
    parts = [speech.synthesise("My number is", LISTEN_RATE_HZ)]
    for word in words:
        parts += [pause, digit(word, take, recorded)]
    return np.concatenate(parts), " ".join(["My number is", *words])


def digits_in(text):
    """Return the digits of a transcript as figures, however it writes them."""
    words = re.findall(r"\d|[a-z]+", text.lower())
    return "".join(filter(str.isdigit, (_FIGURES.get(word, word) for word in words)))
