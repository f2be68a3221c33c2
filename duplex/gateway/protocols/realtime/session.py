"""Realtime's session object is our `Settings` and a few choices that only this protocol has."""

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from duplex.config.schema import Abilities, Settings
from duplex.gateway.auth.access import unknown_secret
from duplex.gateway.protocols.realtime import requests, settings
from duplex.session.core import changed_settings

# Sent only to a client that names it in `include`: some hang up on an event that they do not know.
DROPPED = "input_audio_buffer.dropped"


class SessionObject:
    """A `SessionObject` keeps those choices. An update's take effect only if it is accepted."""

    def __init__(self, model: str, abilities: Abilities) -> None:
        self._model = model
        self._abilities = abilities
        self.transcription: requests.InputTranscription | None = None
        """Turns are always transcribed. This says whether the client has asked to be told."""
        self.tells_lag = False
        self._proposed: tuple[requests.InputTranscription | None, bool] = None, False

    def open(self, defaults: Settings, session: requests.Session) -> Settings:
        """Return the settings of a session that starts so. Raises `RefusedError`."""
        opened = changed_settings(defaults, self.propose(session), self._abilities.heard_languages)
        self.accept()
        return opened

    def propose(self, session: requests.Session) -> settings.Changes:
        """Return the settings that an update would change. Raises `RefusedError`."""
        include = session.include
        tells_lag = self.tells_lag if include is UNSET else DROPPED in (include or ())
        heard = (session.audio and session.audio.input) or requests.AudioInput()
        given = heard.transcription
        if session.type == "transcription" and not given:  # transcripts are its whole purpose
            given = self.transcription or requests.InputTranscription(model=self._model)
            session = replace(
                session, audio=requests.AudioSides(replace(heard, transcription=given))
            )
        if given and self.transcription:
            given = replace(self.transcription, **msgspec.to_builtins(given))
        self._proposed = self.transcription if given is UNSET else given, tells_lag
        return settings.changes(session)

    def accept(self) -> None:
        self.transcription, self.tells_lag = self._proposed

    def describe(self, current: Settings) -> dict[str, object]:
        fields = settings.describe(current, self.transcription, self._abilities.max_reply_tokens)
        return {"model": self._model} | fields


def read_preset(preset: bytes) -> requests.Session:
    """A client secret's preset is a session object in JSON. Raises `RefusedError`."""
    try:
        return msgspec.json.decode(preset, type=requests.Session)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise unknown_secret() from None  # with no API key, anyone can sign anything


def apply_preset(defaults: Settings, preset: bytes) -> Settings:
    """Return the settings that a preset gives on another protocol. Raises `RefusedError`."""
    return SessionObject("duplex", Abilities()).open(defaults, read_preset(preset))
