"""Letters and digits that are said one at a time go through the default `whisper` stage."""

import re

import numpy as np
import pytest

from duplex.audio.files import read_audio
from duplex.audio.formats import to_pcm16
from duplex_stages.asr.whisper.dictation import (
    differ_only_in_digits,
    has_repeated_group,
    in_figures,
)
from tests.stages.asr.whisper_stage import recorded, utterance
from tests.stages.jobs import transcribed
from tests.support import dictation, people, sounds, speech


def after(asr, earlier, samples):
    pcm = to_pcm16(np.concatenate([np.pad(spoken(each), (4800, 0)) for each in earlier.split()]))
    fields = {"hint": earlier, "earlier_pcm": pcm, "earlier_text": earlier}
    return transcribed(asr, utterance(samples, last_language="en", **fields)).text


def spoken(text):
    return speech.synthesise(text, 16000)


@pytest.mark.parametrize("letter", ["U.", "I.", "O."])
def test_a_letter_that_sounds_like_a_word_is_a_letter_in_a_spelling(asr, letter):
    assert after(asr, "K. T. H.", spoken(letter)) == letter


@pytest.mark.parametrize(("earlier", "expected"), [("Spelled K.", "O."), ("Four. One.", "Oh.")])
def test_an_oh_is_a_letter_after_a_letter_and_a_digit_after_a_digit(asr, earlier, expected):
    assert after(asr, earlier, spoken("Oh.")) == expected


@pytest.mark.parametrize("earlier", ["K. T. H.", "Four. One."])
def test_other_sounds_after_a_dictation_stay_what_they_are(asr, earlier):
    words = {"stop": ["Stop"], "no": ["No"], "backchannel": ["Yeah", "Yes"], "cough": [""]}
    for kind, expected in words.items():
        samples, _ = recorded("sounds", kind)[0]
        assert after(asr, earlier, samples).strip(".!") in expected


def figures(asr, samples):
    text = transcribed(asr, utterance(samples, last_language="en")).text
    return "".join(filter(str.isdigit, text))


@pytest.mark.parametrize(
    ("file", "seconds", "digits"),
    [("paused/an4_cen7-mnfe.flac", 3.4, "268552"), ("words/an4_cen7-mgah.flac", 2.19, "6835")],
)
def test_a_real_number_that_stops_part_way_has_the_digits_so_far(asr, file, seconds, digits):
    if not (path := people.FOLDER / file).exists():
        pytest.skip("needs the recordings of real people")
    assert figures(asr, read_audio(path, 16000)[: int(seconds * 16000)]) == digits


def test_a_real_number_whose_digits_run_together_is_not_cut_down_to_its_bursts(asr):
    if not (path := people.FOLDER / "words/an4_cen7-fvap.flac").exists():
        pytest.skip("needs the recordings of real people")
    assert figures(asr, read_audio(path, 16000)) == "8843648"


@pytest.mark.parametrize("digits", ["97", "415"])
def test_the_first_digits_after_a_pause_are_heard(asr, digits):
    assert figures(asr, dictation.dictated(digits, recorded=False)[0]) == digits


@pytest.mark.parametrize("digits", ["6317631763176317", "0669066906690669", "7966697251027346"])
def test_a_card_number_has_as_many_digits_as_were_said(asr, digits):
    assert figures(asr, dictation.dictated(digits, take=2, recorded=False)[0]) == digits


@pytest.mark.parametrize("kind", ["cough", "laugh", "sneeze"])
def test_a_sound_between_two_digits_is_not_counted_as_another(asr, kind):
    parts = [dictation.digit(dictation.NAMES[int(each)], recorded=False) for each in "83078485"]
    sound, _ = recorded("sounds", kind)[0]
    parts.insert(5, sound * (0.5 / np.abs(sound).max()))
    samples = np.concatenate([np.pad(each, 4800) for each in parts])
    text = transcribed(asr, utterance(samples, last_language="en")).text
    assert dictation.digits_in(text) == "83078485"


def test_letters_among_digits_stay_letters(asr):
    parts = map(spoken, ["A.", "B.", "one.", "two.", "three.", "C.", "four."])
    text = transcribed(asr, utterance(np.concatenate([np.pad(each, 4000) for each in parts]))).text
    assert "".join(filter(str.isalnum, text)).upper() == "AB123C4"


def one_at_a_time(*parts, pause_s):
    """Join the phrases, and the digits of each number, with a pause after each."""
    said = [
        dictation.digit(dictation.NAMES[int(each)]) if each.isdigit() else spoken(each)
        for part in parts
        for each in (part if part.isdigit() else [part])
    ]
    return np.concatenate([np.pad(each, (0, int(pause_s * 16000))) for each in said])


def test_a_number_with_no_opening_words_is_not_taken_for_a_sound(asr):
    assert figures(asr, one_at_a_time("5555555555554444", pause_s=0.35)) == "5555555555554444"


def test_a_number_in_the_middle_of_a_turn_is_not_skipped(asr):
    samples = one_at_a_time("The number is", "999999", "and it is for twelve dollars", pause_s=0.45)
    assert "999999" in figures(asr, samples)


def test_the_words_around_a_long_run_stay_words(asr):
    samples = one_at_a_time("Oh, two tickets please, my code is", "555555", pause_s=0.2)
    text = transcribed(asr, utterance(samples)).text
    assert re.match(r"oh\W+two tickets", text.lower())
    assert "".join(filter(str.isdigit, text)) == "555555"


@pytest.mark.parametrize("pitch_hz", [50, 120])
def test_a_long_hum_after_the_words_gives_no_digits(asr, pitch_hz):
    words = spoken("Are you open on Sunday?")
    samples = 0.5 * sounds.hum(pitch_hz, 12)
    samples[: len(words)] += words / words.std()
    assert transcribed(asr, utterance(0.06 * samples)).text.rstrip(".?").endswith("open on Sunday")


def test_only_names_of_digits_in_a_row_become_figures():
    assert in_figures("Oh, the one at Four. Oh. Two.") == "Oh, the one at 4 0 2."


@pytest.mark.parametrize(
    ("first", "is_replaced"),
    [("It is 268-5525", True), ("It is 268-552", False), ("It is $26.85", False), ("Is 26", False)],
)
def test_a_second_reading_of_a_number_may_change_only_its_digits(first, is_replaced):
    assert differ_only_in_digits("It is 2 6 8 5 5 2.", first) == is_replaced


@pytest.mark.parametrize(
    ("text", "repeats"),
    [("42" * 6, True), ("Four, two, " * 6, True), ("42" * 5, False), ("12 buses, " * 6, False)],
)
def test_a_loop_in_a_group_of_digits_is_noticed(text, repeats):
    assert has_repeated_group(text) == repeats


def test_a_real_card_number_of_one_repeated_group_keeps_its_length(asr):
    if not people.rows("words"):
        pytest.skip("needs the recordings of real people")
    assert figures(asr, dictation.dictated("42" * 8, take=2)[0]) == "42" * 8
