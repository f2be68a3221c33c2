"""What the `gpu` config needs of its install, as far as that can be tested with no GPU."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import files

import pytest

from duplex import load_config
from duplex_stages.llm.vllm.engine import ENVIRONMENT
from tests.support.serving import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the wheels are Linux's")

OPEN = """
import ctypes, sys
sys.modules["ctranslate2"] = type("Absent", (), {"StorageView": None})  # it would import torch
sys.path.insert(0, sys.argv[1])
from duplex_stages.asr.whisper.engines.ctranslate import open_cublas
open_cublas()
print(ctypes.CDLL("libcublas.so.12").answer())  # by name, as CTranslate2 does
"""


def test_the_vllm_extra_brings_the_cublas_that_ctranslate2_opens():
    [library] = [each for each in files("ctranslate2") if each.name.startswith("libctranslate2")]
    [major] = set(re.findall(rb"libcublas\.so\.(\d+)", library.locate().read_bytes()))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert extras["cuda"][0].startswith(f"nvidia-cublas-cu{major.decode()}")
    assert "duplex-server[cuda]" in extras["vllm"]


@pytest.mark.parametrize(("extras", "pins"), [("", "pins"), ("mcp", "pins"), ("mcp,vllm", "")])
def test_the_image_does_not_hold_vllm_to_pins_that_it_cannot_meet(extras, pins):
    [step] = re.findall(r"^RUN (.*EXTRAS.*)", (ROOT / "Dockerfile").read_text(), re.M)
    script = f'pip() {{ echo "$PIP_CONSTRAINT|$2"; }}; {step}'
    env = {"EXTRAS": extras, "PIP_CONSTRAINT": "pins"}
    said = subprocess.check_output(["/bin/sh", "-c", script], env=env, text=True)
    assert said == f"{pins}|.{extras and f'[{extras}]'}\n"


@pytest.mark.slow
def test_pips_cublas_is_found_by_name_once_it_has_been_opened(tmp_path):
    (folder := tmp_path / "nvidia/cublas/lib").mkdir(parents=True)
    build = "cc -shared -fPIC -x c - -Wl,-soname,libcublas.so.12 -o libcublas.so.12"
    subprocess.run(build.split(), input=b"int answer() { return 42; }", cwd=folder, check=True)
    assert subprocess.check_output([sys.executable, "-c", OPEN, tmp_path], text=True) == "42\n"


def test_vllm_needs_no_cuda_toolkit_and_does_not_measure_memory_beside_whisper():
    assert ENVIRONMENT["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
    assert load_config("gpu").stages["llm"].engine["kv_cache_memory_bytes"]
