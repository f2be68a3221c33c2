"""Splitting text into words, and the word lists of each language."""

import pytest

from duplex.config.schema import TurnConfig
from duplex.session.languages import LANGUAGES, language_for
from duplex.session.languages.language import words_of, written_words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("नहीं, रुकिए।", ["नहीं", "रुकिए"]),
        ("வணக்கம் நண்பரே", ["வணக்கம்", "நண்பரே"]),
        ("等一下，OK吗？", ["等", "一", "下", "ok", "吗"]),
        ("はい、コーヒー", ["は", "い", "コ", "ー", "ヒ", "ー"]),
        ("ครับ", ["ค", "รั", "บ"]),
        ("잠깐 기다려요", ["잠깐", "기다려요"]),
        ("D’accord, si\N{COMBINING ACUTE ACCENT}_401(k)", ["d'accord", "sí", "401", "k"]),
    ],
)
def test_words_are_found_in_any_script(text, words):
    assert words_of(text) == words


def test_written_words_join_up_to_the_text():
    assert written_words("Call Ada, 好吗？ Yes") == [" Call", " Ada,", " 好", "吗？", " Yes"]


@pytest.mark.parametrize(
    ("code", "text", "stops"),
    [
        ("en", "Oh, wait.", True),
        ("en", "I can not wait", False),
        ("es", "¡Espera!", True),
        ("de", "Hör auf!", True),
        ("de", "Hör mal", False),
        ("zh", "嗯，等一下。", True),
        ("zh", "不错", False),
    ],
)
def test_a_stop_word_counts_at_the_start(code, text, stops):
    assert LANGUAGES[code].begins_with_stop_word(text) == stops


@pytest.mark.parametrize(
    "text", ['"Now?"', "“Now?”", "„Jetzt?“", "« Oui ?\u00a0»", "「好吗？」", "(**Now?**)"]
)
def test_a_question_may_end_inside_any_quotes_or_brackets(text):
    assert LANGUAGES["en"].is_question(text)
    assert not LANGUAGES["en"].is_question(f"{text} Yes.")


def test_a_dangling_word_or_an_answer_may_be_several_characters():
    assert LANGUAGES["zh"].is_answer("好的。")
    assert LANGUAGES["zh"].ends_with_dangling_word("我想订票，但是")
    assert not LANGUAGES["zh"].ends_with_dangling_word("是")


@pytest.mark.parametrize("code", LANGUAGES)
def test_no_backchannel_is_taken_for_a_stop_word(code):
    language = LANGUAGES[code]
    assert not [*filter(language.begins_with_stop_word, language.backchannels)]


def test_a_language_with_no_lists_gets_no_english_hint_or_backchannels():
    polish = language_for("pl", TurnConfig())
    assert (polish.interruption_hint, polish.backchannels) == ("", ("ok", "okay"))


@pytest.mark.parametrize(("tag", "hint"), [("pl", None), ("en", ""), ("en", "Halt.")])
def test_the_english_spelling_hint_replaces_only_the_english_hint(tag, hint):
    assert language_for(tag, TurnConfig(interruption_hint=hint)).spelling_hint == ""


def test_the_lists_of_a_config_win_in_any_language():
    german = language_for("de", TurnConfig(stop_words=("待って",), interruption_hint=""))
    assert german.begins_with_stop_word("待ってください")
    assert not german.begins_with_stop_word("Stopp")
    assert (german.interruption_hint, german.answers) == ("", LANGUAGES["de"].answers)
