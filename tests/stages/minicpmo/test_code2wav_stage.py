"""What the stage sends on, when, and what it keeps. The weights are random."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs

from duplex.audio.formats import is_louder
from duplex.stage.payloads import Beat, Briefed, Hush, Speech
from duplex_stages.minicpmo.payloads import Codes, Place
from tests.stages.minicpmo.code2wav_rig import Rig, clip, codes

CODE_SAMPLES = 960
LISTENING = codes(0, unit=True)
NO_SOUND = Beat(b"", 24000)


class Watched:
    """Stands between the stage and its vocoder, to note each batch's rows or to spoil it."""

    def __init__(self, stage):
        self._vocoder, self.shape, self.rows = stage._vocoder, stage._vocoder.shape, []
        self.pads, self.spoil = self._vocoder.pads, lambda sounds: None
        stage._vocoder = self

    def __call__(self, streams, *args, **keys):
        self.rows.append(len(streams))
        sounds, after = self._vocoder(streams, *args, **keys)
        self.spoil(sounds)
        return sounds, after


@pytest.fixture
def rig():
    return Rig()


def reply(rig, *payloads, **cast):
    job = rig.open(*payloads, **cast)
    job.input_ended = True
    rig.run()
    assert job.outcome == "complete"
    return job


def briefed(rig, **cast):
    job = rig.open(duplex=True, **cast)
    rig.run()
    assert job.given == [Briefed()]
    return job


def text_of(speeches):
    return ["".join(word.text for word in each.words) for each in speeches]


