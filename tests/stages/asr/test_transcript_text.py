"""The rules about a recogniser's text and language are tested without a model."""

import pytest

from duplex_stages.asr.sound_labels import split_labels
from duplex_stages.asr.spoken_language import LanguagePrior, language_code, language_named
from duplex_stages.asr.whisper import dictation
from duplex_stages.asr.whisper.repetition import fold

WORD, PHRASE, SENTENCE = 16000, 28000, 64000


@pytest.mark.parametrize(
    "text",
    [
        *("(415) 555-0132", "My 401(k) plan", "Dial *67 or *69", "It is 3 * 4 * 5", "(B)"),
        *("Ann (my sister) called", "I *really* do", "The big one (single) please"),
        *("The other account (checking)", "Ha Long Bay"),
        *("The clinic (Bellevue) please", "My plan (Crystal Gold)", "Press * then door then *"),
        *("The syrup (for my cough)", "Two classes (music and art) please", "Please *pause* it"),
        *(
            "The TV (no sound) is broken",
            "Dr. Lee (the throat specialist)",
            "I am ill (sore throat)",
        ),
        *("Leave it there (the front door)", "For visitors (non-English speakers)"),
        *("My son's class (music lessons)", "(Yes, that is right.)", "[John Smith]", "(No.)"),
    ],
)
def test_brackets_and_asterisks_around_words_stay(text):
    assert split_labels(text) == (text, "")


@pytest.mark.parametrize(
    ("text", "words", "labels"),
    [
        ("[BLANK_AUDIO]", "", "[BLANK_AUDIO]"),
        ("Yes (clears throat) please *coughs*", "Yes please", "(clears throat) *coughs*"),
        ("(water splashes)", "", "(water splashes)"),
        ("No (sighing) (doorbell rings) *sobbing*", "No", "(sighing) (doorbell rings) *sobbing*"),
        ("[ Silence ]", "", "[ Silence ]"),
        ("(no audio)", "", "(no audio)"),
        ("(Birds tweeting)", "", "(Birds tweeting)"),
        ("(speaking in foreign language)", "", "(speaking in foreign language)"),
        ("(laughter and applause)", "", "(laughter and applause)"),
        ("Hi (dog barks in the background)", "Hi", "(dog barks in the background)"),
        ("So (laughs softly) yes [MUSIC PLAYING]", "So yes", "(laughs softly) [MUSIC PLAYING]"),
        *((each, "", each) for each in ("*cough* *cough*", "(dramatic music).", "(Niesen)")),
        *((each, "", each) for each in ("[Car Horn]", "(knocking on the door)", "[Birds]")),
        ("[No audible response]", "", "[No audible response]"),
        ("*sigh* okay (clears her throat)", "okay", "*sigh* (clears her throat)"),
        ("(upbeat music) Hello there.", "Hello there.", "(upbeat music)"),
        ("[Musik] Hallo", "Hallo", "[Musik]"),
        ("Sim (tosse) (risadas) [silêncio]", "Sim", "(tosse) (risadas) [silêncio]"),
        ("Oui (applaudissements)", "Oui", "(applaudissements)"),
        ("Ha ha ha.", "", "Ha ha ha."),
        ("哈哈哈哈", "", "哈哈哈哈"),
        ("Ja, ja, ja.", "Ja, ja, ja.", ""),
        ("It is 12 (door code) (door opens)", "It is 12 (door code)", "(door opens)"),
        ("Turn left (Bell Road) (wind)", "Turn left (Bell Road)", "(wind)"),
    ],
)
def test_the_name_of_a_sound_is_set_aside(text, words, labels):
    assert split_labels(text) == (words, labels)


@pytest.mark.parametrize("text", ["4111 1111 1111 1111", "five five five five", "A, A, A, A"])
def test_digits_and_letters_are_never_folded(text):
    assert fold(text) == text


def test_a_loop_is_folded():
    assert fold("stop " * 11 + "stop") == "stop"
    assert fold("Go forward. Go forward. Go forward.") == "Go forward."


def test_a_round_number_is_not_a_run_of_digits():
    assert dictation.has_long_run("4 1 1 1 1 1 1")
    assert not dictation.has_long_run("It costs 1,000,000.")


