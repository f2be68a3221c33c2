"""The benchmarks of Qwen's two speech models share their options and their table.

The target is a frame twice as fast as the reference at 1 row, and four times its throughput at 8.
"""

import argparse
import gc
import statistics

ROWS = 1, 8


def frame_parser(description, layers):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--layers", type=int, default=layers, help="of the Talker")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--frames", type=int, default=5)
    parser.add_argument("--theirs", nargs="*", default=["float32"], help="or bfloat16")
    parser.add_argument(
        "--ours",
        nargs="*",
        default=["none", "auto", "int8"],
        help="quantizations; a config's default is auto",
    )
    return parser


def show_header(*parts):
    cells = [f"{part + ', 1 row':>16}{'8 rows':>8}" for part in parts]
    print(f"{'Milliseconds a frame (medians)':32}", *cells)


def show(name, times):
    """For each count of rows, `times` holds the seconds of each part's frames."""
    parts = (map(statistics.median, part) for part in zip(*times.values(), strict=True))
    cells = [f"{1000 * one:16.0f}{1000 * eight:8.0f}" for one, eight in parts]
    print(f"{name:32}", *cells, flush=True)
    gc.collect()  # so that the next model has the memory
