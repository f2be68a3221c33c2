"""The apology and the holding phrase are worded for the voice that will say them.

The server voices them in advance, along with the config's greetings.
"""

from typing import Literal, get_args

from msgspec.structs import replace

from duplex.config.agents import PLACEHOLDER
from duplex.config.schema import Config, Settings
from duplex.session.languages import LANGUAGES
from duplex.session.languages.choice import session_tag
from duplex.stage.language_tags import code_of
from duplex.stage.payloads import Say, Voice

Phrase = Literal["holding_phrase", "apology"]

_MAX_CACHED_GREETING_CHARS = 500  # a longer one would hold up the server's start


def stock_phrase(
    config: Config, settings: Settings, phrase: Phrase, tag: str | None, clone: Voice | None = None
) -> Say | None:
    """Return what to say in a session whose language is `tag`.

    Return None if the phrase is turned off, or there is none in the voice's language.
    """
    text: str | None = getattr(settings, phrase)
    if text is not None:
        # Whoever set the text wrote it in their own language, whatever the caller speaks.
        tag = session_tag(config.session if text == getattr(config.session, phrase) else settings)
    voice = replace(clone or Voice(), name=settings.voice, speed=settings.speed, language=tag)
    voices = config.abilities.voices
    name = voice.choose(voices) if voices else voice.name
    only_language = voices.get(name or "")
    tag = only_language or tag
    if text is None:
        if not only_language:
            tag = code_of(tag) if tag and code_of(tag) in LANGUAGES else "en"
        language = LANGUAGES.get(code_of(tag or ""))
        text = getattr(language, phrase) if language else ""
    return Say(text, replace(voice, name=name, language=tag)) if text else None


def cached_phrases(config: Config) -> list[Say]:
    """Return the config's phrases in each language that it names or has a voice for."""
    settings = config.session
    tags = session_tag(settings), *settings.languages, *config.abilities.voices.values()
    says = (
        stock_phrase(config, settings, phrase, tag)
        for tag in dict.fromkeys(tags)
        if tag != ""
        for phrase in get_args(Phrase)
    )
    return [*dict.fromkeys(filter(None, says))]


def cached_greetings(config: Config) -> list[Say]:
    """Return the greetings of the config and its agents that are the same in every call.

    Nothing that a client gives is cached, so no caller can learn what another has been told.
    """
    agents = (agent.settings for agent in config.agents.values())
    fixed = config.session, *(each for each in agents if not PLACEHOLDER.search(each.greeting))
    says = []
    for settings in fixed:
        if settings.speak and 0 < len(text := settings.greeting) <= _MAX_CACHED_GREETING_CHARS:
            tag = session_tag(config.session if text == config.session.greeting else settings)
            says.append(Say(text, Voice(settings.voice, settings.speed, language=tag)))
    return says


def stand_in(config: Config, phrase: Phrase, tag: str | None) -> Say | None:
    """Return the one of `cached_phrases` that best suits a session whose language is `tag`."""
    settings = config.session
    nearest = stock_phrase(config, settings, phrase, tag)
    if nearest in cached_phrases(config):
        return nearest
    return stock_phrase(config, settings, phrase, session_tag(settings))
