"""The `whisper` stage is tested with the default config's real models."""

import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import asdict

from duplex import StageError
from duplex.audio.formats import audible_span, to_pcm16
from duplex.session.languages.english import ENGLISH
from duplex.session.turns.barge_in import interrupts
from duplex.stage.payloads import Utterance
from duplex_stages.asr.whisper import numbers
from duplex_stages.asr.whisper.clips import Clip
from duplex_stages.asr.whisper.model import Decoding
from duplex_stages.asr.whisper.stage import WhisperStage
from tests.stages.asr.whisper_stage import config, recorded, utterance
from tests.stages.jobs import FakeJob, run, transcribed
from tests.support import dictation, speech, tones

HINT = ENGLISH.interruption_hint


def said(text, **fields):
    return utterance(speech.synthesise(text, 16000), **fields)


def test_speech_longer_than_thirty_seconds_is_heard_to_its_end(asr):
    carriages = [f"Carriage number {n} is waiting at the station." for n in range(21, 31)]
    texts = [*speech.SENTENCES, *carriages]
    samples = np.concatenate([speech.synthesise(text, 16000) for text in texts])
    assert len(samples) > 35 * 16000
    heard = transcribed(asr, utterance(samples))
    assert speech.word_error_rate([" ".join(texts)], [heard.text]) < 0.1


@pytest.mark.parametrize("fill", [False, True])
def test_a_short_window_loops_only_without_the_cached_silence_and_is_caught(asr, monkeypatch, fill):
    recogniser = asr._recogniser
    engine, encode = recogniser._main._engine, recogniser._main._engine.encode
    monkeypatch.setattr(engine, "encode", lambda features, **_: encode(features, fill=fill))
    texts = ["Go forward.", "Thank you.", "Where is it?"]
    clips = [Clip(speech.synthesise(text, 16000), "en") for text in texts]
    assert any(each.ran_on for each in recogniser._main.decode(clips)) != fill
    heard = [each.text for each in recogniser.transcribe(clips)]
    assert speech.word_error_rate(texts, heard) < 0.5


@pytest.mark.parametrize(
    ("again", "expected"),
    [("M A S O N", "M A S O N"), ("K A T", "M-A-S-O-N"), (None, "M-A-S-O-N")],
    ids=["cured", "hint", "loop"],
)
def test_a_spelling_that_loops_has_each_letter_once(asr, monkeypatch, again, expected):
    recogniser, looped = asr._recogniser, Decoding("M-A-S-O-N-" * 5, 0.9, 0, "en", True, 3, None)
    second = looped._replace(text=again, ran_on=False) if again else looped
    monkeypatch.setattr(recogniser._main, "decode_again", lambda *_: second)
    clip = Clip(np.resize(speech.synthesise("M, A, S, O, N.", 16000), 40_000), "en")
    assert recogniser._transcript(recogniser._main, clip, looped).text == expected


def test_a_real_spelling_that_stops_anywhere_gains_no_run_of_letters(asr):
    spellings = [each for each in recorded("paused", "dictation") if each[1][1] == " "]
    for samples, text in spellings[:3]:
        for seconds in (2.1, 2.5):
            heard = transcribed(asr, utterance(samples[: int(seconds * 16000)], language="en"))
            assert 0 < sum(map(str.isalpha, heard.text)) <= len(text.split()) + 1


def test_clear_english_and_short_turns_do_not_use_the_second_model(asr, monkeypatch):
    monkeypatch.setattr(asr._recogniser._multilingual, "_encode", None)
    assert transcribed(asr, said(speech.SENTENCES[1])).language == "en"
    assert transcribed(asr, said("Ja.", last_language="en")).language == "en"
    assert transcribed(asr, said("Stop.", glance=True, hint=HINT)).text.startswith("Stop")


@pytest.mark.parametrize("language", ["de", "es", "fr", "pt"])
def test_another_language_is_written_as_it_is_spoken(asr, language):
    samples, text = recorded("words", f"lang-{language}")[0]
    heard = transcribed(asr, utterance(samples, last_language="en"))
    assert heard.language == language
    assert speech.word_error_rate([text], [heard.text], language) < 0.6


@pytest.mark.parametrize("language", ["de", "es", "fr", "pt"])
def test_noise_does_not_turn_a_sentence_in_another_language_into_english(asr, language):
    for samples, _ in recorded("words", f"lang-{language}"):
        noise = np.random.default_rng(7).normal(0, samples.std() / 3, len(samples))
        assert transcribed(asr, utterance(samples + noise)).language == language


