"""These payloads make up a call with a model that decides for itself when to speak."""

from duplex.stage.payloads.base import Payload
from duplex.stage.payloads.messages import ImagePart
from duplex.stage.payloads.prompts import Sampling
from duplex.stage.payloads.speech import Voice


class Briefing(Payload, frozen=True):
    """A `Briefing` opens the job that is a call with a model that leads. `Briefed` answers it."""

    instructions: str
    voice: Voice = Voice()
    sampling: Sampling = Sampling()


class Briefed(Payload, frozen=True):
    """The model is ready to listen. No `Sound` is sent before this has come back."""


class Sound(Payload, frozen=True):
    """A `Sound` is one tick of the caller, at the model's rate. One or more `Beat`s answer it."""

    pcm: bytes


class Picture(Payload, frozen=True):
    """A `Picture` is what a leading model that `sees` is to look at with the next `Sound`.

    At most one comes before each `Sound`: the newest that the caller has sent since the last.
    """

    image: ImagePart


class Hush(Payload, frozen=True):
    """The model is to stop speaking, from the next `Sound` on."""


class Beat(Payload, frozen=True):
    """A `Beat` is what a model that leads says to a `Sound`: speech, silence or no audio."""

    pcm: bytes
    rate_hz: int
    text: str = ""
    ends_tick: bool = True
    """It is the last for its `Sound`."""
    ends_turn: bool = False
    """The model says that it has finished. If it never does, its silence tells."""
