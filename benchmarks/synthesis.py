"""This benchmark measures what the `piper` stage costs for replies that arrive word by word.

Usage: python -m benchmarks.synthesis [VOICE]
"""

import sys
import time
from pathlib import Path
from statistics import median

from duplex.stage.payloads import Say, Voice
from duplex_stages.tts.piper.stage import PiperConfig, PiperStage
from tests.stages.jobs import FakeJob

REPLIES = (
    "The tallest building in the city was finished about ninety years ago, and it is still open.",
    "Sure, I can help with that. Your order should arrive on Tuesday, some time before noon.",
    "I would bring an umbrella today, because heavy rain is expected later in the afternoon.",
    "That depends on the traffic. The drive usually takes a little under forty minutes.",
)
ROUNDS = 3


def speak(stage: PiperStage, text: str) -> tuple[float, float, float]:
    """Return the CPU seconds until the first slice and in all, and the seconds of speech."""
    words = [Say(f" {word}", Voice()) for word in text.split()]
    job, began, first_s = FakeJob([words.pop(0)], 0), time.process_time(), 0.0
    job.state = stage.open(job)
    while not job.done:
        job.input_ended = not words
        if stage.is_ready(job):
            stage.step([job])
        else:
            job.inbox.append(words.pop(0))
        if job.outputs and not first_s:
            first_s = time.process_time() - began
    spoken_s = sum(len(speech.pcm) / 2 / speech.rate_hz for speech in job.outputs)
    return first_s, time.process_time() - began, spoken_s


def resident_mb() -> int:
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) // 1024


def main(voice: str = "en_US-ljspeech-medium") -> None:
    # As in the `cpu` config when several people call: two threads, of which a step gets one.
    config = PiperConfig(kind="piper", voices=(voice,), threads=2, lanes=2)
    before_mb, began = resident_mb(), time.process_time()
    stage = PiperStage(config)
    stage.alone = False
    print(f"start: {time.process_time() - began:.2f} s of CPU, {resident_mb() - before_mb} MB")
    firsts, costs, lengths = zip(*(speak(stage, text) for text in REPLIES * ROUNDS), strict=True)
    print(f"first slice: {median(firsts) * 1000:.0f} ms of CPU")
    print(f"a second of speech: {sum(costs) / sum(lengths) * 1000:.1f} ms of CPU")
    print(f"after {sum(lengths):.0f} s of speech: {resident_mb() - before_mb} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
