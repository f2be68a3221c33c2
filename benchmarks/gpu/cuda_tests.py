"""Every test that is skipped for want of a GPU. With `--tiny` they are only collected.

Each file has a process of its own, since one fault on the device spoils all that follows it. This
module is also the pytest plugin that chooses the tests.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

_MENTION = re.compile(r"needs_gpu|needs (a|two) GPU|import .*\bCUDA\b|cuda\.is_available\(\), ")
_NONE_CHOSEN = 5  # pytest's exit status


def files():
    found = [path for path in Path("tests").rglob("test_*.py") if _MENTION.search(path.read_text())]
    return sorted(map(str, found))


def pytest_collection_modifyitems(config, items):
    def needs_gpu(item):
        return any("GPU" in mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))

    config.hook.pytest_deselected(items=[item for item in items if not needs_gpu(item)])
    items[:] = filter(needs_gpu, items)


def pytest(*arguments):
    """Plugins that happen to be installed are left out, so that every machine runs the same."""
    plugins = "-p", __spec__.name, "-p", "pytest_asyncio.plugin", "-p", "no:cacheprovider"
    command = [sys.executable, "-m", "pytest", *plugins, "-m", "", "-q", "--tb=short", *arguments]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "2"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def main():
    if "--tiny" in sys.argv:
        status, output = pytest("--collect-only", *files())
        print(output, f"| {output.splitlines()[-1]}", sep="\n")
        sys.exit(status)

    import torch

    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU, so every test would be skipped")
    print(f"| torch {torch.__version__}, on {torch.cuda.get_device_name()}")
    has_failed = False
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) * 3 // 4)) as pool:
        runs = {pool.submit(pytest, file): file for file in files()}
        for run in as_completed(runs):
            status, output = run.result()
            print(output, f"| {runs[run]}: {output.strip().rpartition(os.linesep)[2]}", sep="\n")
            has_failed |= status not in (0, _NONE_CHOSEN)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
