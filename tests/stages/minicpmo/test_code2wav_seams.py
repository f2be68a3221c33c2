"""A steady mel must give a steady sound, however it is cut into chunks."""

import numpy as np
import torch

from duplex_stages.minicpmo.code2wav import vocoder
from tests.stages.minicpmo.code2wav_rig import Rig, codes


def test_streamed_sound_has_no_seams(monkeypatch):
    """The flow's chunks see different pasts by design, so here HiFT gets one mel, cut up or whole.

    Random weights give a pitch too low to be voiced, so the source is the noise, which is fixed.
    """
    rng = np.random.default_rng(0)
    mel = torch.from_numpy(rng.standard_normal((2 * 83, 80), np.float32))
    hiss = rng.standard_normal(480 * len(mel), np.float32)
    rig, made = Rig(), 0

    def noise(seed, frames, samples):
        end = 480 * (made + frames)
        return np.zeros((frames, 80), np.float32), hiss[end - samples : end]

    def solver(start, conditions, frames, pasts, voice_frames, graphs):
        nonlocal made
        made += start.shape[1]
        yield
        return mel[None, made - start.shape[1] : made], pasts

    monkeypatch.setattr(vocoder, "draw_noise", noise)
    monkeypatch.setattr(rig.stage._vocoder, "_solver", solver)
    job = rig.open(codes(80, last=True))
    rig.run()

    hift, frames = rig.stage._vocoder._hift, torch.tensor([len(mel)])
    source = hift.excite(mel[None], torch.from_numpy(hiss)[None], frames)
    whole = hift.filter(mel[None], source, frames)[0].numpy()
    assert len(job.given) == 4
    assert job.sound.shape == whole.shape
    # The makers' Hamming fade is 8% too loud, and lets in 8% of each chunk's edge.
    errors = np.linalg.norm((job.sound - whole).reshape(-1, 480), axis=1)
    shares = errors / np.linalg.norm(whole.reshape(-1, 480), axis=1)
    assert shares.max() < 0.2
    assert np.median(shares) < 0.01
