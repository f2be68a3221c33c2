"""The report is one Markdown file with all that someone else needs to understand a result."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version

from duplex.check import machine
from duplex.check.findings import Status, milliseconds
from duplex.check.redaction import Redaction
from duplex.check.run import Check


def summary(check: Check, *, is_whole: bool) -> str:
    counts = Counter(each.status for each in check.findings)
    told = ", ".join(f"{counts[status]} {status.name.lower()}" for status in Status)
    return told if is_whole else f"{told}, and then it was interrupted while {check.doing}"


def render(
    check: Check, source: str, hardware: Mapping[str, str], redact: Redaction, *, is_whole: bool
) -> str:
    """`hardware` describes the machine as it was before the check."""
    return "\n\n".join(_sections(check, redact(source), hardware, redact, is_whole)) + "\n"


def _sections(
    check: Check, source: str, hardware: Mapping[str, str], redact: Redaction, is_whole: bool
) -> Iterator[str]:
    yield "# duplex check"
    facts = {
        "Result": summary(check, is_whole=is_whole),
        "Config": source + (", with --random" if check.random else ""),
        "Version": version("duplex-server"),
        "Time": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    }
    yield _table(("", ""), (facts | dict(hardware)).items())
    yield "## Checks"
    rows = ((each.subject, each.check, each.status, redact(each.detail)) for each in check.findings)
    yield _table(("Subject", "Check", "Result", "Detail"), rows)
    yield "## Steps"
    yield _table(
        ("Stage", "Rows", "Mean step", "Longest step", "Share of real time", "Cores", "Memory"),
        (
            (
                stage.name,
                timing.rows,
                milliseconds(timing.mean_step_s),
                milliseconds(timing.longest_step_s),
                f"{timing.share:.1%}",
                f"{timing.cores:.2f}",
                machine.sizes(taken),
            )
            for stage in check.measured
            for timing, taken in zip(stage.timings, stage.taken_bytes, strict=True)
        ),
    )
    for finding in check.findings:
        if finding.log:
            yield f"## Log of {_cell(finding.subject)}: {finding.check}"
            yield _block(redact(finding.log))
    if check.log and not is_whole:
        yield "## Log at the interruption"
        yield _block(redact("\n".join(check.log)))
    yield "## Config"
    tables = {name: each for name, each in redact.config.items() if name != "stages"}
    tables |= {f"stages.{name}": each for name, each in redact.config["stages"].items()}
    yield _block(redact("\n".join(f"{name} = {json.dumps(each)}" for name, each in tables.items())))
    yield "## Packages"
    yield _block(" ".join(machine.packages()))


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heads, ["---"] * len(heads), *([_cell(each) for each in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    """A model's words and a library's errors stay text."""
    return re.sub(r"[\\|<\[`*]", r"\\\g<0>", " ".join(str(value).split()))


def _block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}\n{text}\n{fence}"
