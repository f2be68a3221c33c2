"""Silero, Whisper and Piper, with their real weights."""

from importlib.metadata import PackageNotFoundError, distribution

import numpy as np
import pytest
import transformers

from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.audio.resample import resample
from duplex.stage.payloads import Audio, Pause, Say, Voice
from duplex_stages.end_of_turn.smart_turn import SmartTurnConfig, SmartTurnStage
from duplex_stages.mel import log_mel
from duplex_stages.tts.piper.stage import PiperConfig, PiperStage
from duplex_stages.vad.silero import SileroConfig, SileroStage
from tests.stages.jobs import run
from tests.support import sounds, speech, tones


@pytest.fixture(scope="module")
def tts():
    return PiperStage(
        PiperConfig(kind="piper", voices=("en_US-ljspeech-medium", "en_US-john-medium"))
    )


def say(tts, text, seed=0, **voice):
    [chunks] = run(tts, [Say(char, Voice(**voice)) for char in text], seed=seed)
    return from_pcm16(b"".join(chunk.pcm for chunk in chunks)), chunks


def test_the_detector_finds_speech_whatever_its_pieces_and_neighbours():
    vad = SileroStage(SileroConfig(kind="silero"))
    pcm = to_pcm16(
        np.concatenate([tones.silence(1024, 16000), speech.synthesise("Hello there.", 16000)])
    )
    pieces = [Audio(pcm[at : at + 634]) for at in range(0, len(pcm), 634)]
    [alone] = run(vad, [Audio(pcm)])
    _, among = run(vad, [Audio(to_pcm16(tones.cough(700, 16000)))], pieces)
    alone, among = (np.concatenate([a.probabilities for a in each]) for each in (alone, among))
    np.testing.assert_allclose(among, alone, atol=1e-4)
    assert len(alone) == len(pcm) // 1024
    assert alone[:32].max() < 0.1 < 0.9 < alone[32:].max()


@pytest.mark.parametrize("bins", [80, 128])
def test_mel_frames_equal_those_of_transformers(bins):
    samples = speech.synthesise(speech.SENTENCES[0], 16000)
    extract = transformers.WhisperFeatureExtractor(feature_size=bins)
    expected = extract(samples, sampling_rate=16000).input_features[0, :, :800]
    np.testing.assert_allclose(log_mel(samples, bins, 800), expected, atol=1e-3)


def test_a_clause_voiced_in_slices_is_the_clause_voiced_whole():
    piper, words = speech.voice(), ["The", " train", " was", " late", " again", " today."]
    sliced, whole = (piper.plan(words, 1.0, np.random.default_rng(0)) for _ in range(2))
    slices = []
    while sliced.voiced < sliced.end:
        slices.append(piper.voice(sliced, 0.3).pcm)
    assert len(slices) > 3
    expected = from_pcm16(piper.voice(whole, 99).pcm)
    np.testing.assert_allclose(from_pcm16(b"".join(slices)), expected, atol=1e-4)


def test_words_are_timed_to_within_one_of_what_whisper_hears(tts):
    text = "The **old** bridge opened in 1883, and many of the people crossed it on foot. 🌉"
    samples, chunks = say(tts, text)
    words, offset = [], 0
    for chunk in chunks:
        words += [(word.text, offset + word.end) for word in chunk.words]
        offset += len(chunk.pcm) // 2
    assert "".join(text for text, _ in words) == text.replace("*", "")[:-2]
    for count in (3, 7, 11, len(words)):
        heard = speech.transcribe(samples[: words[count - 1][1]], chunks[0].rate_hz)
        assert abs(len(heard.split()) - count) <= 1, heard


def test_voice_speed_and_seed_are_the_sessions(tts):
    text = "Please water the plants."
    plain, _ = say(tts, text)
    np.testing.assert_array_equal(say(tts, text, name="alloy")[0], plain)
    assert len(say(tts, text, speed=1.5)[0]) < 0.85 * len(plain)
    for other in (say(tts, text, seed=1)[0], say(tts, text, name="en_US-john-medium")[0]):
        assert not np.array_equal(other, plain)
        assert "water the plants" in speech.transcribe(resample(other, 22050, 24000)).replace(
            ",", ""
        )


def test_smart_turn_tells_a_finished_question_from_a_dangling_and():
    try:
        folder = distribution("pipecat-ai").locate_file("pipecat/audio/turn/smart_turn/data")
    except PackageNotFoundError:
        pytest.skip("needs the copy of the model in its makers' pipecat-ai package")
    judge = SmartTurnStage(SmartTurnConfig(kind="smart-turn", model=str(folder)))
    dangling, _ = sounds.parts(
        "I was going to the shop and | then I fell over.", "en_US-john-medium"
    )
    clips = speech.synthesise("How tall is that mountain?"), dangling
    pauses = [[Pause(to_pcm16(np.pad(resample(clip, 24000, 16000), (0, 2000))))] for clip in clips]
    [finished], [unfinished] = run(judge, *pauses)
    assert unfinished.probability < 0.5 < finished.probability
