"""This times a decoding step of llama.cpp in Q8_0, without sampling, by its own benchmark.

python -m benchmarks.peer.tokens
"""

import json
import subprocess
from collections.abc import Sequence

from benchmarks.peer.install import llama_model, llama_program


def step_ms(
    threads: int, rows: Sequence[int] = (1, 4, 8), context_tokens: int = 400, steps: int = 32
) -> dict[int, float]:
    """Return the mean time of a step for each number of rows. Each row has its own context."""
    options = {
        "--model": llama_model(),
        "--threads": threads,
        "--threads-batch": threads,
        "--ctx-size": max(rows) * (context_tokens + steps),
        "--output-format": "jsonl",
        "-npp": context_tokens,
        "-ntg": steps,
        "-npl": ",".join(map(str, rows)),
    }
    words = [str(word) for option in options.items() for word in option]
    command = [llama_program("llama-batched-bench"), "--offline", *words]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    runs = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {run["pl"]: 1000 * run["t_tg"] / steps for run in runs}


if __name__ == "__main__":
    for threads in 1, 2:
        for rows, ms in step_ms(threads).items():
            print(f"threads {threads}, rows {rows}: {ms:.1f} ms", flush=True)