def test_the_stage_module_does_not_import_torch():
    check = "import sys, duplex_stages.minicpmo.code2wav.stage; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_reply_begins_with_a_short_chunk_and_every_code_is_heard(rig):
    job = reply(rig, codes(25, "One two"), codes(25, " three"), codes(14, " four.", last=True))
    assert all(isinstance(each, Speech) and is_louder(each.pcm, -50) for each in job.given)
    assert [len(each.pcm) // 2 / CODE_SAMPLES for each in job.given] == [6, 25, 25, 11]
    assert text_of(job.given) == ["One two", " three", " four.", ""]


def test_a_reply_whose_input_just_ends_is_flushed_with_the_text_that_was_held_back(rig):
    job = reply(rig, codes(9, "Yes"), codes(2, ", sir"), codes(0, "."))
    assert len(job.sound) == (3 + 11) * CODE_SAMPLES
    assert text_of(job.given) == ["Yes", ", sir."]


def test_text_that_never_gets_codes_still_arrives(rig):
    assert text_of(reply(rig, codes(0, "Hm", last=True)).given) == ["Hm"]
    job = reply(rig, codes(0, "Hm", unit=True), codes(0, unit=True, last=True), duplex=True)
    assert job.said == [NO_SOUND, Beat(b"", 24000, "Hm", ends_turn=True)]


def test_each_unit_ends_exactly_once_and_a_turns_seconds_are_whole(rig):
    job = reply(
        rig,
        LISTENING,
        codes(2, "So", unit=True),
        codes(12, " it", unit=True),
        codes(10, " goes"),
        codes(15, unit=True),
        codes(60, " on.", unit=True, last=True),
        LISTENING,
        duplex=True,
    )
    assert [
        (len(b.pcm) // 2 / CODE_SAMPLES, b.text, b.ends_tick, b.ends_turn) for b in job.said
    ] == [
        (0, "", True, False),
        (0, "", True, False),
        (25, "So it", True, False),
        (25, " goes", True, False),
        (25, " on.", False, False),
        (25, "", False, False),
        (17, "", True, True),
        (0, "", True, False),
    ]


def test_a_hush_drops_the_turn_and_hands_on_only_the_ends_of_its_units(rig):
    job = briefed(rig)
    job.inbox.append(codes(60, "Long", unit=True))
    rig.step()
    later = codes(25, "New", epoch=1, turn=1, unit=True, last=True)
    stale = codes(25, "stale", unit=True)
    job.inbox.extend([codes(25, " winded"), codes(25, unit=True, last=True), Hush(), stale, later])
    rig.run()
    assert job.said[1:4] == [NO_SOUND] * 3
    assert job.said[4:] == reply(rig, later, duplex=True).said


def test_a_turn_that_was_left_open_passes_nothing_to_the_next(rig):
    second = codes(25, "Two", turn=1, unit=True, last=True)
    job = reply(rig, codes(25, "One", unit=True), second, duplex=True)
    assert [(b.ends_tick, b.ends_turn) for b in job.said[:2]] == [(True, False), (False, True)]
    assert job.said[2:] == reply(rig, second, duplex=True).said


@pytest.mark.parametrize("ending", ["turn's end", "hush", "cancel"])
def test_caches_are_freed_by_a(rig, ending):
    job = briefed(rig)
    job.inbox.append(codes(25, unit=True))
    rig.run()
    keys = weakref.ref(job.state.turn.stream.solver.keys[0])
    gc.disable()  # hundreds of megabytes cannot wait for the collector
    try:
        if ending == "cancel":
            rig.close(job)
        else:
            job.inbox.extend([Hush() if ending == "hush" else codes(3, last=True), LISTENING])
            rig.run()
            assert job.state.turn is None
        assert keys() is None
    finally:
        gc.enable()


def test_a_listeners_unit_ends_in_a_step_that_synthesises_nothing(rig):
    speaker, listener, watched = briefed(rig), briefed(rig), Watched(rig.stage)
    speaker.inbox.append(codes(25, unit=True))
    listener.inbox.append(LISTENING)
    rig.step()
    assert (listener.said, watched.rows) == ([NO_SOUND], [])
    rig.step()
    assert watched.rows == [1]


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="GPU")),
    ],
)
def test_mixed_voices_and_seeds_share_batches_and_sound_as_they_do_alone(device):
    rig = Rig(device=device)
    casts = [
        {"seed": 1},
        {"seed": 1, "clip": clip(1)},
        {"job_seed": 2, "clip": clip(2)},
        {"seed": 3},
    ]
    said = [[codes(70, seed=row // 2, last=True)] for row in range(4)]
    alone = [reply(rig, *own, **cast).sound for own, cast in zip(said, casts, strict=True)]
    watched = Watched(rig.stage)
    jobs = [rig.open(*own, **cast) for own, cast in zip(said, casts, strict=True)]
    rig.run()
    assert watched.rows == [4] * 4
    for job, sound in zip(jobs, alone, strict=True):
        np.testing.assert_allclose(job.sound, sound, atol=1.01 / 32768)
    assert np.abs(alone[0] - alone[1]).max() > 10 / 32768  # they differ only in voice


def test_the_casts_seed_decides_the_noise_and_without_one_the_jobs(rig):
    def sound(**seeds):
        return reply(rig, codes(8, last=True), **seeds).given[0].pcm

    assert sound(seed=5, job_seed=1) == sound(job_seed=5) != sound(job_seed=1)


def test_a_failed_batch_fails_only_its_own_rows_and_leaves_the_voice_as_it_was(rig):
    before, watched = reply(rig, codes(8, last=True)).sound, Watched(rig.stage)
    doomed, other = rig.open(codes(30)), rig.open(codes(8, last=True))
    watched.spoil = lambda _: 1 / 0
    with capture_logs():
        rig.step()
    watched.spoil = lambda _: None
    rig.run()
    assert "ZeroDivisionError" in doomed.outcome
    assert not doomed.given
    np.testing.assert_array_equal(other.sound, before)


def test_a_row_that_is_not_finite_fails_alone(rig):
    Watched(rig.stage).spoil = lambda sounds: sounds[0].fill(np.nan)
    spoilt, other = rig.open(codes(10)), rig.open(codes(10))
    rig.run()
    assert "not finite" in spoilt.outcome
    assert (other.outcome, len(other.given)) == (None, 1)


@pytest.mark.parametrize("code", [-1, 6561])
def test_a_code_out_of_range_fails_its_job_alone(rig, code):
    wrong = rig.open(Codes(Place(0, 0), "", [code] * 30))
    assert reply(rig, codes(8, last=True)).given
    assert wrong.outcome == f"Code2Wav takes codes below 6561, not {code}"
