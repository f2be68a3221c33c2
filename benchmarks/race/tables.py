"""This prints the race's figures as Markdown."""

import math
import os
import platform
import re
from pathlib import Path

from benchmarks.race.measure import Run


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return f"{found[1] if found else platform.machine()}, {os.cpu_count()} cores"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def runs_heading(title: str) -> None:
    heading(
        title,
        *("Server", "Callers", "Turns", "Failed", "First audio, p50 / p95 ms", "Stalled"),
        *("Reply", "Core-s a turn", "RSS / PSS GB", "Callers' own cores", "Their late frames"),
    )


def run_row(run: Run) -> None:
    summary = run.result.summary
    p95_ms = summary.first_audio_ms.p95 if summary.first_audio_ms else math.inf
    row(
        *(run.server, run.result.scenario.callers, summary.turns, summary.failures),
        f"{run.first_audio_ms:.0f} / {p95_ms:.0f}",
        f"{summary.stalled} of {summary.replies}",
        f"{summary.reply_s or 0:.1f} s, {summary.reply_words or 0:.0f} words",
        f"{run.core_s_a_turn:.2f}",
        f"{run.peak.rss_gb:.2f} / {run.peak.pss_gb:.2f}",
        f"{run.callers_cores:.3f}",
        f"{run.result.generator.late_share:.1%}",
    )


def profile(run: Run) -> None:
    """Print where a turn's time goes. A step's time is by the clock, on one thread or several."""
    title = f"{run.server}, callers: {run.result.scenario.callers}"
    heading(f"Processes of {title}", "Process", "Core-s a turn")
    for name, core_s in run.core_s.most_common():
        row(name, f"{core_s / run.turns:.3f}")
    if not (totals := run.stages):
        return
    columns = "Steps a turn", "Their seconds a turn", "Jobs a step", "Part in first audio, ms"
    heading(f"Stages of {title}", "Stage", *columns)
    for stage in sorted({stage for _, stage in totals}):
        steps, spans = (
            totals["step_seconds_count", stage],
            totals["turn_stage_seconds_count", stage],
        )
        row(
            stage,
            f"{steps / run.turns:.1f}",
            f"{totals['step_seconds_sum', stage] / run.turns:.3f}",
            f"{totals['batch_size_sum', stage] / max(1, steps):.2f}",
            f"{1000 * totals['turn_stage_seconds_sum', stage] / max(1, spans):.0f}",
        )