@pytest.mark.parametrize(
    ("odds", "in_english", "in_french", "expected"),
    [
        (7, 0.1, 0.45, "fr"),
        (300, 0.3, 0.28, "fr"),
        (45, 0.4, 0.2, "en"),
        (2, 0.3, 0.4, "en"),
        (1.5, 0.3, 0.7, "en"),
    ],
)
def test_the_detector_is_weighed_with_both_readings(
    asr, monkeypatch, odds, in_english, in_french, expected
):
    english = Decoding("The next is new.", in_english, 0, "en", False, 3, None)
    french = english._replace(text="Il a eu lieu.", confidence=in_french, language="fr")
    multilingual, probabilities = asr._recogniser._multilingual, {"en": 0.003, "fr": 0.003 * odds}
    monkeypatch.setattr(multilingual, "language_probabilities", lambda _: probabilities)
    monkeypatch.setattr(multilingual, "decode", lambda _: [french])
    other = asr._recogniser._in_another_language(Clip(np.zeros(48_000)), english)
    assert (other or english).language == expected


def test_a_sentence_changes_the_language_and_a_word_or_a_list_does_not(asr):
    assert transcribed(asr, said(speech.SENTENCES[1], last_language="de")).language == "en"
    assert transcribed(asr, said("Okay.", last_language="de")).language == "de"
    assert transcribed(asr, said(speech.SENTENCES[1], languages=("de",))).language == "de"


def test_an_unknown_language_is_ignored_in_a_session_and_refused_in_the_config(asr):
    assert transcribed(asr, said(speech.SENTENCES[1], language="tlh")).language == "en"
    with pytest.raises(StageError, match=r"'klingon' is not auto or one of: af .* de "):
        WhisperStage(config(language="klingon"))


def test_both_models_are_pulled_whatever_the_language_since_a_session_may_name_another():
    assert [len(config(language=code).for_each_model()) for code in ("auto", "en-GB")] == [2, 2]
    assert sum(path.name == "encoder.onnx" for path in WhisperStage.pull(config())) == 2


@pytest.mark.parametrize("digits", ["4155550132", "19335"])
def test_digits_with_long_pauses_are_all_heard(asr, digits):
    samples, text = dictation.dictated(digits, recorded=False)
    assert speech.word_error_rate([text], [transcribed(asr, utterance(samples)).text]) == 0


@pytest.mark.parametrize(
    ("digits", "take"), [("4" + 15 * "1", 0), ("411111111", 2), ("2000077", 2)]
)
def test_a_run_of_one_digit_is_counted(asr, digits, take):
    samples, text = dictation.dictated(digits, take, recorded=False)
    assert speech.word_error_rate([text], [transcribed(asr, utterance(samples)).text]) == 0


@pytest.mark.parametrize("hint", ["", HINT])
@pytest.mark.parametrize(
    "text", ["Five one two,", "five five five,", "five five five", "nine nine nine", "one one,"]
)
def test_a_group_of_digits_is_heard_alone(asr, text, hint):
    assert speech.word_error_rate([text], [transcribed(asr, said(text, hint=hint)).text]) == 0


def test_a_real_number_for_which_whisper_writes_a_full_stop_is_heard(asr):
    said = [samples for samples, text in recorded("words", "wideband") if "oh eight five" in text]
    if not said:
        pytest.skip("needs that recording")
    assert "3085" in re.sub(r"\D", "", transcribed(asr, utterance(said[0])).text)


@pytest.mark.parametrize(
    ("written", "named"), [("10109", "One. Oh. One. Nine."), ("019", "Oh. " + "One. Nine. " * 5)]
)
def test_a_second_reading_neither_drops_an_oh_nor_adds_digits_for_which_there_is_no_room(
    asr, monkeypatch, written, named
):
    whisper, greedy = asr._recogniser._main, Decoding(written, 0.55, 0, "en", False, 2, None)
    second = greedy._replace(text=named, confidence=0.8)
    monkeypatch.setattr(whisper, "decode_again", lambda *_: second)
    clip = Clip(speech.synthesise("Oh one nine.", 16000), "en")
    assert numbers.digit_by_digit(whisper, clip, greedy) is None


