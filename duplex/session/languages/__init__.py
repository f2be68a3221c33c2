"""Each language has a module with its word lists and stock phrases, and a line here."""

from functools import lru_cache

from msgspec.structs import replace

from duplex.config.schema import TurnConfig
from duplex.session.languages.chinese import CHINESE
from duplex.session.languages.english import ENGLISH
from duplex.session.languages.french import FRENCH
from duplex.session.languages.german import GERMAN
from duplex.session.languages.language import Language
from duplex.session.languages.portuguese import PORTUGUESE
from duplex.session.languages.spanish import SPANISH
from duplex.stage.language_tags import code_of

LANGUAGES = {
    "en": ENGLISH,
    "es": SPANISH,
    "de": GERMAN,
    "fr": FRENCH,
    "pt": PORTUGUESE,
    "zh": CHINESE,
}

# Another language's backchannels may be real words here, and its hint would be written down.
_ANY_OTHER = replace(
    ENGLISH,
    interruption_hint="",
    spelling_hint="",
    stop_words=("stop",),
    backchannels=("ok", "okay"),
    answers=("ok", "okay"),
    requests=(),
    greetings=(),
    dangling_words=(),
    digit_words=(),
)

_CONFIG_KEYS = ("interruption_hint", "stop_words", "backchannels", "dangling_words")


@lru_cache(maxsize=64)  # it is asked for on every frame
def language_for(tag: str, turns: TurnConfig) -> Language:
    """Return the words of a language, with those that the config sets in their place."""
    given = {key: value for key in _CONFIG_KEYS if (value := getattr(turns, key)) is not None}
    if "interruption_hint" in given:
        given["spelling_hint"] = ""  # or it would take the place of the config's hint
    return replace(LANGUAGES.get(code_of(tag), _ANY_OTHER), **given)
