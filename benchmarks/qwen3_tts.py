"""Qwen3-TTS beside qwen-tts on the CPU: the time of a frame, at 1 row and at 8.

python -m benchmarks.qwen3_tts   # the 0.6B model's published sizes, with random weights

For first audio on a GPU, see benchmarks/gpu/qwen3_tts.py.
"""

import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from benchmarks.gpu.qwen3_tts import TEXT
from benchmarks.qwen3_frames import ROWS, frame_parser, show, show_header
from duplex.stage.payloads import Say, Voice
from duplex_stages.qwen_speech.payloads import Frame
from duplex_stages.tts.qwen3 import dummy
from tests.parity import qwen_tts_reference as reference
from tests.stages.qwen3_tts import speaking
from tests.stages.qwen3_tts.speaking import Job, advance


def write_checkpoint(folder, size, layers):
    """Its text table is small, which makes no difference to a frame."""
    keys = {"model": size, "random_weights_seed": 0, "random_size": "full"}
    table = dummy.model_config(speaking.talker_config(**keys))
    table["talker_config"]["num_hidden_layers"] = layers
    reference.call(("write", folder, table, dummy.codec_config("full"), [TEXT], "bfloat16"))


def forced_logits(talker, say):
    """Those of each code of two frames, if the same codes are drawn whatever the logits."""
    seen = []

    def draw(logits, *_):
        seen.append(logits[0, :2048].clone())
        return torch.tensor([len(seen)])

    with mock.patch.object(talker.model.loop.talker, "sample", draw):
        advance(talker, job := Job(talker, *say), steps=2)
    talker.close(job)
    return torch.stack(seen).view(2, -1, 2048)


def our_frames(folder, quantization, threads, frames):
    """For each count of rows, the seconds of each frame in each stage. Then some logits."""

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
        speaking.codec(quantization=quantization.replace("int8", "auto"), **keys),
        [Frame([1] * 16, [])] * (frames + 1),
    )
    say = [Say(TEXT, Voice(language="en"))]
    return {
        rows: (step_times(talker, [say] * rows), step_times(codec, [codes] * rows)) for rows in ROWS
    }, forced_logits(talker, say)


def race(arguments, folder):
    if not (folder / "config.json").exists():
        write_checkpoint(folder, arguments.size, arguments.layers)
    threads, frames = arguments.threads, arguments.frames
    calls = [
        ("time_frames", folder, dtype, threads, TEXT, ROWS, frames) for dtype in arguments.theirs
    ]
    show_header("Talker", "Codec")
    for dtype, times in zip(arguments.theirs, reference.call(*calls), strict=True):
        show(f"qwen-tts, {dtype}", times)
    exact = None
    for quantization in arguments.ours:
        times, logits = our_frames(folder, quantization, threads, frames)
        show(f"ours, quantization = {quantization}", times)
        if quantization == "none":
            exact = logits
        elif exact is not None:
            errors = (logits - exact).norm(dim=2) / exact.norm(dim=2)
            first, rest = errors[:, 0].mean(), errors[:, 1:].mean()
            print(
                f"  its logits differ by {first:.2%} for a first code, {rest:.2%} for the rest",
                flush=True,
            )


def main():
    parser = frame_parser(__doc__, layers=28)
    parser.add_argument("--size", choices=["0.6B", "1.7B"], default="0.6B")
    parser.add_argument("--folder", type=Path, help="keep the checkpoint here for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        race(arguments, arguments.folder or Path(scratch))


if __name__ == "__main__":
    main()
