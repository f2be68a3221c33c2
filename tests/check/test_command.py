"""`duplex check` as a user runs it."""

import asyncio
import re
import signal
import socket
import subprocess
import sys
from functools import partial

import pytest

from tests.stages.endpoint.mock import listening, says
from tests.support.serving import SCRIPTED, duplex

OWN_STAGES = """
[server]
max_sessions = 2
api_key = "the-servers-key"

[pipeline]
edges = [
    "session -> vad -> session",
    "session -> asr -> session",
    "session -> llm -> composer -> singer -> session",
    "llm -> session",
]

[stages]
vad.kind = "tests.support.scripted:Vad"
asr.kind = "tests.support.scripted:Asr"
llm.kind = "tests.support.scripted:Llm"
composer.kind = "tests.check.stages:Composer"

[stages.singer]
kind = "tests.check.stages:Singer"
password = "open sesame"
"""


class Checked:
    def __init__(self, folder, *arguments):
        self.result = duplex("check", *arguments, cwd=folder)
        self.report = (folder / "duplex-check.md").read_text()
        lines = re.findall(r"^(ok|FAILED|skipped) +(\S+) +(\S+) +(.+)", self.result.stdout, re.M)
        self.found = {(subject, check): (status, why) for status, subject, check, why in lines}

    def says(self, subject, check):
        return ": ".join(self.found[subject, check])

    def with_status(self, status):
        return {key for key, (each, _) in self.found.items() if each == status}


def with_faults(folder, faults, *arguments):
    replicas = ", ".join(f'{{ fault = "{fault}" }}' for fault in faults)
    (folder / "own.toml").write_text(f"{OWN_STAGES}replicas = [{replicas}]\n")
    return Checked(folder, "--config", "own.toml", *arguments)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    faults = "library", "gated", "crash", "leak", "graphs", "unseeded", "", "faint-leak", "rounding"
    return with_faults(tmp_path_factory.mktemp("faulty"), faults)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subject", "check", "expected"),
    [
        ("singer[0]", "load", "FAILED: a library is missing .*a_library_that_is_absent"),
        ("singer[0]", "batch", "skipped: the stage has run no job"),
        ("singer[1]", "load", "FAILED: the model is gated"),
        ("singer[2]", "jobs", "FAILED: .*killed by signal 9"),
        ("singer[3]", "batch", "FAILED: 2 rows against each alone"),
        ("singer[4]", "batch", "ok: "),
        ("singer[4]", "graphs", "FAILED: against eager steps"),
        ("singer[5]", "batch", "skipped: a lone row does not repeat itself"),
        ("singer[6]", "jobs", "ok: a step, by rows: .* ms at 1, .* ms at 2"),
        ("singer[6]", "graphs", "ok: against eager steps"),
        ("singer[6]", "batch", "ok: .*beside other rows, exactly the same"),
        ("singer[7]", "batch", "FAILED: a row depends on the others in its batch"),
        ("singer[8]", "batch", "ok: .*beside other rows, not exactly the same"),
        ("pipeline", "call", r"skipped: no job has run on singer\[0\]"),
    ],
)
def test_each_fault_is_named_and_the_check_goes_on(faulty, subject, check, expected):
    assert re.match(expected, faulty.says(subject, check))


@pytest.mark.slow
def test_a_failure_gives_status_1_and_a_report_with_the_log_and_no_secret(faulty):
    assert faulty.result.returncode == 1
    assert "logging in with <hidden>" in faulty.report
    assert "numpy==" in faulty.report
    for secret in ("open sesame", "the-servers-key"):
        assert secret not in faulty.report + faulty.result.stdout + faulty.result.stderr


@pytest.mark.slow
def test_random_refuses_what_would_not_fit_and_skips_what_needs_weights(tmp_path):
    checked = with_faults(tmp_path, ["size"], "--random")
    assert re.match(r"FAILED: at full size it needs .* is free", checked.says("singer[0]", "load"))
    assert "skipped: it cannot run without its weights" in checked.says("asr", "load")
    assert not checked.with_status("ok")
    assert checked.result.returncode == 1


def test_a_report_that_cannot_be_written_is_known_before_anything_loads(tmp_path):
    result = duplex("check", *SCRIPTED, "--out", tmp_path / "absent" / "report.md")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("duplex: cannot write")


@pytest.mark.slow
def test_a_dead_endpoint_is_named_at_once_and_ctrl_c_keeps_its_log(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1?key=not-for-the-report"
        command = [sys.executable, "-m", "duplex", "check", "--llm", "any", "--llm-url", url]
        # A shell's background job, as these tests can be, passes on that SIGINT is to be ignored.
        as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with subprocess.Popen(
            command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
        ) as check:
            waiting = next(line for line in check.stderr if "waiting" in line or "vad" in line)
            check.send_signal(signal.SIGINT)
            assert check.wait(60) == 130
    assert "the connection to the language model" in waiting
    report = (tmp_path / "duplex-check.md").read_text()
    assert "interrupted while checking llm" in report
    assert "waiting for the endpoint" in report
    assert "not-for-the-report" not in report + waiting


@pytest.mark.slow
async def test_a_cascade_with_an_endpoint_is_heard_to_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("DUPLEX_LLM_API_KEY", "sk-not-for-the-report")
    async with listening(lambda _: says("The air scatters blue light the most.")) as endpoint:
        options = "--llm", "any", "--llm-url", f"{endpoint.url}/v1"
        checked = await asyncio.to_thread(Checked, tmp_path, *options)
    assert checked.result.returncode == 0, checked.result.stdout
    assert re.match("ok: .*scatters blue light", checked.says("pipeline", "speech"))
    assert checked.says("llm", "batch") == "skipped: it is an endpoint"
    assert "sk-not" not in checked.report
