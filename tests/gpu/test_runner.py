"""`make gpu` must work the first time that a GPU is at hand, so all but the GPU is tried here."""

import contextlib
import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from benchmarks.gpu.__main__ import PARTS, Part, run
from benchmarks.gpu.calls import most_that
from tests.support.serving import wait_until

ROOT = Path(__file__).parents[2]
ENV = os.environ | {"PYTHONPATH": "stages"}
FAMILIES = "codecs", "minicpmo", "personaplex", "qwen_omni", "qwen_speech", "tts/qwen3"
pytestmark = pytest.mark.slow


def with_needs(name):
    yield name
    for need in map(Requirement, distribution(name).requires or ()):
        if not need.marker or need.marker.evaluate({"extra": ""}):
            yield from with_needs(need.name)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A Python that has torch, NumPy and the wheels, and not even this project."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    lines = (ROOT / "benchmarks/gpu/requirements.txt").read_text().splitlines()
    wheels = [Requirement(line).name for line in lines if not line.startswith("#")]
    for package in map(distribution, {*with_needs("torch"), "numpy", *wheels}):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    return folder / "bin/python"


def test_every_part_runs_at_a_tiny_size_with_only_torch_numpy_and_the_wheels(python, tmp_path):
    absent = subprocess.run([python, "-c", "import onnxruntime"], env=ENV, capture_output=True)
    assert b"ModuleNotFoundError" in absent.stderr
    command = [python, "-m", "benchmarks.gpu", "--tiny", "--results", tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=ENV, check=False)
    summary = (tmp_path / "summary.md").read_text()
    assert done.returncode == 0, summary
    assert summary.count(": passed") == len(PARTS)
    assert summary.count("calls run in real time") >= 4
    assert summary.count("first audio in") == 2


def test_the_wheels_also_cover_what_a_stage_imports_only_as_it_loads(python):
    stages = ROOT / "stages"
    paths = [path for each in FAMILIES for path in (stages / "duplex_stages" / each).rglob("*.py")]
    names = [".".join(path.relative_to(stages).with_suffix("").parts) for path in paths]
    script = f"import {', '.join(name.removesuffix('.__init__') for name in names)}"
    subprocess.run([python], input=script, text=True, cwd=ROOT, env=ENV, check=True)


def test_the_limits_leave_a_minute_of_the_ten():
    assert sum(part.limit_s for part in PARTS) <= 9 * 60


def test_a_part_that_fails_or_hangs_keeps_its_findings_and_does_not_stop_the_next(
    tmp_path, monkeypatch
):
    def wait_once_hung(process, timeout=None):
        """CI runs this only when the cores are idle, so a part can take long to start."""
        if "hangs" in process.args:
            wait_until(lambda: re.search(r"^\d+\n", Path("b.log").read_text(), re.M), 600)
        return wait(process, timeout)

    wait = subprocess.Popen.wait
    monkeypatch.setattr(subprocess.Popen, "wait", wait_once_hung)
    monkeypatch.chdir(tmp_path)
    Path("fails.py").write_text("print('| first')\n1 / 0")
    Path("hangs.py").write_text(
        f"import subprocess\nchild = subprocess.Popen([{sys.executable!r}, '-c', 'import signal; "
        "signal.pause()'])\nprint('| second')\nprint(child.pid)\nchild.wait()"
    )
    Path("works.py").write_text("print('| third')")
    parts = [Part("a", "fails", 600), Part("b", "hangs", 1), Part("c", "works", 600)]
    assert not run(parts, tmp_path, tiny=False)
    summary = Path("summary.md").read_text()
    for wanted in "a: failed", "- first", "ZeroDivision", "b: ran out", "- second", "c: passed":
        assert wanted in summary
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(Path("b.log").read_text().split()[-1]))
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("truth", [0, 1, 15, 16, 41, 100, 192])
def test_the_search_finds_the_most_calls_within_a_sixteenth_in_a_few_tries(truth):
    tried = []
    found = most_that(lambda calls: tried.append(calls) or calls <= truth, 192)
    assert truth * 15 / 16 <= found <= truth
    assert len(tried) <= 8
