"""Payloads are what sessions and stages send each other. Edges route them by their type."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import msgspec

from duplex.stage.language_tags import code_of, is_same_tag

__all__ = [
    "CLIP_RATE_HZ",
    "LISTEN_RATE_HZ",
    "Activity",
    "Audio",
    "AudioPart",
    "Beat",
    "Briefed",
    "Briefing",
    "Completeness",
    "Hush",
    "ImagePart",
    "Message",
    "Part",
    "Pause",
    "Payload",
    "Picture",
    "Prompt",
    "Sampling",
    "Say",
    "Sound",
    "Speech",
    "Text",
    "Thresholds",
    "Tool",
    "ToolCall",
    "Transcript",
    "Usage",
    "Utterance",
    "Voice",
    "Word",
]

LISTEN_RATE_HZ = 16000
"""The rate of the caller's audio inside the pipeline. All audio there is mono 16-bit PCM."""
CLIP_RATE_HZ = 24000
"""The rate of a voice's clip."""


class Payload(msgspec.Struct, tag=True, array_like=True, frozen=True):
    """A `Payload` is anything that a stage takes or gives. Names must differ in a pipeline."""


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


class Tool(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `Tool` is a function that the client offers. `parameters` is a JSON Schema."""

    name: Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
    description: str = ""
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            msgspec.msgpack.encode(self.parameters)
        except (OverflowError, RecursionError) as error:
            raise ValueError(f"the parameters cannot be passed to a model: {error}") from None


class ToolCall(Payload, frozen=True):
    """A `ToolCall` is a whole call, with its arguments as one JSON object.

    Later prompts bring it back as it was given, with an `id` from the session if it had none.
    """

    name: str
    arguments: str
    id: str = ""
    extra: str = ""
    """Whatever else the model wants to see again with the call, such as a signature."""


class ToolRequest(Payload, frozen=True):
    """A `ToolRequest` asks for one run of an agent's tool, with the values of its call."""

    agent: str
    name: str
    arguments: str
    values: dict[str, str]


class ToolResult(Payload, frozen=True):
    """A `ToolResult` is what the model is told of a tool's run."""

    text: str
    failed: bool = False


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class AudioPart(msgspec.Struct, tag=True, array_like=True, frozen=True):
    """An `AudioPart` is one spoken turn, for a stage that `hears`."""

    data: bytes
    """Mono 16-bit PCM at `LISTEN_RATE_HZ`."""
    digest: str
    """It names the data, so it can be the key to whatever a stage has made of them."""

    @classmethod
    def of(cls, pcm: bytes) -> Self:
        return cls(pcm, digest_of(pcm))


Detail = Literal["auto", "low", "high"]


class ImagePart(msgspec.Struct, tag=True, array_like=True, frozen=True):
    """An `ImagePart` is one picture, for a stage that `sees`. It is known to decode.

    `read_picture` makes one, and `decode_picture` gives its pixels.
    """

    data: bytes
    """The file, as the client sent it."""
    digest: str
    width: int
    height: int
    """The size is that of the decoded picture, which is upright."""
    media_type: str = "image/jpeg"
    detail: Detail = "auto"
    """How closely the client wants the model to look."""


Media = AudioPart | ImagePart
Part = str | AudioPart | ImagePart
MessageRole = Literal["system", "user", "assistant", "tool"]


class Message(msgspec.Struct, array_like=True, frozen=True):
    """A `Message` is one turn of a `Prompt`. Its `calls` are followed by a "tool" message each.

    Its `parts` are all that it says, in order. Only a user's message has audio or pictures.
    """

    role: MessageRole
    text: str
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    """Of a "tool" message: the call that it is the result of."""
    pcm: bytes = b""
    """Of a user's latest messages, for a stage that `hears`: their speech. `text` is then only
    what they typed."""
    content: tuple[Part, ...] = ()
    """The parts, if any is not text. `Message.of` sets this, and `text` and `pcm` to match."""

    @classmethod
    def of(
        cls,
        role: MessageRole,
        parts: Iterable[Part],
        calls: tuple[ToolCall, ...] = (),
        call_id: str = "",
    ) -> Self:
        """Make a message of parts. Texts that are neighbours are joined by a space."""
        content: list[Part] = []
        for part in filter(None, parts):
            if content and isinstance(part, str) and isinstance(last := content[-1], str):
                content[-1] = f"{last} {part}"
            else:
                content.append(part)
        texts = [part for part in content if isinstance(part, str)]
        pcm = b"".join(part.data for part in content if isinstance(part, AudioPart))
        has_media = len(texts) < len(content)
        return cls(role, " ".join(texts), calls, call_id, pcm, tuple(content) * has_media)

    @property
    def parts(self) -> tuple[Part, ...]:
        if self.content:
            return self.content
        audio = (AudioPart.of(self.pcm),) if self.pcm else ()
        return (*audio, self.text) if self.text else audio


class Voice(msgspec.Struct, array_like=True, frozen=True):
    """A `Voice` says how to speak. A name that the synthesiser does not know means its default."""

    name: str | None = None
    speed: float = 1.0
    clip: bytes = b""
    """Speech to imitate, in place of the named voice. Only a stage that `clones` is given one."""
    language: str | None = None
    """The BCP 47 tag of the language that the text is likely to be in, if that is known."""
    transcript: str = ""
    """All that is said in the `clip`, if the client gave that."""

    def choose(self, voices: Mapping[str, str]) -> str:
        """Return the name of the voice to speak in.

        `voices` has each one's language, or "" if it speaks any, and the first is the default.
        A voice of the right language goes before the named one, and so does one that speaks any.
        """
        if not (wanted := self.language):
            return self.name if self.name and self.name in voices else next(iter(voices))

        def fit(name: str) -> tuple[bool, ...]:
            tag = voices[name]
            is_right = code_of(tag) == code_of(wanted)
            return is_right, not tag, name == self.name, is_same_tag(tag, wanted)

        return max(voices, key=fit)


Temperature = Annotated[float, msgspec.Meta(ge=0, le=10)]
TopK = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`Sampling` holds a session's own choices. None leaves a choice to the stage's config."""

    text_temperature: Temperature | None = None
    text_top_k: TopK | None = None
    audio_temperature: Temperature | None = None
    audio_top_k: TopK | None = None
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None


class Prompt(Payload, frozen=True):
    """A `Prompt` is the whole conversation. Its answer is `Say` if it has a voice, else `Text`.

    The answer may also have a `ToolCall` for any of `tools`, and if `must_call` it is only that.
    With `max_tokens` 0 nothing is generated: the model may prefill its cache for the next prompt.
    """

    messages: list[Message]
    voice: Voice | None = None
    max_tokens: int | None = None
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    sampling: Sampling = Sampling()
    session: str = ""
    """The id of its session, with which an engine can keep each caller's prefix cache apart."""
    aside: bool = False
    """The conversation does not go on from it, so it should not displace that in a cache."""

    @property
    def media(self) -> list[Media]:
        """The audio and the pictures of all its messages, in order."""
        return [part for each in self.messages for part in each.parts if not isinstance(part, str)]

    def answer(self, text: str) -> "Say | Text":
        return Text(text) if self.voice is None else Say(text, self.voice)


class Text(Payload, frozen=True):
    """`Text` is the next piece of a written reply."""

    text: str


class Usage(Payload, frozen=True):
    """`Usage` counts the tokens that a reply has taken so far. Each replaces the last."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """Those of the input that did not have to be read again."""
    audio_tokens: int = 0
    image_tokens: int = 0
    """These two are part of the input too. A stage that cannot tell them apart leaves them 0."""


class Say(Payload, frozen=True):
    """`Say` is the next piece of text to speak, cut anywhere."""

    text: str
    voice: Voice


class Word(msgspec.Struct, array_like=True, frozen=True):
    """A `Word` includes the space before it. Its samples count from the start of its chunk."""

    text: str
    start: int
    end: int

    @classmethod
    def spread(cls, text: str, samples: int) -> list[Self]:
        """For a model that gives no timing: each character has an equal share of the samples."""
        return [
            cls(word[0], samples * word.start() // len(text), samples * word.end() // len(text))
            for word in re.finditer(r"\s*\S+|\s+", text)
        ]


class Speech(Payload, frozen=True):
    """`Speech` is the next piece of a spoken reply, with the words that start in it."""

    pcm: bytes
    rate_hz: int
    words: list[Word]
    synthesis_ms: int = 0

    @property
    def length_s(self) -> float:
        return len(self.pcm) / 2 / self.rate_hz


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


SESSION_TAKES: tuple[type[Payload], ...] = (
    Activity,
    Beat,
    Briefed,
    Transcript,
    Completeness,
    Text,
    Speech,
    ToolCall,
    ToolResult,
    Usage,
)
