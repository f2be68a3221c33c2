"""Qwen3-TTS beside qwen-tts on the CPU: the time of a frame, at 1 row and at 8.

python -m benchmarks.qwen3_tts   # the 0.6B model's published sizes, with random weights

The target is a frame twice as fast at 1 row, and four times the throughput at 8. For first audio on
a GPU, see benchmarks/gpu/qwen3_tts.py.
"""

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.qwen3_tts import TEXT
from duplex.stage.payloads import Say, Voice
from duplex_stages.qwen_speech.payloads import Frame
from duplex_stages.tts.qwen3 import dummy
from tests.parity import qwen_tts_reference as reference
from tests.stages.qwen3_tts import speaking
from tests.stages.qwen3_tts.speaking import Job, advance

ROWS = 1, 8


def write_checkpoint(folder, size, layers):
    """Its text table is small, which makes no difference to a frame."""
    keys = {"model": size, "random_weights_seed": 0, "random_size": "full"}
    table = dummy.model_config(speaking.talker_config(**keys))
    table["talker_config"]["num_hidden_layers"] = layers
    reference.call(("write", folder, table, dummy.codec_config("full"), [TEXT], "bfloat16"))


def our_frames(folder, quantization, threads, frames):
    """For each count of rows, the seconds of each frame in the Talker, and in the codec."""

    def step_times(stage, inputs):
        jobs, times = [Job(stage, *payloads) for payloads in inputs], []
        for _ in range(frames + 1):
            began = time.monotonic()
            advance(stage, *jobs, steps=1)
            times.append(time.monotonic() - began)
        for job in jobs:
            stage.close(job)
        return times[1:]  # the Talker's first has the prompt

    keys = {"model": str(folder), "threads": threads, "batch_size": max(ROWS)}
    talker = speaking.talker(quantization=quantization, **keys)
    codec, codes = (
        speaking.codec(quantization=quantization.replace("int8", "fp16"), **keys),
        [Frame([1] * 16, [])] * (frames + 1),
    )
    say = [Say(TEXT, Voice(language="en"))]
    return {
        rows: (step_times(talker, [say] * rows), step_times(codec, [codes] * rows)) for rows in ROWS
    }


def race(arguments, folder):
    if not (folder / "config.json").exists():
        write_checkpoint(folder, arguments.size, arguments.layers)
    threads, frames = arguments.threads, arguments.frames
    calls = [
        ("time_frames", folder, dtype, threads, TEXT, ROWS, frames) for dtype in arguments.theirs
    ]
    print("Milliseconds a frame (medians)      Talker, 1 row  8 rows   Codec, 1 row  8 rows")

    def show(name, times):
        cells = [1000 * statistics.median(each[part]) for part in (0, 1) for each in times.values()]
        print(
            f"{name:35}{cells[0]:14.0f}{cells[1]:8.0f}{cells[2]:15.0f}{cells[3]:8.0f}", flush=True
        )

    for dtype, times in zip(arguments.theirs, reference.call(*calls), strict=True):
        show(f"qwen-tts, {dtype}", times)
    for quantization in arguments.ours:
        show(
            f"ours, quantization = {quantization}",
            our_frames(folder, quantization, threads, frames),
        )
        gc.collect()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["0.6B", "1.7B"], default="0.6B")
    parser.add_argument("--layers", type=int, default=28, help="of the Talker")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--frames", type=int, default=5)
    parser.add_argument("--theirs", nargs="*", default=["float32"], help="or bfloat16")
    parser.add_argument("--ours", nargs="*", default=["none", "fp16", "int8"])
    parser.add_argument("--folder", type=Path, help="keep the checkpoint here for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        race(arguments, arguments.folder or Path(scratch))


if __name__ == "__main__":
    main()
