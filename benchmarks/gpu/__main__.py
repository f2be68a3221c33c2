"""Every CUDA test and the GPU measurements, in under ten minutes and with no network.

make gpu-wheels                         # beforehand, on any machine that can download
make gpu                                # on the GPU's machine, which needs only torch and NumPy
make gpu ARGS='--only minicpmo'
python -m benchmarks.gpu --tiny         # on a CPU, to see that all of this still runs

Each part is a process with a time limit, and runs whatever became of the last. Its log, and
summary.md with what each part has found so far, are written as it goes.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Part(NamedTuple):
    """A `Part` is run as `python -m`, with `--tiny` on a CPU. It prints findings after a "|"."""

    name: str
    command: str
    limit_s: int


# The limits must leave a minute of the ten for installing. What a part imports must be in
# requirements.txt.
PARTS = [
    Part("tests", "benchmarks.gpu.cuda_tests", 130),
    Part("personaplex", "benchmarks.gpu.personaplex after-30-s", 90),
    Part("personaplex-full", "benchmarks.gpu.personaplex full-rings", 60),
    Part("personaplex-int8", "benchmarks.gpu.personaplex full-int8-rings", 70),
    Part("qwen3-tts", "benchmarks.gpu.qwen3_tts", 70),
    Part("minicpmo", "benchmarks.gpu.minicpmo", 110),
]
_TINY_PATIENCE = 20  # CI runs this only when the cores are idle, and nothing is being timed


def run_part(part, log, *, tiny):
    """Return how it ended. Whatever it started ends with it, and so gives the GPU back."""
    command = [sys.executable, "-u", "-m", *part.command.split(), *["--tiny"] * tiny]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        status = process.wait(part.limit_s * (_TINY_PATIENCE if tiny else 1))
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"failed with status {status}" if status else "passed"


def run(parts, folder, *, tiny):
    """Return whether every part passed."""
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = []
    with (folder / "summary.md").open("w", buffering=1) as summary:
        for part in parts:
            began_at, log = time.monotonic(), folder / f"{part.name}.log"
            outcomes.append(outcome := run_part(part, log, tiny=tiny))
            lines = log.read_text(errors="replace").splitlines()
            found = [f"- {line[1:].strip()}" for line in lines if line.startswith("|")]
            if outcome != "passed":
                found += ["", f"The end of {log.name}:", "", *(f"    {end}" for end in lines[-8:])]
            heading = f"## {part.name}: {outcome}, after {time.monotonic() - began_at:.0f} s"
            for file in summary, sys.stdout:
                print(heading, "", *found, "", sep="\n", file=file, flush=True)
    return set(outcomes) == {"passed"}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true", help="tiny models, on the CPU")
    parser.add_argument("--only", nargs="+", choices=[part.name for part in PARTS])
    parser.add_argument("--results", type=Path, default=Path("gpu-results"), metavar="FOLDER")
    arguments = parser.parse_args()
    parts = [part for part in PARTS if not arguments.only or part.name in arguments.only]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the part is ended too
    sys.exit(not run(parts, arguments.results, tiny=arguments.tiny))


if __name__ == "__main__":
    main()
