"""`duplex check` proves a config on this machine, and writes a report."""

import signal
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from duplex.check import machine, report
from duplex.check.findings import PIPELINE, Finding, Status
from duplex.check.redaction import Redaction
from duplex.check.run import Check
from duplex.cli import config_options as options
from duplex.cli.terminal import explained, file_option, printable
from duplex.config.errors import ConfigError
from duplex.config.replicas import flatten, replicate

_COLOURS = {Status.PASSED: "green", Status.FAILED: "red", Status.SKIPPED: "yellow"}
_INTERRUPTED = 130


def check(
    config: options.Source = "cpu",
    assignments: options.Assignments = None,
    random: Annotated[
        bool,
        typer.Option("--random", help="Use random weights of full size, and download nothing."),
    ] = False,
    out: Annotated[Path, file_option("Where to write the report.")] = Path("duplex-check.md"),
    llm: options.Llm = None,
    llm_url: options.LlmUrl = None,
    llm_free: options.LlmFree = False,
    stt: options.Stt = None,
    stt_url: options.SttUrl = None,
    tts: options.Tts = None,
    tts_url: options.TtsUrl = None,
) -> None:
    """Find out whether a config works on this machine, and how many callers it holds."""
    flags = options.model_keys(llm, llm_url, stt, stt_url, tts, tts_url, llm_free)
    with explained():
        loaded = options.load(config, assignments, flags)
        if out.is_file() and Path(config).is_file() and out.samefile(config):
            raise ConfigError("the report would overwrite the config: choose another --out")
        _write(out, "", "a")  # better known now than in ten minutes
    redact, hardware = Redaction(loaded), machine.describe()
    width = max(map(len, [PIPELINE, *flatten(replicate(loaded.stages))]))

    def show(finding: Finding) -> None:
        status = typer.style(f"{finding.status:7}", _COLOURS[finding.status])
        what = f"{finding.subject:{width}}  {finding.check:6}  {redact(finding.detail)}"
        typer.echo(f"{status}  {printable(what)}")

    def show_progress(text: str) -> None:
        typer.secho(printable(f"... {redact(text)}"), dim=True, err=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the report is written
    running, is_whole = Check(loaded, show, show_progress, random=random), False
    try:
        uvloop.run(running.run())
        is_whole = True
    except KeyboardInterrupt:
        raise typer.Exit(_INTERRUPTED) from None
    finally:
        with explained():
            _write(out, report.render(running, config, hardware, redact, is_whole=is_whole), "w")
        result = report.summary(running, is_whole=is_whole)
        typer.echo(printable(f"{result}. The report is in {out}"))
    raise typer.Exit(int(running.has_failed))


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