@pytest.mark.parametrize(("written", "kept"), [("0199", "0199"), ("0199999", "0 1 9.")])
def test_a_second_reading_drops_only_digits_that_were_not_said(asr, monkeypatch, written, kept):
    whisper, greedy = asr._recogniser._main, Decoding(written, 0.55, 0, "en", False, 2, None)
    named = greedy._replace(text="Zero. One. Nine.", confidence=0.8)
    monkeypatch.setattr(whisper, "decode_again", lambda *_: named)
    clip = Clip(speech.synthesise("Zero, one, nine, nine.", 16000), "en")
    assert (numbers.digit_by_digit(whisper, clip, greedy) or greedy).text == kept


def test_groups_of_digits_with_pauses_are_all_heard(asr):
    groups = ["Five one two,", "five five five,", "zero one nine nine."]
    samples = np.concatenate([np.pad(speech.synthesise(each, 16000), 8000) for each in groups])
    assert "".join(filter(str.isdigit, transcribed(asr, utterance(samples)).text)) == "5125550199"


@pytest.mark.parametrize(
    ("text", "ran_on", "is_invented"),
    [("555", False, False), ("5, 5.", False, False), ("1, 2, 3", True, True), ("You", False, True)],
)
def test_doubted_digits_are_kept_unless_they_are_a_loop(text, ran_on, is_invented):
    assert Decoding(text, 0.05, 0.7, "en", ran_on, 8, None).is_invented == is_invented


def test_a_real_no_is_written_as_often_as_it_is_said(asr):
    for samples, _ in recorded("sounds", "no")[:4]:
        for times in (1, 2):
            heard = transcribed(asr, utterance(np.tile(samples, times), hint=HINT))
            assert speech.word_error_rate(["no " * times], [heard.text]) == 0


@pytest.mark.parametrize(
    ("spoken", "written", "expected"),
    [
        ("two six eight", "2 6 8 2 6 8", "2 6 8"),
        ("two six two six", "2 6 2 6", "2 6 2 6"),
        ("ten ten", "1010", "1010"),
    ],
)
def test_only_a_doubling_that_was_not_said_is_cut(asr, spoken, written, expected):
    samples = np.concatenate([np.pad(speech.synthesise(w, 16000), 2400) for w in spoken.split()])
    recogniser, decoding = asr._recogniser, Decoding(written, 0.8, 0, "en", False, 8, None)
    heard = recogniser._transcript(recogniser._main, Clip(samples, "en"), decoding)
    assert (heard.text, heard.discarded) == (expected, "" if written == expected else written)


def test_the_scorer_keeps_a_leading_zero_and_ignores_no_cents():
    said = ["oh seven nine two two", "eighty one dollars"]
    assert speech.word_error_rate(said, ["07922", "$81.00."]) == 0
    assert speech.word_error_rate(said[:1], ["7922"]) == 0.2


@pytest.mark.parametrize("hint", ["", HINT, "Acme, Zorblat", "Thank you for calling the clinic."])
def test_a_noise_gives_no_words_whatever_the_hint(asr, hint):
    hiss = np.random.default_rng(0).normal(0, 0.05, 24000).astype(np.float32)
    for noise in (hiss, 0 * hiss, tones.cough(700, 16000)):
        assert transcribed(asr, utterance(noise, hint=hint)).text == ""


@pytest.mark.parametrize("hint", ["", "Acme Bank, Siobhan, overdraft"])
def test_a_real_cough_or_sneeze_gives_no_words(asr, hint):
    for samples, _ in recorded("sounds", "cough") + recorded("sounds", "sneeze"):
        assert transcribed(asr, utterance(samples, hint=hint)).text == ""


@pytest.mark.parametrize("language", ["es", "pt", "zh"])
def test_a_real_cough_or_laugh_gives_no_words_in_another_language(asr, language):
    for samples, _ in recorded("sounds", "cough") + recorded("sounds", "laugh"):
        assert transcribed(asr, utterance(samples, language=language)).text == ""


def test_a_sneeze_that_is_cut_close_gives_no_sentence(asr):
    for samples, _ in recorded("sounds", "sneeze"):
        assert transcribed(asr, Utterance(to_pcm16(samples))).text == ""


