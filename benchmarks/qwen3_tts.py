"""Qwen3-TTS with random weights at a published size: beside qwen-tts, or its first audio on a GPU.

python -m benchmarks.qwen3_tts                # the time of a frame on the CPU, at 1 row and at 8
python -m benchmarks.qwen3_tts --device cuda  # the 1.7B model's first audio, for 1 and 10 callers

On a CPU the target is a frame twice as fast at 1 row, and four times the throughput at 8. On a GPU
it is first audio within 60 ms for one caller, and 150 ms for ten.
"""

import argparse
import asyncio
import gc
import statistics
import tempfile
import time
from pathlib import Path

import httpx

from duplex.stage.payloads import Say, Voice
from duplex_stages.qwen_speech.payloads import Frame
from duplex_stages.tts.qwen3 import dummy
from tests.parity import qwen_tts_reference as reference
from tests.stages.qwen3_tts import speaking
from tests.stages.qwen3_tts.speaking import Job, advance
from tests.support.serving import serving

TEXT = "Well, it is a fine day for a walk by the river, and the shop opens early."
ROWS = 1, 8
SERVER = """
extends = "{instant}"
http.max_requests = 16
session = {{ holding_phrase = "", apology = "" }}
pipeline.edges = [
    "session -> vad -> session",
    "session -> asr -> session",
    "session -> llm -> tts -> codec -> session",
    "llm -> session",
    "session -> tts",
]
stages.tts = {{ kind = "qwen3-tts-talker", dtype = "{dtype}", {keys} }}
stages.codec = {{ kind = "qwen3-tts-codec", trim_ms = 0, {keys} }}
"""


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


async def first_audio_s(address, callers, rounds):
    """From a request for speech to its first samples, with all the callers asking at once."""

    async def ask(client):
        began = time.monotonic()
        body = {"input": TEXT, "response_format": "pcm"}
        async with client.stream("POST", f"http://{address}/v1/audio/speech", json=body) as answer:
            answer.raise_for_status()
            times = [time.monotonic() - began async for piece in answer.aiter_raw() if piece]
        return times[0]

    async with httpx.AsyncClient(trust_env=False, timeout=120) as client:
        times = [
            await asyncio.gather(*(ask(client) for _ in range(callers))) for _ in range(rounds + 1)
        ]
    return sorted(each for batch in times[1:] for each in batch)


def serve(arguments, folder):
    is_tiny = arguments.size == "tiny"
    keys = f'device = "{arguments.device}", batch_size = 16, random_weights_seed = 0, '
    keys += f'random_size = "{"tiny" if is_tiny else "full"}", model = "{arguments.size}"'
    dtype = "float32" if arguments.device == "cpu" else "bfloat16"
    instant = Path(__file__).with_name("instant.toml")
    (config := folder / "config.toml").write_text(
        SERVER.format(instant=instant, dtype=dtype, keys=keys)
    )
    with serving("--config", config) as server:
        for callers in 1, 10:
            times = asyncio.run(first_audio_s(server.address, callers, 1 if is_tiny else 5))
            median_ms, worst_ms = 1000 * statistics.median(times), 1000 * times[-1]
            print(
                f"First audio for {callers:2} at once: {median_ms:.0f} ms, at worst {worst_ms:.0f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--first-audio", action="store_true", help="measure that on a CPU too")
    parser.add_argument("--size", choices=["0.6B", "1.7B", "tiny"])
    parser.add_argument("--layers", type=int, default=28, help="of the Talker")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--frames", type=int, default=5)
    parser.add_argument("--theirs", nargs="*", default=["float32", "bfloat16"])
    parser.add_argument("--ours", nargs="*", default=["none", "fp16", "int8"])
    parser.add_argument("--folder", type=Path, help="keep the checkpoint here for the next run")
    arguments = parser.parse_args()
    is_served = arguments.first_audio or arguments.device != "cpu"
    arguments.size = arguments.size or ("1.7B" if is_served else "0.6B")
    with tempfile.TemporaryDirectory() as scratch:
        if is_served:
            serve(arguments, Path(scratch))
        else:
            race(arguments, arguments.folder or Path(scratch))


if __name__ == "__main__":
    main()
