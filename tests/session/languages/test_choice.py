"""Which language a session is in, and what follows from it."""

import re
import tomllib
from pathlib import Path

import pytest

from duplex import load_config
from duplex.config.errors import ConfigError
from duplex.config.schema import Settings
from duplex.session import events
from duplex.session.context import Context
from duplex.session.languages import LANGUAGES
from duplex.session.languages.choice import spoken_after
from duplex.session.languages.stock_phrases import cached_phrases, stand_in, stock_phrase
from duplex.stage.payloads import Prompt, Voice
from tests.session.rig import Rig

LONG = "one two three four"
ENGLISH, GERMAN, ITALIAN = "en_US-john-medium", "de_DE-thorsten-medium", "it_IT-paola-medium"


def turn(rig, text, language):
    rig.doubt = {"language": language}
    rig.play(text)
    reported = rig.play_until(events.Transcribed).language
    rig.play_until(events.ResponseEnded)
    rig.play(1500)
    return reported


def with_voices(*voices, **session):
    return load_config("cpu", {"stages.tts.voices": list(voices), "session": session})


def test_a_short_turn_keeps_the_language_and_a_long_one_changes_it():
    rig = Rig()
    turns = [("red", "cy"), (LONG, "de"), ("blue", "en"), (LONG, "es")]
    assert [turn(rig, *each) for each in turns] == [None, "de", "de", "es"]


def test_the_first_answer_is_in_the_voice_of_the_new_language_and_is_written_once():
    rig = Rig()
    turn(rig, "red", "de")
    [prompt] = [each for each in rig.started if isinstance(each, Prompt) and each.max_tokens != 0]
    assert prompt.voice.language == "de"


@pytest.mark.parametrize(
    ("settings", "before", "text", "detected", "after"),
    [
        (Settings(languages=("en", "es-419")), "en", LONG, "pt", "en"),
        (Settings(languages=("en", "es-419")), "en", LONG, "es", "es"),
        (Settings(languages=("it",)), None, "Ciao", "it", "it"),
        (Settings(language="de"), "es", "Ja", "de", "de"),
        (Settings(), "de", "", "en", "de"),
        (Settings(), "de", "4 1 5 5 5", "en", "de"),
        (Settings(), "en", "好的谢谢", "zh", "en"),
        (Settings(), "en", "我想订一张去北京的票", "zh", "zh"),
        (Settings(), "de", LONG, "not a tag", "de"),
    ],
)
def test_detection_is_held_to_the_settings_and_needs_words(settings, before, text, detected, after):
    assert spoken_after(settings, before, text, detected) == after


def test_the_lists_are_of_the_named_else_the_detected_else_the_first_language():
    context = Context("s", load_config("cpu"))
    assert context.language == LANGUAGES["en"]
    context.settings = Settings(languages=("es-419", "de"))
    assert context.language == LANGUAGES["es"]
    context.spoken_language = "de"
    assert context.language is context.language == LANGUAGES["de"]
    context.settings = Settings(language="pt_BR")
    assert context.language == LANGUAGES["pt"]


def test_the_model_is_told_of_silence_in_the_session_s_language():
    rig = Rig()
    rig.configure(language="fr", idle_timeout_ms=500)
    rig.play("red")
    rig.play_until(events.TimedOut)
    assert rig.all(events.ItemAdded)[-1].item.text == LANGUAGES["fr"].silence_note


