"""MiniCPM-o's captured steps give what its eager ones do. The weights are random."""

import numpy as np
import pytest
import torch

from duplex_stages.minicpmo.code2wav.vocoder import Vocoder
from duplex_stages.minicpmo.talker.config import CodeSampling
from duplex_stages.minicpmo.talker.sampler import Draw
from tests.stages.minicpmo.code2wav_rig import Rig, clip, codes
from tests.stages.minicpmo.talking import HandJob, cast, run, talker, thought
from tests.support.graphs import CUDA, graphs_on_cpu, needs_gpu

SMALL_TALKER = {"batch_size": 3, "context_tokens": 256}


def spoken_codes(stage):
    wishes = {}, {"audio_top_k": 1000, "audio_temperature": 1.5}, {"audio_temperature": 0.0}, {}
    jobs = []
    for seed, wish in enumerate(wishes):
        is_duplex = seed != 1
        counts = [2 + seed] * 2 + [30 if seed == 3 else 1]
        thoughts = [
            thought(count, seed=seed + at, unit=is_duplex, last=at == 2)
            for at, count in enumerate(counts)
        ]
        jobs.append(HandJob(stage, cast(is_duplex=is_duplex, **wish), *thoughts, seed=seed))
    return [job.given for job in run(stage, *jobs)]


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_talkers_graphs_draw_the_codes_of_its_eager_steps(device):
    keys = SMALL_TALKER | {"catch_up_codes": 10, "max_codes_per_token": 1}
    wanted = spoken_codes(talker(**keys))
    with graphs_on_cpu(device):
        assert spoken_codes(talker(device=device, **keys)) == wanted


def test_with_graphs_a_units_text_is_read_by_them_too():
    with graphs_on_cpu() as captured:
        stage = talker(**SMALL_TALKER)
        before = sum(graph.replays for graph in captured)
        [job] = run(stage, HandJob(stage, cast(), thought(3), thought(5)))
    draws = len(job.codes) + 1  # the first unit ends by drawing the end
    passes = 3 + 5 + draws
    assert sum(graph.replays for graph in captured) - before == passes + draws


def test_codes_are_drawn_as_often_as_their_odds_say():
    stage = talker(sampling=CodeSampling(top_p=1.0, repetition_penalty=2))
    logits = torch.full((6562,), -50.0)
    logits[[5, 9, 700, 6561]] = torch.tensor([4.0, -0.5, 0.0, 9.0])
    stage.batch.talker.logits = lambda hidden: logits.repeat(len(hidden), 1)
    draws = [Draw(1.0, 0, (row + 0.5) / 100, False, [5, 9, 5]) for row in range(100)]
    drawn = stage.batch.sampler([torch.zeros(64)] * 100, draws)
    wanted = torch.tensor([1.0, -1.0, 0.0]).softmax(0) * 100
    np.testing.assert_allclose([drawn.count(code) for code in (5, 9, 700)], wanted, atol=1)


def test_a_row_whose_logits_are_not_finite_fails_alone():
    stage = talker()
    head = stage.batch.talker.logits
    stage.batch.talker.logits = lambda hidden: head(hidden).index_fill(
        0, torch.arange(1, len(hidden)), torch.nan
    )
    sound, spoilt = run(stage, *(HandJob(stage, cast(), thought(2)) for _ in range(2)))
    assert "not finite" in spoilt.error
    assert (sound.error, sound.pieces[-1].place.ends_unit) == (None, True)


def sounds(rig):
    """Turns begin at different times, so each batch mixes first, middle and last chunks."""
    jobs = []
    for row, count in enumerate([112, 1, 41, 67, 10]):
        jobs.append(rig.open(codes(count, seed=row, last=True), seed=row, clip=clip(row % 2)))
        while not jobs[-1].given:
            rig.step()
    rig.run()
    return [job.sound for job in jobs]


@pytest.mark.parametrize("cuda_graphs", [True, False])
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_unlike_chunks_share_a_padded_batch_and_sound_as_they_do_alone(
    device, cuda_graphs, monkeypatch
):
    wanted, batches, vocode = sounds(Rig(batch_size=1)), [], Vocoder.__call__

    def watch(vocoder, streams, codes, seeds, is_last):
        batches.append({(s.shape, len(c)) for s, c in zip(streams, codes, strict=True)})
        return vocode(vocoder, streams, codes, seeds, is_last)

    monkeypatch.setattr(Vocoder, "__call__", watch)
    with graphs_on_cpu(device):
        heard = sounds(Rig(device=device, batch_size=3, cuda_graphs=cuda_graphs))
    assert max(map(len, batches)) == 3
    for sound, alone in zip(heard, wanted, strict=True):
        np.testing.assert_allclose(sound, alone, atol=(1.01 if device == "cpu" else 10) / 32768)


@needs_gpu
def test_at_the_published_size_code2wavs_graphs_sound_as_the_cpu_does():
    """tests/parity compares the CPU with the makers' code, at this size too."""

    def sound(device):
        rig = Rig(device=device, random_size="full", threads=4, batch_size=2)
        job = rig.open(codes(70, last=True))
        rig.run()
        return job.sound

    wanted = sound("cpu")
    assert np.linalg.norm(sound("cuda") - wanted) < 5e-3 * np.linalg.norm(wanted)


def test_a_nan_that_one_stream_left_in_the_graphs_inputs_does_not_reach_the_next():
    with graphs_on_cpu():
        rig = Rig(batch_size=1)
        first = rig.open(codes(12, last=True))
        rig.run()
        vocoder = rig.stage._vocoder
        with torch.inference_mode():
            for graphs in vocoder._encoder_graphs, vocoder._hift_graphs:
                for tensor in filter(torch.is_floating_point, graphs.inputs):
                    tensor.fill_(torch.nan)
            for tensor in vocoder._solver_graphs.inputs[1:3]:
                tensor.fill_(torch.nan)
        second = rig.open(codes(12, last=True))
        rig.run()
    np.testing.assert_array_equal(second.sound, first.sound)


def test_the_config_can_turn_capture_off():
    with graphs_on_cpu() as captured:
        talker(cuda_graphs=False)
        Rig(cuda_graphs=False)
        assert not captured
        Rig(batch_size=2)
        assert len(captured) == 3 * 2
