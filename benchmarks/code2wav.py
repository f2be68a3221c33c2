"""Code2Wav beside minicpmo-utils: the time to make a second of speech for each of some callers.

python -m benchmarks.code2wav                # the published size, with random weights
python -m benchmarks.code2wav --device cuda

The reference cannot batch, so it makes its rows one after another. It is spared the copying of
caches that serving several callers would cost it. The target is to be no slower than it.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from duplex_stages.hub import ModelFiles
from duplex_stages.minicpmo.code2wav.features import Features
from duplex_stages.minicpmo.code2wav.loading import read_vocoder
from duplex_stages.minicpmo.code2wav.padding import finish
from duplex_stages.nn.layers.linear import place
from tests.parity.code2wav_reference import Reference
from tests.stages.minicpmo.token2wav_files import published, write_token2wav

RNG = np.random.default_rng(0)
CODES = RNG.integers(6561, size=28).tolist()


def voice():
    mel, speaker = RNG.standard_normal((300, 80), np.float32), RNG.standard_normal(192, np.float32)
    return Features(RNG.integers(6561, size=150).tolist(), mel, speaker)


def timed_ms(work, *args):
    began = time.perf_counter()
    result = work(*args)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - began), result


def report(what, ours_ms, theirs_ms):
    print(f"{what:12} {ours_ms:9.0f} {theirs_ms:12.0f} {theirs_ms / ours_ms:8.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.allow_tf32 = False  # both in true fp32
    with tempfile.TemporaryDirectory() as folder:
        files = ModelFiles(str(write_token2wav(Path(folder), published())))
        vocoder = read_vocoder(files, place(args.device, "float32", blocked=True), 10)
        vocoder.capture_graphs(max(args.rows), len(CODES), voice_frames=300)
        reference = Reference(files, args.device)

    def ours(streams):
        seeds = [(1, row) for row in range(len(streams))]
        return vocoder(streams, [CODES] * len(streams), seeds, [False] * len(streams))[1]

    def theirs(rows):
        for _ in range(rows):
            reference.speak(CODES)

    print(f"{'':12} {'ours, ms':>9} {'theirs, ms':>12} {'speed-up':>8}")
    for _ in range(1 if args.device == "cpu" else 2):  # a GPU first has to pick its kernels
        ours_ms, stream = timed_ms(finish, vocoder.prime(voice()))
        theirs_ms, _ = timed_ms(reference.prime, voice())
    report("a 6 s voice", ours_ms, theirs_ms)
    (stream,) = ours(ours([stream]))  # two chunks fill the window
    theirs(2)
    for rows in args.rows:
        # They take turns, so that a noisy spell falls on both.
        times = [
            (timed_ms(ours, [stream] * rows)[0], timed_ms(theirs, rows)[0])
            for _ in range(args.rounds)
        ]
        report(f"rows: {rows}", *map(statistics.median, zip(*times, strict=True)))


if __name__ == "__main__":
    main()