@pytest.mark.parametrize("tag", ["xx", "english"])
@pytest.mark.parametrize("key", ["language", "languages"])
def test_a_tag_that_names_no_language_is_refused(key, tag):
    changes = {key: tag if key == "language" else ["en", tag]}
    with pytest.raises(ConfigError, match=rf'session\.{key}: "{tag}" is not a language'):
        load_config("cpu", {"session": changes})
    rig = Rig()
    rig.configure(**changes)
    assert f'"{tag}" is not a language' in rig.all(events.Rejected)[0].message


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"session.language": "zu"}, r'session\.language: .* "zu", only af .* zh$'),
        ({"session.languages": ["en", "yue-HK"]}, r'session\.languages: .* "yue-HK"'),
        ({"agents.clinic.language": "zu"}, r'clinic\.language: .* "zu"'),
        ({"session.language": "de", "stages.asr.multilingual_model": ""}, '"de", only en$'),
    ],
)
def test_a_config_is_refused_if_its_recogniser_lacks_the_language(changes, message):
    with pytest.raises(ConfigError, match=message):
        load_config("cpu", changes)


def test_a_session_keeps_its_language_if_the_recogniser_lacks_the_new_one():
    rig = Rig(config="cpu")
    rig.configure(language="jv")
    rig.configure(language="zu")
    [refusal] = rig.all(events.Rejected)
    assert 'the recogniser does not know "zu"' in refusal.message
    assert rig.core.snapshot()[0].language == "jv"


@pytest.mark.parametrize("tag", ["es-419", "zh-Hant-TW", "fil", "pt_BR", "de-DE-u-co-phonebk"])
def test_any_other_tag_is_taken(tag):
    assert load_config("cpu", {"session.language": tag}).session.language == tag


@pytest.mark.parametrize(
    ("name", "language", "chosen"),
    [
        (None, None, "us"),
        ("de", None, "de"),
        ("gb", "de-AT", "de"),
        ("de2", "de", "de2"),
        ("unknown", "en-GB", "gb"),
        ("us", "en-GB", "us"),
        ("gb", "fr", "gb"),
    ],
)
def test_the_language_picks_the_voice_unless_one_of_its_own_is_named(name, language, chosen):
    voices = {"us": "en_US", "gb": "en_GB", "de": "de_DE", "de2": "de_DE"}
    assert Voice(name, language=language).choose(voices) == chosen


@pytest.mark.parametrize(
    ("voices", "tag", "voice", "code"),
    [
        ([ENGLISH], "de", ENGLISH, "en"),
        ([GERMAN], None, GERMAN, "de"),
        ([GERMAN], "en", GERMAN, "de"),
        ([ENGLISH, GERMAN], "de", GERMAN, "de"),
        ([ENGLISH, GERMAN], "it", ENGLISH, "en"),
    ],
)
def test_a_stock_phrase_is_in_its_voice_s_language_and_is_cached(voices, tag, voice, code):
    config = with_voices(*voices)
    say = stock_phrase(config, config.session, "apology", tag)
    assert (say.voice.name, say.text) == (voice, LANGUAGES[code].apology)
    assert say in cached_phrases(config)


def test_a_voice_of_a_language_with_no_phrases_says_none():
    assert cached_phrases(with_voices(ITALIAN)) == []


def test_a_phrase_that_the_config_sets_keeps_the_voice_of_the_config_s_language():
    config = with_voices(ENGLISH, GERMAN, apology="Oops.", holding_phrase="")
    [say] = cached_phrases(config)
    assert (say.text, say.voice.name) == ("Oops.", ENGLISH)
    assert stock_phrase(config, config.session, "apology", "de") == say


def test_a_cached_phrase_stands_in_for_one_that_is_not():
    config = Rig(**{"session.languages": ["en", "es"]}).config
    assert stand_in(config, "apology", "es").text == LANGUAGES["es"].apology
    assert stand_in(config, "apology", "fr").text == LANGUAGES["en"].apology


def test_the_recipes_load():
    page = (Path(__file__).parents[3] / "docs/guide/languages.md").read_text()
    for recipe in re.findall(r"```toml\n(.*?)```", page, re.DOTALL):
        tables = tomllib.loads(recipe)
        config = load_config(tables.pop("extends", "cpu"), tables)
        assert LANGUAGES["es"].apology in [say.text for say in cached_phrases(config)]