def probed(asr, samples, speech_ms):
    start = audible_span(samples / np.abs(samples).max()).start
    pcm = to_pcm16(np.pad(samples[start : start + 16 * speech_ms], (4800, 0)))
    heard = transcribed(asr, Utterance(pcm, glance=True, hint=HINT))
    return SimpleNamespace(**asdict(heard), voiced_ms=speech_ms)


def test_a_probe_knows_a_sentence_by_its_first_words(asr):
    heard = probed(asr, speech.synthesise("I want to go to the airport.", 16000), 544)
    assert interrupts(heard, ENGLISH, whole=False), heard


@pytest.mark.parametrize("gain", [0.25, 1])
def test_a_probe_finds_no_words_in_a_cough_or_a_laugh(asr, gain):
    for samples, _ in recorded("sounds", "cough")[:3] + recorded("sounds", "laugh")[:3]:
        assert not interrupts(probed(asr, gain * samples, 256), ENGLISH, whole=False)


def test_labels_are_as_likely_in_a_decoding_as_in_a_step_of_their_own(asr):
    whisper, clip = asr._recogniser._main, Clip(tones.cough(700, 16000), "en")
    [plain], [hinted] = whisper.decode([clip]), whisper.decode([clip._replace(hint=HINT)])
    assert plain.first_logits is not None
    assert hinted.first_logits is None
    expected = pytest.approx(whisper.label_and_word_probabilities(clip, hinted))
    assert whisper.label_and_word_probabilities(clip, plain) == expected


def test_a_word_after_a_cough_is_heard(asr):
    [(cough, _), *_] = recorded("sounds", "cough")
    samples = np.concatenate([cough, speech.synthesise("Yes.", 16000)])
    assert "yes" in transcribed(asr, utterance(samples)).text.lower()


@pytest.mark.parametrize(("kind", "index"), [("cough", 3), ("laugh", 2)])
def test_a_soft_word_that_a_sound_puts_in_doubt_is_heard(asr, kind, index):
    sound, _ = recorded("sounds", kind)[index]
    for samples, text in recorded("sounds", "backchannel")[:5]:
        soft = samples * (0.2 * np.abs(sound).max() / np.abs(samples).max())
        assert transcribed(asr, utterance(np.concatenate([sound, soft]))).text, text


def test_a_quiet_word_is_heard_and_a_hint_may_be_said(asr):
    quiet = 0.005 * speech.synthesise("Stop.", 16000)
    assert transcribed(asr, utterance(quiet, hint=HINT)).text.lower().startswith("stop")


def test_real_words_stop_a_reply_and_coughs_do_not(asr):
    for kind, stops in (("stop", True), ("no", True), ("cough", False), ("backchannel", False)):
        for samples, _ in recorded("sounds", kind)[:2]:
            heard = transcribed(asr, utterance(samples, hint=HINT, last_language="en"))
            seen = SimpleNamespace(**asdict(heard), voiced_ms=0)
            assert interrupts(seen, ENGLISH, whole=True) == stops, heard


def test_a_partial_that_is_cancelled_stops_its_model(asr, monkeypatch):
    began, release, transcribe = threading.Event(), threading.Event(), asr._transcribe
    monkeypatch.setattr(
        asr, "_transcribe", lambda *job: began.set() or (release.wait(60) and transcribe(*job))
    )
    job = FakeJob([said(speech.SENTENCES[0], partial=True)], 0)
    job.state = asr.open(job)
    asr.step([job])
    assert began.wait(60)
    asr.close(job)
    release.set()
    assert "terminate" in str(job.state.pending.exception(60))


def test_partials_neither_delay_a_final_utterance_nor_queue_up(asr, monkeypatch):
    release, transcribe = threading.Event(), asr._transcribe
    monkeypatch.setattr(asr, "_transcribe", lambda *job: release.wait(60) and transcribe(*job))
    jobs = [FakeJob([said(speech.SENTENCES[0], partial=True)], 0) for _ in range(2)]
    for job in jobs:
        job.state = asr.open(job)
    try:
        asr.step(jobs)
        assert [job.state.pending is not None for job in jobs] == [True, False]
        final = FakeJob([said(speech.SENTENCES[1])], 0)
        final.state = asr.open(final)
        asr.step([final])
        assert "plants" in final.outputs[0].text
        assert not any(map(asr.is_ready, jobs))
    finally:
        release.set()
        for job in jobs:
            asr.close(job)
    [[partial]] = run(asr, [said(speech.SENTENCES[0], partial=True)])
    assert "building" in partial.text
