"""Qwen3-TTS 1.7B's first audio, for one caller and for ten who ask at once.

python -m benchmarks.gpu.qwen3_tts

It is the time from the text to the first frame's samples, with both stages stepping in turn in one
process. The target is 60 ms for one caller, and 150 ms for ten.
"""

import statistics
import sys
import time

from duplex.stage.payloads import Say, Voice
from tests.stages.qwen3_tts import speaking
from tests.stages.qwen3_tts.speaking import Job, advance

TEXT = "Well, it is a fine day for a walk by the river, and the shop opens early."


def frame_times_s(talker, codec, callers, frames):
    """The seconds until every caller has the sound of its first frame, and then of each next."""
    began, times = time.monotonic(), []
    replies = [Job(talker, Say(TEXT, Voice(language="en"))) for _ in range(callers)]
    sounds = [Job(codec, is_whole=False) for _ in replies]
    for frame in range(frames):
        advance(talker, *replies, steps=1)
        for reply, sound in zip(replies, sounds, strict=True):
            sound.inbox.append(reply.outputs[frame])
        advance(codec, *sounds, steps=1)
        assert all(sound.outputs[frame].pcm for sound in sounds)
        times.append(-began + (began := time.monotonic()))
    for reply, sound in zip(replies, sounds, strict=True):
        talker.close(reply)
        codec.close(sound)
    return times


def main():
    is_tiny = "--tiny" in sys.argv
    keys = {"batch_size": 16} | ({} if is_tiny else {"device": "cuda", "random_size": "full"})
    talker = speaking.talker(dtype="float32" if is_tiny else "bfloat16", **keys)
    codec = speaking.codec(trim_ms=0, **keys)
    rounds, frames = (1, 2) if is_tiny else (9, 20)
    for callers in 1, 10:
        cold, *runs = [frame_times_s(talker, codec, callers, frames) for _ in range(1 + rounds)]
        first_ms = 1000 * statistics.median(run[0] for run in runs)
        later_ms = 1000 * statistics.median(each for run in runs for each in run[1:])
        print(
            f"| Qwen3-TTS, {callers} at once: first audio in {first_ms:.0f} ms "
            f"({1000 * cold[0]:.0f} the first time), and then {later_ms:.1f} ms for each 80"
        )


if __name__ == "__main__":
    main()
