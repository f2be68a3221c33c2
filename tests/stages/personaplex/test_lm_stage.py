"""The stage, stepped by hand on a clock that moves only when told to."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch
from structlog.testing import capture_logs

from duplex import load_config
from duplex.stage.payloads import Briefed, Briefing, Hush, Sampling
from duplex_stages.nn.streaming.ring import KvRing
from duplex_stages.nn.streaming.rows import Rows
from duplex_stages.personaplex.lm import loading as lm_loading
from duplex_stages.personaplex.lm import stage as lm_stage
from duplex_stages.personaplex.lm.config import MoshiConfig
from duplex_stages.personaplex.lm.stage import MoshiStage
from duplex_stages.personaplex.payloads import SILENCE, Heard, Persona, Voiced
from tests.stages.personaplex.tiny import needs_gpu, random_codes, write_model

HEARD = [Heard(codes) for codes in random_codes(12, seed=0)]
QUIET = Voiced(list(SILENCE), "")


class Job:
    def __init__(self, seed, *inbox):
        self.seed, self.inbox, self.input_ended = seed, deque(inbox), False
        self.given, self.outcome = [], None
        self.emit = self.given.append

    def finish(self):
        self.outcome = "finished"

    def fail(self, message):
        self.outcome = message


class Rig:
    def __init__(self, monkeypatch, slice_costs_s=None, **keys):
        self.now, self.jobs = 0.0, []
        monkeypatch.setattr(lm_stage, "time", SimpleNamespace(monotonic=lambda: self.now))
        if slice_costs_s is not None:
            monkeypatch.setattr(lm_loading, "_time_slices", lambda *_: slice_costs_s)
        sizes = {"batch_size": 3, "context_frames": 200, "max_prompt_frames": 100, "threads": 1}
        self.stage = MoshiStage(
            MoshiConfig(kind="moshi", **{"random_weights_seed": 0} | sizes | keys)
        )

    def open(self, instructions="", job_seed=0, **sampling):
        job = Job(job_seed, Persona(Briefing(instructions, sampling=Sampling(**sampling)), []))
        job.state = self.stage.open(job)
        self.jobs.append(job)
        return job

    def step(self):
        if ready := [job for job in self.jobs if self.stage.is_ready(job)]:
            self.stage.step(ready)
        for job in [job for job in ready if job.outcome]:
            self.jobs.remove(job)
            self.stage.close(job)
        return ready

    def settle(self):
        while self.step():
            pass

    def call(self, inbox, **options):
        job = self.open(**options)
        job.inbox += inbox
        job.input_ended = True
        self.settle()
        return job

    def unread(self, job):
        return self.stage._unread(job)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_call_is_briefed_and_then_answered_frame_for_frame(monkeypatch, device):
    with capture_logs() as logs:
        rig = Rig(monkeypatch, device=device, dtype="float32" if device == "cpu" else "bfloat16")
    job = rig.call(HEARD, instructions="Be brief.")
    assert [type(payload) for payload in job.given] == [Briefed] + [Voiced] * len(HEARD)
    assert len({voiced.codes[0] for voiced in job.given[1:]}) > 6
    assert "".join(voiced.text for voiced in job.given[1:]).startswith(" ")
    assert job.outcome == "finished"
    assert "noise" in logs[0]["event"]


def test_a_folder_gives_the_weights_the_vocabulary_and_the_voices(monkeypatch, tmp_path):
    write_model(tmp_path)
    rig = Rig(monkeypatch, random_weights_seed=None, model=str(tmp_path), voices=("OWN",))
    assert rig.unread(rig.open()) == 5 + 1 + 12
    given = rig.call(HEARD, instructions="it costs five").given
    assert len(given) == 1 + len(HEARD)
    assert "".join(voiced.text for voiced in given[1:])


def test_without_a_prompt_the_first_frame_is_silence_and_instructions_change_nothing(monkeypatch):
    rig = Rig(monkeypatch, takes_prompt=False)
    given = rig.call(HEARD).given
    assert given[:2] == [Briefed(), QUIET]
    assert QUIET not in given[2:]
    assert rig.call(HEARD, instructions="Be brief.").given == given


def test_a_briefings_sampling_and_seed_come_before_the_configs_and_the_jobs(monkeypatch):
    rig = Rig(monkeypatch)

    def given(job_seed, **sampling):
        return rig.call(HEARD[:4], job_seed=job_seed, **sampling).given

    assert given(1) == given(1) != given(2)
    assert given(2, seed=1) == given(1)
    assert given(1, text_temperature=0, audio_top_k=1) == given(
        2, text_top_k=1, audio_temperature=0
    )


def test_a_hush_silences_the_frames_that_follow_it_for_the_configured_time(monkeypatch):
    job = Rig(monkeypatch, hush_ms=240).call([*HEARD[:2], Hush(), *HEARD[2:7]])
    assert [each == QUIET for each in job.given[1:]] == [False] * 2 + [True] * 3 + [False] * 2


def test_a_code_out_of_range_fails_its_own_call_only(monkeypatch):
    rig = Rig(monkeypatch)
    good, bad = rig.open(), rig.open()
    rig.settle()
    good.inbox.append(HEARD[0])
    bad.inbox.append(Heard([5000] * 8))
    rig.settle()
    assert "eight codes" in bad.outcome
    assert (good.outcome, len(good.given)) == (None, 2)


def test_a_prompt_is_read_only_in_slices_that_end_before_the_next_tick(monkeypatch):
    rig = Rig(monkeypatch, {4: 0.01, 16: 0.04, 64: 0.07})
    running = rig.open()
    rig.settle()
    running.inbox.append(HEARD[0])
    rig.step()
    newcomer = rig.open("a role that is not in the cache")
    whole = rig.unread(newcomer)
    assert not rig.step(), "the tick's output goes first"
    for at, read in (rig.stage.wake_at(), 16), (0.045, 20), (0.055, 20):
        rig.now = at
        rig.step()
        assert rig.unread(newcomer) == whole - read
    rig.now = rig.stage.wake_at()  # the running call has stalled
    rig.settle()
    assert newcomer.given == [Briefed()]


def test_with_no_time_between_ticks_a_prompt_rides_along_and_disturbs_nobody(monkeypatch):
    rig = Rig(monkeypatch, {}, voices=(), prompt_cache_frames=0)
    alone = rig.call(HEARD).given
    running = rig.open()
    rig.settle()
    newcomer = rig.open()
    for heard in HEARD:
        assert not newcomer.given
        running.inbox.append(heard)
        rig.settle()
        rig.now += 0.08
    assert (running.given, newcomer.given) == (alone, [Briefed()])


@pytest.mark.parametrize("name", ["personaplex", "personaplex-dummy", "moshi"])
def test_every_session_that_a_bundled_config_admits_has_a_row(name):
    config = load_config(name)
    assert {stage.batch_size for stage in config.stages.values()} == {config.server.max_sessions}
    assert len(config.voice_names()) == (0 if name == "moshi" else 18)


def test_an_8_bit_ring_is_set_in_the_config_and_halves_what_a_caller_is_said_to_take(monkeypatch):
    rig = Rig(monkeypatch, kv_quantization="int8")
    assert rig.stage._agents._ring.store.dtype == torch.int8
    assert len(rig.call(HEARD, instructions="Be brief.").given) == 1 + len(HEARD)
    config = MoshiConfig(kind="moshi", dtype="bfloat16", kv_quantization="int8")
    ring = KvRing(Rows(1, torch.device("meta"), 3000), 32, 32, 128, torch.bfloat16, in_8_bits=True)
    taken = ring.store.nbytes + ring.scales.nbytes
    assert config.footprint().caller_bytes == pytest.approx(taken, rel=1e-3)
