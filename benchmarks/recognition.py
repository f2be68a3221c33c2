"""What Whisper's short window costs in words, and saves in time.

A few clips are a noisy measure: a shift of 50 ms changes words. So each is read at several.
"""

import time

import numpy as np

from duplex.load.questions import bundled_texts, read_questions
from duplex.pipeline.payloads import LISTEN_RATE_HZ
from stages.cascade.asr import Clip
from tests import speech

OFFSETS_S = np.arange(0.05, 0.45, 0.05)
TAIL_S = 0.1
WINDOWS = {"short, the default": {}, "30 s": {"min_window_s": 30}}


def padded(samples, offset_s):
    return np.pad(samples, (int(offset_s * LISTEN_RATE_HZ), int(TAIL_S * LISTEN_RATE_HZ)))


def measure(whisper, labelled):
    clips, said = zip(*labelled, strict=True)
    began = time.perf_counter()
    heard = [whisper.transcribe([Clip(clip, "<|en|>")])[0].text for clip in clips]
    each_ms = 1000 * (time.perf_counter() - began) / len(clips)
    words = sum(len(text.split()) for text in said)
    return f"{speech.word_error_rate(said, heard):.1%} of {words} words, {each_ms:.0f} ms"


def main():
    clips = speech.labelled_clips(LISTEN_RATE_HZ)
    shifted = [(padded(samples, at), text) for samples, text in clips for at in OFFSETS_S]
    questions = zip(read_questions(LISTEN_RATE_HZ), bundled_texts().values(), strict=True)
    asked = [(padded(question.samples, OFFSETS_S[-1]), text) for question, text in questions]
    print("| Window | Labelled clips | The load tester's questions |")
    for name, options in WINDOWS.items():
        whisper = speech.whisper(quantization="int8", threads=2, **options)
        print(f"| {name} | {measure(whisper, shifted)} | {measure(whisper, asked)} |", flush=True)


if __name__ == "__main__":
    main()
