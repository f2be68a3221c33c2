"""How answers are compared, callers are counted, and secrets are kept out of a report."""

import numpy as np
import pytest

from duplex import load_config, payloads
from duplex.audio.formats import to_pcm16
from duplex.check import capacity, machine
from duplex.check.findings import Measured, Status, Timing
from duplex.check.redaction import Redaction
from duplex.check.trials.comparison import Answer, difference

GB = 10**9
SOUND = np.random.default_rng(0).normal(0, 0.1, 800).astype(np.float32)


def speech(samples, synthesis_ms=0):
    return payloads.Speech(to_pcm16(samples), 16000, [], synthesis_ms)


@pytest.mark.parametrize(
    ("one", "other", "status"),
    [
        ([speech(SOUND, 5)], [speech(SOUND[:99], 7), speech(SOUND[99:] * 1.01)], Status.PASSED),
        ([speech(SOUND)], [speech(SOUND * 1.1)], Status.FAILED),
        ([speech(SOUND)], [speech(SOUND[:-1])], Status.FAILED),
        ([payloads.Text("a b"), payloads.Text("c")], [payloads.Text("a bc")], Status.PASSED),
        ([payloads.Text("a b")], [payloads.Text("a b c")], Status.FAILED),
        ([[*range(99), 1, 2]], [[*range(99), 3, 4]], Status.PASSED),  # one close draw
        ([[1, *range(99)]], [[2, *range(99)]], Status.FAILED),
        ([payloads.Usage(1)], [payloads.Usage(2)], Status.SKIPPED),
    ],
)
def test_answers_may_differ_by_rounding_and_by_how_they_are_cut(one, other, status):
    assert difference([Answer.of(one)], [Answer.of(other)]).verdict(0.02)[0] == status


def personaplex(shares, taken_gb=0, **changes):
    """Each stage takes these shares of real time at 1 and 12 rows, on one GPU."""
    config = load_config("personaplex", changes)
    timings = [Timing(rows, 0, 0, share, 0) for rows, share in zip((1, 12), shares, strict=True)]
    taken = [{"cpu": GB, "cuda:0": taken_gb * GB or GB // 5}] * 2
    return [Measured(*each, 1, timings, taken) for each in config.stages.items()], config


@pytest.mark.parametrize("changes", [{}, {"stages.lm.process": "own"}])
def test_stages_that_share_a_process_or_a_gpu_share_its_time(changes):
    status, detail = capacity.in_time(*personaplex((0.1, 0.65), **changes), cores=8)
    assert (status, detail[:15]) == (Status.PASSED, "about 5 callers")


def test_a_count_beyond_the_rows_that_ran_says_so_and_no_caller_is_a_failure():
    _, detail = capacity.in_time(*personaplex((0.05, 0.105)), cores=8)
    assert detail.startswith("about 38 callers")
    assert "extrapolation" in detail
    assert capacity.in_time(*personaplex((0.4, 0.5)), cores=8)[0] == Status.FAILED


def test_memory_is_counted_for_callers_with_full_contexts():
    stages, _ = personaplex((0, 0))
    status, detail = capacity.in_memory(stages, {"cpu": 64 * GB, "cuda:0": 80 * GB})
    assert (status, detail[:16]) == (Status.PASSED, "about 39 callers")
    assert capacity.in_memory(stages, {"cpu": 64 * GB, "cuda:0": 16 * GB})[0] == Status.FAILED
    configs = [stage.config for stage in stages]
    assert capacity.shortage(configs, {"cuda:0": 48 * GB}) is None
    assert capacity.shortage(configs, {"cuda:0": 24 * GB}).endswith("lower batch_size")


def test_a_containers_limit_bounds_the_free_memory(tmp_path):
    (group := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (group / "memory.max").write_text("5000\n")
    (group / "memory.current").write_text("4000\n")
    (group / "memory.stat").write_text("anon 3000\ninactive_file 700\n")
    assert machine.free_host_bytes(tmp_path) == 1700


def test_cards_are_numbered_as_a_stage_would_see_them(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho '0, GPU-a, A, 590.1, 100, 90'\necho '1, GPU-b, B, 590.1, 200, 150'\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert machine.gpus() == {"cuda:0": machine.Gpu("B", "590.1", 200 << 20, 150 << 20)}


def test_the_name_of_a_models_missing_file_is_shown():
    config = load_config("cpu-smart-turn")
    cause = f"cannot download {config.stages['judge'].file}"
    assert Redaction(config)(cause) == cause


def test_no_secret_of_a_config_or_the_environment_is_shown(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret_1")
    monkeypatch.setenv("MINE", "secret_2")
    llm = {
        "kind": "openai-chat",
        "model": "some/model",
        "url": "http://me:secret_3@127.0.0.1:9/secret_4/v1?code=secret_5",
        "api_key_env": "MINE",
        "extra_body": {"user": "a_long_secret_6"},
        "fallback": {"url": "http://127.0.0.1:9/v1", "api_key_env": "sk-secret_7"},
    }
    changes = {"stages.llm": llm, "server.api_key": "secret_8"}
    redact = Redaction(load_config("cpu", changes | {"session.instructions": "Say secret_9."}))
    assert "secret_" not in str(redact.config["stages"]) + str(redact.config["session"])
    assert redact.config["server"]["api_key"] == "<hidden>"
    assert redact.config["stages"]["llm"]["model"] == "some/model"
    log = f"hf_secret_1 secret_2 {llm['url']} a_long_secret_6 sk-secret_7 secret_8 Say secret_9."
    assert "secret_" not in redact(log)
    assert "127.0.0.1:9" in redact(log)
