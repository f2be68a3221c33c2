"""These payloads carry the caller's audio to the stages that listen, and their findings back."""

import msgspec

from duplex.stage.payloads.base import Payload

LISTEN_RATE_HZ = 16000
"""The rate of the caller's audio inside the pipeline. All audio there is mono 16-bit PCM."""


class Audio(Payload, frozen=True):
    """`Audio` is the next piece of the caller's audio, of any length."""

    pcm: bytes


class Activity(Payload, frozen=True):
    """`Activity` is the probability of speech in each of the next frames of `Audio`."""

    frame_samples: int
    probabilities: list[float]


class Utterance(Payload, frozen=True):
    """An `Utterance` is a stretch of the caller's audio to transcribe.

    With `glance` it is a barge-in probe, which wants only the first words, soon, to tell speech
    from noise, and is never shown. The `hint` has words that are likely to occur.
    """

    pcm: bytes
    language: str | None = None
    glance: bool = False
    hint: str = ""
    partial: bool = False
    """The caller is still speaking, and nobody waits for it. It must not delay any other."""
    start: int = -1
    """Its first sample's place in the session's audio, or -1 if it is not from there. Utterances
    with the same `start` differ only in how far they reach."""
    languages: tuple[str, ...] = ()
    """With no `language`, the detected one is held to these, if there are any."""
    last_language: str | None = None
    """That of the caller's turns so far. A short turn is too little to tell another by."""
    bulk: bool = False
    """It is of audio that was sent far ahead of its time, and should not delay live callers."""
    earlier_pcm: bytes = b""
    """The last seconds of a number or a spelling that it may go on with. A recogniser may listen to
    them, but its transcript is only of `pcm`."""
    earlier_text: str = ""
    """The words that `earlier_pcm` ends with."""


class Thresholds(msgspec.Struct, array_like=True, frozen=True):
    """`Thresholds` say what a recogniser's scores mean. Each model has levels of its own."""

    word: float = 0.4
    """From this `confidence`, a single word that the hint has can be believed."""
    phrase: float = 0.5
    """The phrases that the model makes of a hum or a cough come below this."""
    unhinted_word: float = 0.6
    """Below this, a lone word that the hint lacks is often a misheard "uh-huh"."""
    no_speech: float = 0.07
    """Over this `no_speech`, a single word may be a cough."""
    turn: float = 0.3
    """Below this `confidence`, a turn has often been cut off in the middle of a phrase."""


class Transcript(Payload, frozen=True):
    """A `Transcript` holds the next words of an `Utterance`, maybe none."""

    text: str
    confidence: float = 1.0
    """The geometric mean of the probabilities of its tokens."""
    no_speech: float = 0.0
    """The probability that the sound was not speech at all."""
    language: str | None = None
    """The code of the language that it is in, such as "de", if that is known."""
    thresholds: Thresholds = Thresholds()
    discarded: str = ""
    """What the model wrote and the stage has left out, as an invention or the name of a sound."""


class Pause(Payload, frozen=True):
    """A `Pause` holds the caller's turn so far, which has come to a pause."""

    pcm: bytes


class Completeness(Payload, frozen=True):
    """`Completeness` says how likely a `Pause`, or a `Prompt`'s last message, ends the turn."""

    probability: float
    threshold: float = 0.5
    """Below this, the model takes the turn to be unfinished."""
