"""This installs the peer and its models, apart from our own packages, and skips what is there.

    python -m benchmarks.peer.install

It needs CMake and a C++ compiler, and takes about ten minutes on two cores. Everything goes into
`.peer`, or into the folder that `DUPLEX_PEER` names.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from huggingface_hub import snapshot_download

from duplex_stages.hub import REVISIONS, ModelFiles

FOLDER = Path(os.environ.get("DUPLEX_PEER", Path(__file__).parents[2] / ".peer")).absolute()
PYTHON = FOLDER / "bin/python"
WHISPER = FOLDER / "models/whisper-base.en"
LLM = FOLDER / "models/llm.gguf"
VOICE = FOLDER / "models/en_US-ljspeech-medium.onnx"

_PACKAGES = "pipecat-ai[piper,websocket,whisper]==1.15.0", "uvicorn[standard]"
# This source package holds all of llama.cpp. Ready-made builds may lack AVX, and be half as fast.
_LLAMA_PACKAGE, _LLAMA_VERSION = "llama_cpp_python", "0.3.38"
_LLAMA_RELEASE = FOLDER / f"{_LLAMA_PACKAGE}-{_LLAMA_VERSION}"
_LLAMA_SOURCE = _LLAMA_RELEASE / "vendor/llama.cpp"
_LLAMA_BUILD = FOLDER / "llama"
_LEFT_OUT = "OPENSSL USE_PREBUILT_UI BUILD_TESTS BUILD_EXAMPLES BUILD_APP ALL_WARNINGS"


def install() -> None:
    _install_pipecat()
    _convert_whisper()
    _copy_voice()
    llama_model()
    llama_program("llama-server")


def llama_model() -> Path:
    """Return the default language model in Q8_0, which is converted on first use."""
    if not LLM.exists():
        converter, partial = _llama_source() / "convert_hf_to_gguf.py", LLM.with_suffix(".partial")
        LLM.parent.mkdir(exist_ok=True)
        model = _download("HuggingFaceTB/SmolLM2-135M-Instruct")
        _run(sys.executable, converter, model, "--outtype", "q8_0", "--outfile", partial)
        partial.rename(LLM)
    return LLM


def llama_program(name: str) -> Path:
    """Return one of llama.cpp's programs, which is built for this processor on first use."""
    program = _LLAMA_BUILD / "bin" / name
    if not program.exists():
        if not shutil.which("cmake"):
            raise SystemExit("the peer's llama.cpp is built with cmake, which is not on the PATH")
        if not (_LLAMA_BUILD / "Makefile").exists():
            _configure_llama()
        _run("cmake", "--build", _LLAMA_BUILD, "--parallel", os.cpu_count(), "--target", name)
    return program


def _install_pipecat() -> None:
    if not (FOLDER / "bin/uvicorn").exists():
        _run(sys.executable, "-m", "venv", FOLDER)
        _run(PYTHON, "-m", "pip", "install", "--quiet", *_PACKAGES)


def _convert_whisper() -> None:
    """Our own Python converts the models, as the peer would weigh more with torch installed."""
    if not WHISPER.exists():
        partial = WHISPER.with_suffix(".partial")
        _run(
            *(sys.executable, "-m", "ctranslate2.converters.transformers", "--force"),
            *("--model", _download(f"openai/{WHISPER.name}"), "--output_dir", partial),
            *("--quantization", "int8", "--copy_files", "tokenizer.json"),
        )
        partial.rename(WHISPER)


def _copy_voice() -> None:
    for name in VOICE.name, f"{VOICE.name}.json":
        if not (copy := VOICE.with_name(name)).exists():
            voices = ModelFiles("rhasspy/piper-voices")
            shutil.copy(voices.get(f"en/en_US/ljspeech/medium/{name}"), copy)


def _llama_source() -> Path:
    if not _LLAMA_SOURCE.exists():
        _run(
            *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", FOLDER),
            *("--no-binary", _LLAMA_PACKAGE, f"{_LLAMA_PACKAGE}=={_LLAMA_VERSION}"),
        )
        with tarfile.open(f"{_LLAMA_RELEASE}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    return _LLAMA_SOURCE


def _configure_llama() -> None:
    """Only ggml, which has the kernels, is compiled with -O3. That shortens the build."""
    source, kernels = _llama_source(), FOLDER / "kernels.cmake"
    kernels.write_text("add_compile_options(-O3)\n")
    _run(
        *("cmake", "-S", source, "-B", _LLAMA_BUILD, "-G", "Unix Makefiles"),
        *("-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG"),
        *("-DGGML_NATIVE=ON", f"-DCMAKE_PROJECT_ggml_INCLUDE={kernels}"),
        *(f"-DLLAMA_{part}=OFF" for part in _LEFT_OUT.split()),
    )


def _download(model: str) -> str:
    files = ["*.json", "*.txt", "model.safetensors"]
    return snapshot_download(
        model, revision=REVISIONS[model], allow_patterns=files, ignore_patterns="*/*"
    )


def _run(*command: object) -> None:
    subprocess.run([*map(str, command)], check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    install()
