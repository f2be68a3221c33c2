"""Code2Wav against minicpmo-utils 1.0.6, which loads the same files with its own strict loader."""

import os
from pathlib import Path
from unittest import mock

import kaldi_native_fbank
import numpy as np
import pytest
import torch
from transformers.audio_utils import mel_filter_bank

from duplex.audio.files import read_audio
from duplex_stages.hub import ModelFiles
from duplex_stages.mel import log_mel
from duplex_stages.minicpmo.code2wav.config import Code2WavConfig
from duplex_stages.minicpmo.code2wav.features import Features, fbank, flow_mel
from duplex_stages.minicpmo.code2wav.loading import load, read_vocoder
from duplex_stages.minicpmo.code2wav.padding import finish
from duplex_stages.nn.layers.linear import place
from tests.parity.code2wav_reference import Reference, module
from tests.stages.minicpmo.token2wav_files import published, write_token2wav

SPEECH = Path(__file__).parents[2] / "duplex" / "load" / "spoken" / "01.ogg"


def random_voice(seconds):
    rng = np.random.default_rng(0)
    return Features(
        rng.integers(6561, size=25 * seconds).tolist(),
        rng.standard_normal((50 * seconds, 80), np.float32),
        rng.standard_normal(192, np.float32),
    )


def error(ours, theirs):
    """As a share of the signal."""
    assert ours.shape == theirs.shape
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def compare(vocoder, reference, voice, counts, codes=None):
    stream = finish(vocoder.prime(voice))
    reference.prime(voice)
    codes = [4218] * 3 + (codes or np.random.default_rng(1).integers(6561, size=500).tolist())
    for index, count in enumerate(counts):
        chunk, seed, is_last = codes[: count + 3], (1, index), index == len(counts) - 1
        del codes[:count]
        (sound,), (stream,) = vocoder([stream], [chunk], [seed], [is_last])
        expected = reference.speak_with_our_noise(chunk, seed, is_last)
        mel_error = error(stream.overlap.mel.cpu().numpy(), reference.last_mel.cpu().numpy())
        print(f"chunk {index}: mel {mel_error:.1e}, sound {error(sound, expected):.1e}")
        assert 1e-4 < expected.std() < 0.5
        assert mel_error < 1e-4
        # A sine's phase sums the pitch over a second, and so magnifies its rounding.
        assert error(sound, expected) < 5e-3


def compare_files(folder, seconds, counts):
    torch.set_num_threads(1)
    files = ModelFiles(str(folder))
    vocoder = read_vocoder(files, place("cpu", "float32", blocked=True), 10)
    compare(vocoder, Reference(files), random_voice(seconds), counts)


@pytest.mark.parametrize(
    ("seconds", "counts"),
    [(6, [25] * 8), (2, [10, 25, 5, 25, 17, 25, 0]), (3, [1])],
    ids=["until the voice has left the window", "uneven", "a single code"],
)
def test_every_chunk_matches_the_reference(tmp_path, seconds, counts):
    compare_files(write_token2wav(tmp_path), seconds, counts)


@pytest.mark.slow
def test_every_chunk_matches_the_reference_at_the_published_size(tmp_path):
    compare_files(write_token2wav(tmp_path, published()), 2, [10, 25, 25, 25, 7])


@pytest.mark.slow
@pytest.mark.skipif("DUPLEX_MINICPMO" not in os.environ, reason="DUPLEX_MINICPMO names no model")
def test_real_weights_say_the_default_voices_clip_as_the_reference_does():
    model = os.environ["DUPLEX_MINICPMO"]
    vocoder, listener, clip = load(Code2WavConfig(kind="", model=model))
    voice = listener(clip[: 6 * 24000], 6)
    compare(vocoder, Reference(ModelFiles(model)), voice, [10, 25, 25, 25, 25, 7], voice.codes)


def test_the_fbank_is_kaldis():
    samples = read_audio(SPEECH, 16000)
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80
    kaldi = kaldi_native_fbank.OnlineFbank(options)
    kaldi.accept_waveform(16000, samples.tolist())
    kaldi.input_finished()
    expected = np.array([kaldi.get_frame(at) for at in range(kaldi.num_frames_ready)])
    np.testing.assert_allclose(fbank(samples), expected, atol=5e-3)


def test_the_tokenizers_mel_matches_the_reference():
    samples = np.pad(read_audio(SPEECH, 16000)[:24000], (0, 8000))
    expected = module("s3tokenizer").log_mel_spectrogram(torch.from_numpy(samples))
    np.testing.assert_allclose(log_mel(samples, 128, 200), expected, atol=1e-3)


def test_the_voices_mel_matches_the_reference_given_the_same_filters():
    def slaney(sr, n_fft, n_mels, fmin, fmax):
        return mel_filter_bank(n_fft // 2 + 1, n_mels, fmin, fmax, sr, "slaney", "slaney").T

    samples = np.pad(read_audio(SPEECH, 24000)[:36000], (0, 12000))
    audio = module("stepaudio2.flashcosyvoice.utils.audio")
    with mock.patch.object(audio, "librosa_mel_fn", slaney):
        expected = audio.mel_spectrogram(torch.from_numpy(samples)[None])[0].T
    np.testing.assert_allclose(flow_mel(samples), expected, atol=5e-3)