@pytest.mark.parametrize(
    ("text", "syllables", "expected"),
    [
        ("1, 1, 1.", [1, 1], "1 1."),
        ("4, 1, 1", [1, 1, 1, 1], "4, 1 1 1"),
        ("one one one one one", [1, 3], "one one one one"),
        ("0, 7, 7, 7, 7", [1, 2, 2], "0, 7 7"),
        ("0 0", [4], "0 0"),  # "zero" may have two syllables
        ("6 6", [2, 2], "6 6"),
        ("3 0 0 8", [2, 1], "3 0 0 8"),  # these digits run together
        ("1 1 2 2", [1, 1, 1], "1 1 2 2"),  # either run may be wrong
        ("It is 5 5", [1, 1, 1, 1], "It is 5 5"),
        ("1,000", [1, 1], "1,000"),
    ],
)
def test_a_run_is_recounted_only_if_the_speech_leaves_no_doubt(text, syllables, expected):
    assert dictation.recounted(text, syllables) == expected


@pytest.mark.parametrize(
    ("text", "bursts", "expected"),
    [
        ("My number is 1935", [4, 1, 1, 1, 1, 1], True),
        ("My number is 1933335", [4, 1, 1, 1, 1, 1], True),
        ("4.", [1, 1, 1, 1], True),
        ("My number is 415", [1, 2, 1, 1, 1, 1], False),  # each word stands apart
        ("6-3-2-3", [1, 1, 2], False),
        ("6-3-7-7", [1, 1, 2], True),
        ("A B 1 2 3", [1, 1, 1, 1, 1], False),
        ("80, 4, 12", [2, 1, 1], False),
        ("415-555-0132", [3, 3, 2, 2], False),  # these digits run together
    ],
)
def test_digits_are_counted_against_the_bursts_that_no_other_word_explains(text, bursts, expected):
    assert dictation.is_miscounted(text, bursts) == expected


def test_an_amount_or_a_time_is_not_a_string_of_digits():
    assert all(map(dictation.is_only_digits, ["Four.", "4, 1, oh.", "8. 9.", "555-0132"]))
    assert not any(map(dictation.is_only_digits, ["12.50", "1,000", "$5", "9:30", "Oh.", "Bus 4"]))


@pytest.mark.parametrize(
    ("prior", "samples", "expected"),
    [
        (LanguagePrior(), SENTENCE, "nl"),
        (LanguagePrior(), WORD, "en"),
        (LanguagePrior(last="de"), SENTENCE, "de"),
        (LanguagePrior(("en", "de")), SENTENCE, "de"),
        (LanguagePrior(("de", "en")), WORD, "de"),
        (LanguagePrior(("en",), last="de"), SENTENCE, "en"),
    ],
)
def test_the_expected_language_holds_unless_another_is_far_more_likely(prior, samples, expected):
    assert prior.choose({"nl": 0.7, "de": 0.28, "en": 0.02}, samples) == expected


@pytest.mark.parametrize(
    ("allowed", "samples", "expected"),
    [(("en", "es"), PHRASE, "es"), (("en", "es"), WORD, "en"), ((), PHRASE, "es")],
)
def test_a_short_phrase_can_change_the_language_but_a_word_cannot(allowed, samples, expected):
    prior = LanguagePrior(allowed, last="en")
    assert prior.may_change(samples) == (expected == "es")
    assert prior.choose({"es": 0.9, "en": 0.02}, samples) == expected


def test_a_recogniser_is_given_its_own_code_for_a_language_that_has_several():
    tags = "spa", "cmn-Hans", "iw", "nb-NO", "fil", "jv", "pt_BR"
    assert [*map(language_code, tags)] == ["es", "zh", "he", "no", "tl", "jw", "pt"]


def test_a_language_that_an_endpoint_gives_by_name_is_known():
    names = "Greek", "hebrew", "haitian creole", "lao", "pt-BR", "None"
    assert [*map(language_named, names)] == ["el", "he", "ht", "lo", "pt", None]


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("It is 961O.", "It is 9610."),
        ("890, O8O-O or 601o", "890, 080-0 or 6010"),
        *((each, each) for each in ("I am with O2", "SO15 2OB", "H2O", "At 10 o'clock", "O-O-O")),
        *(
            (each, each)
            for each in ("A 2-on-2 game", "At 10-o'clock", "The 20oz cup", "E. coli O157")
        ),
    ],
)
def test_an_oh_among_figures_is_a_zero(text, written):
    assert dictation.with_zeros(text) == written
