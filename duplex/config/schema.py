"""The schema is what a deployment can set. A stage's kind defines the keys of its own table."""

import ipaddress
import json
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from duplex.audio.formats import AudioFormat
from duplex.stage.contract import Count, Lead, StageConfig
from duplex.stage.language_tags import TAG_PATTERN, check_tag
from duplex.stage.payloads import Sampling, Tool

Milliseconds = Annotated[int, Meta(ge=0, le=3_600_000)]
MAX_TEXT_CHARS = 100_000
MAX_NAME_CHARS = 256
MAX_TOOLS_CHARS = 1_000_000
UserText = Annotated[str, Meta(max_length=MAX_TEXT_CHARS)]
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]
Phrase = Annotated[str, Meta(max_length=500)]
Keyword = Annotated[str, Meta(max_length=200)]
TurnDetection = Literal["silence", "semantic", "manual"]
LogLevel = Literal["debug", "info", "warning", "error"]
Url = Annotated[str, Meta(pattern=r"^https?://[^/\s]+\S*$")]
Port = Annotated[int, Meta(ge=1, le=65535)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]


class Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A `Table` is a part of the config, and refuses keys that it does not know."""


class ServerConfig(Table, frozen=True, kw_only=True):
    """`[server]` says where the server listens, whom it admits and for how long."""

    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8998
    max_sessions: Count = 8
    # The processes that carry calls. By default there is one for each two cores, or 32 sessions.
    gateways: Annotated[int, Meta(ge=1, le=128)] | None = None
    # Newcomers are refused while the measured headroom is below this. 0 admits by count alone.
    min_headroom: Annotated[float, Meta(ge=0, le=1)] = 0.6
    # If set, every client must present it, or a client secret that was minted with it.
    api_key: Annotated[str, Meta(min_length=1)] | None = None
    # Whether to serve beyond loopback with no key, as behind a proxy that checks who calls.
    allow_unauthenticated: bool = False
    # Whether /metrics answers without the key, as for a scraper on a private network.
    open_metrics: bool = False
    # The sessions that one client secret may hold at once. By default it is `secret_share`.
    max_sessions_per_secret: Count | None = None
    # A session that a client secret opened ends once nobody has spoken in it for this long.
    max_secret_silence_s: Seconds = 120.0
    # Web pages that may call besides our own, such as "http://localhost:3000", or "*" for all.
    allowed_origins: tuple[str, ...] = ()
    # PEM files. The key may be in the certificate's file instead.
    tls_cert: Annotated[str, Meta(min_length=1)] | None = None
    tls_key: Annotated[str, Meta(min_length=1)] | None = None
    # How long a native session, and its place, are kept for a client whose connection dropped.
    resume_grace_s: Seconds = 20.0
    # A client that sends nothing at all for this long loses its place. OpenAI's calls last an hour.
    max_idle_s: Seconds = 3600.0
    # After SIGTERM, how long running calls may go on. Most calls are shorter.
    drain_s: Annotated[float, Meta(ge=0, le=86_400)] = 300.0
    # Every session gets this seed. Without it each draws its own.
    seed: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    # The least severe entries that are logged, here and in the stages' processes.
    log_level: LogLevel = "info"
    # A folder in which every session is recorded, with all that is said in it.
    record: Annotated[str, Meta(min_length=1)] | None = None
    # The folder in which reports wait to be delivered. By default it is in the user's state folder.
    outbox: Annotated[str, Meta(min_length=1)] | None = None
    # OpenTelemetry spans are sent to this collector, such as "http://127.0.0.1:4318/v1/traces".
    trace_url: Url | None = None

    def __post_init__(self) -> None:
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/*\s]+", origin):
                raise ValueError(
                    f'allowed_origins: "{origin}" is not like "https://example.com:8443", '
                    "with no path or final slash"
                )

    @property
    def secret_share(self) -> int:
        """A quarter of the places, or two so that a client can reconnect, but not all of them."""
        share = min(max(2, self.max_sessions // 4), max(1, self.max_sessions - 1))
        return self.max_sessions_per_secret or share

    def __rich_repr__(self) -> list[tuple[str, object]]:
        """A config may end up in a log or a traceback, and the key must not."""
        shown = msgspec.structs.asdict(self) | {"api_key": self.api_key and "..."}
        return list(shown.items())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__rich_repr__())
        return f"ServerConfig({fields})"


class NamedTool(Table, frozen=True):
    """A `NamedTool` is a `tool_choice` that forces a call to one tool."""

    name: Name


Tools = Annotated[tuple[Tool, ...], Meta(max_length=128)]
ToolChoice = Literal["auto", "none", "required"] | NamedTool


def check_tools(tools: tuple[Tool, ...]) -> None:
    """Every prompt carries them, and a model is shown them as JSON. Raises `ValueError`."""
    fields = [*map(msgspec.structs.astuple, tools)]
    try:
        size = len(json.dumps(fields, ensure_ascii=False, allow_nan=False, separators=(",", ":")))
    except (TypeError, ValueError) as error:
        raise ValueError(f"tools: their parameters must be plain JSON: {error}") from None
    if size > MAX_TOOLS_CHARS:
        raise ValueError(f"tools: as JSON they may have {MAX_TOOLS_CHARS} characters, not {size}")


class Settings(Table, frozen=True, kw_only=True):
    """`Settings` are what a client can change about its session. `[session]` starts them."""

    instructions: UserText = ""
    # Spoken word for word as the call opens.
    greeting: UserText = ""
    # Spoken when a spoken reply fails, so that the line does not go dead. "" turns it off.
    # By default, this and the next are in the language of the voice.
    apology: Phrase | None = None
    # Spoken when the caller has waited `holding_after_ms` for an answer. "" turns it off.
    holding_phrase: Phrase | None = None
    # The phrase takes a second and the answer waits for it, so sooner would slow ordinary turns.
    holding_after_ms: Annotated[int, Meta(ge=200, le=3_600_000)] = 2500
    tools: Tools = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    speak: bool = True
    voice: Name | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1.0
    language: str | None = None
    # With no `language`, the caller's is detected among these. The first is assumed until then.
    languages: Annotated[tuple[str, ...], Meta(max_length=1000)] = ()
    # What the recogniser should expect: a sample of such speech, and names or jargon.
    transcription_prompt: UserText = ""
    keywords: Annotated[tuple[Keyword, ...], Meta(max_length=1000)] = ()
    # Report the words so far after each stretch of speech this long.
    partial_every_ms: Annotated[int, Meta(ge=200, le=60_000)] | None = None
    # The first of those reports waits for this much speech, so that a short turn costs none.
    partial_after_ms: Annotated[int, Meta(ge=0, le=60_000)] = 0
    transcribe_only: bool = False
    max_tokens: Count | None = None
    sampling: Sampling = Sampling()
    input_format: AudioFormat = AudioFormat()
    output_format: AudioFormat = AudioFormat()
    turn_detection: TurnDetection = "silence"
    eagerness: Literal["low", "medium", "high"] = "medium"
    idle_timeout_ms: Annotated[int, Meta(ge=100, le=3_600_000)] | None = None
    # The defaults of the next three are those of OpenAI's `server_vad`, which clients expect.
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    pre_roll_ms: Annotated[int, Meta(ge=0, le=10_000)] = 300
    silence_ms: Annotated[int, Meta(ge=0, le=60_000)] = 500
    auto_respond: bool = True
    interruptible: bool = True

    @property
    def named_language(self) -> str | None:
        return None if self.language in ("", "auto") else self.language

    def transcription_hint(self, last: str = "") -> str:
        """A recogniser that has to shorten the hint keeps its end."""
        return " ".join(filter(None, (self.transcription_prompt, ", ".join(self.keywords), last)))

    @property
    def offered_tools(self) -> tuple[Tool, ...]:
        """The tools that `tool_choice` lets the model see."""
        if isinstance(choice := self.tool_choice, NamedTool):
            return tuple(tool for tool in self.tools if tool.name == choice.name)
        return () if choice == "none" else self.tools


def check_languages(settings: Settings, heard: tuple[str, ...]) -> None:
    """Raises `ValueError`, which names the key. `heard` is `Abilities.heard_languages`."""
    if named := settings.named_language:
        check_tag(named, "language", heard)
    for tag in settings.languages:
        check_tag(tag, "languages", heard)


PhoneAddress = Annotated[str, Meta(pattern=r"^(\+[0-9]{5,15}|sip:\S+)$")]


class AgentTool(Table, frozen=True, kw_only=True):
    """An `AgentTool` is a tool that the server runs: at its `url`, or else as a Python function."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
    description: str = ""
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)
    url: Url | None = None
    # These name variables of the environment: one for a bearer token, and one for each header.
    api_key_env: str = ""
    headers_env: dict[str, str] = msgspec.field(default_factory=dict)
    # The caller hears the holding phrase meanwhile, and few wait longer than this.
    timeout_s: Annotated[float, Meta(gt=0, le=300)] = 10.0

    @property
    def definition(self) -> Tool:
        return Tool(self.name, self.description, self.parameters)


class McpServer(Table, frozen=True, kw_only=True):
    """An `McpServer` offers an agent its tools: at its `url`, or from a `command` that we run."""

    url: Url | None = None
    api_key_env: str = ""
    headers_env: dict[str, str] = msgspec.field(default_factory=dict)
    # A program, or a list of it and its arguments. No shell reads it.
    command: str | tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    # By default the command runs in the folder of the config that names it.
    cwd: str | None = None
    # The command's variables: these values, and those of ours that have these names.
    env: dict[str, str] = msgspec.field(default_factory=dict)
    pass_env: tuple[str, ...] = ()
    # By default the model is offered all of the server's tools.
    allowed_tools: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    timeout_s: Annotated[float, Meta(gt=0, le=300)] = 10.0
    # A launcher such as npx may first have to download the server.
    start_timeout_s: Annotated[float, Meta(gt=0, le=3600)] = 60.0

    def __post_init__(self) -> None:
        if bool(self.url) == bool(self.command):
            raise ValueError("needs either a url or a command")
        if self.url and (self.args or self.cwd or self.env or self.pass_env):
            raise ValueError("args, cwd, env and pass_env are for a command, not a url")
        if self.command and (self.api_key_env or self.headers_env):
            raise ValueError("api_key_env and headers_env are for a url; a command has pass_env")

    @property
    def argv(self) -> tuple[str, ...]:
        return (*([self.command] if isinstance(self.command, str) else self.command), *self.args)


class Agent(Table, frozen=True, kw_only=True):
    """An `Agent` lives on the server, and a client chooses it by its name."""

    settings: Settings = Settings()
    native_detection: TurnDetection | None = None
    # Whether its instructions and tools are hidden from clients, and proof against them.
    locked: bool = True
    # The placeholders that a client secret may fill, each with its value for calls that have none.
    variables: dict[str, str] = msgspec.field(default_factory=dict)
    # The zone of {{date}} and {{time}}. By default it is the machine's.
    timezone: str = ""
    tools: Annotated[tuple[AgentTool, ...], Meta(max_length=128)] = ()
    mcp: tuple[McpServer, ...] = ()
    # After so many rounds of tool calls in a row, the model must answer without them.
    max_tool_steps: Count = 5
    hang_up: bool = False
    # Where a phone call can be passed on to, each under the name that the model is told.
    transfer_to: dict[str, PhoneAddress] = msgspec.field(default_factory=dict)
    report_url: Url | None = None
    # This variable of the environment has the secret that signs the reports.
    report_secret_env: str = ""
    # The language model fills in these fields after the call, and has this long to do it.
    report_schema: dict[str, Any] | None = None
    report_wait_s: Annotated[float, Meta(gt=0, le=600)] = 60.0


Announcement = Annotated[str, Meta(max_length=1000, pattern=r"^[^\x00-\x08\x0b-\x1f]+$")]


class TwilioConfig(Table, frozen=True, kw_only=True):
    """`[twilio]` applies to phone calls."""

    # The variable of the environment that has the account's auth token. Without it they are off.
    auth_token_env: str = "TWILIO_AUTH_TOKEN"
    # What comes before /twilio/ in the URL that Twilio calls. By default the request says.
    public_url: Annotated[str, Meta(pattern=r"^https://[^/\s?#@]+[^\s?#]*$")] | None = None
    # Keys become a turn after this long without another. People pause as they read a number off.
    keypad_pause_ms: Annotated[int, Meta(ge=100, le=60_000)] = 2000
    # How long a transfer rings. The limits are Twilio's.
    transfer_timeout_s: Annotated[int, Meta(ge=5, le=600)] = 30
    # Twilio speaks these itself, in this language, and then hangs up.
    message_language: Annotated[str, Meta(pattern=rf"^({TAG_PATTERN})$")] = "en-US"
    busy_message: Announcement = "Sorry, all our lines are busy. Please call again in a moment."
    failure_message: Announcement = "Sorry, something went wrong on our side. Please call again."
    no_answer_message: Announcement = "Sorry, nobody could take your call. Please try again later."


class HttpConfig(Table, frozen=True, kw_only=True):
    """`[http]` limits the requests to /v1/audio/speech and /v1/audio/transcriptions."""

    # Of both kinds together. Each upload waits on disk, in the folder for temporary files.
    max_requests: Count = 8
    # In MiB. It holds two hours of 16 kHz WAV, or four of a phone's M4A.
    max_upload_mb: Count = 256
    max_audio_s: Seconds = 14_400.0
    # A request fails if a stage or the decoder gives it nothing for this long. Calls go first, so
    # this is longer than `pipeline.stall_timeout_s`.
    stall_timeout_s: Seconds = 120.0


class SleepConfig(Table, frozen=True, kw_only=True):
    """`[sleep]` says when the stages give their memory back without being asked."""

    # They sleep once nobody has called for this long, and wake for the next caller.
    idle_s: Seconds | None = None
    # Level 1 keeps the weights in host memory, so that the caller waits less than at level 2.
    level: Literal[1, 2] = 1
    # A process that takes longer than this to fall asleep or to wake is ended.
    timeout_s: Seconds = 600.0


class WebRtcConfig(Table, frozen=True, kw_only=True):
    """`[webrtc]` says where a WebRTC call's audio travels. Each call has a UDP port of its own."""

    # The IP address on which ports are opened. By default it is the one that the offer came in on.
    host: str | None = None
    # The first and the last port, for a firewall. By default the system picks any free one.
    ports: tuple[Port, Port] | None = None
    # The IP address that callers are told to send to, if NAT or Docker stands in between.
    public_address: str | None = None
    # A call ends if its caller has not connected in this time, or has vanished for this long.
    timeout_s: Seconds = 15.0

    def __post_init__(self) -> None:
        for name, address in ("host", self.host), ("public_address", self.public_address):
            try:
                is_any = address is not None and ipaddress.ip_address(address).is_unspecified
            except ValueError:
                raise ValueError(f'{name}: "{address}" is not an IP address') from None
            if is_any and name == "public_address":
                raise ValueError(f'{name}: callers cannot send to "{address}"')
        if self.ports and self.ports[0] > self.ports[1]:
            raise ValueError("ports: the first must not be above the last")


class TurnConfig(Table, frozen=True, kw_only=True):
    """`[turns]` tunes how turns begin and end, and when the caller interrupts a reply."""

    # Two frames of the detector: enough to ignore a click, short enough for a clipped "no".
    min_speech_ms: Milliseconds = 64
    # Once speech has begun, it goes on until its probability is this far under the threshold.
    hysteresis: Annotated[float, Meta(ge=0, le=1)] = 0.15
    # Recognition starts this far into a pause. The detector itself lags by as much again.
    look_after_ms: Milliseconds = 64
    # Whether to start on the answer too. By default yes, unless an endpoint may bill for it.
    speculate: bool | None = None
    # Whether partial transcripts are given. By default yes, unless the recogniser may bill.
    partials: bool | None = None
    # Whether semantic turn detection also asks a stage how the pause sounds.
    audio_judge: bool = False
    # What native clients start with. By default it is `session.turn_detection` if that is set, and
    # otherwise "semantic" where there are words to go by. Realtime's clients expect "silence".
    native_detection: TurnDetection | None = None
    # A barge-in probe transcribes speech over a reply after this much, and then more often.
    # Unless it is set, a recogniser that needs less says so.
    glance_ms: Annotated[int, Meta(ge=100, le=10_000)] = 256
    # In a pipeline with no recogniser, it interrupts once it is longer than most "mhmm"s.
    barge_in_ms: Milliseconds = 450
    # A sound that has shown no words in this time no longer holds the reply.
    max_pause_ms: Milliseconds = 2500
    # A turn ends by the clock if the client sends no audio for this long.
    input_timeout_s: Seconds = 3.0
    # By default, these four are those of the session's language.
    interruption_hint: str | None = None
    stop_words: tuple[str, ...] | None = None
    backchannels: tuple[str, ...] | None = None
    dangling_words: tuple[str, ...] | None = None
    # A turn that never pauses is ended here, so that a noisy line is still answered.
    max_turn_s: Seconds = 120.0
    # For a model that hears the turns as audio, how much is kept. Past it, the older half goes.
    max_heard_s: Seconds = 180.0
    # For a model that sees, how many pictures are kept. Past it, the older half goes.
    max_pictures: Annotated[int, Meta(ge=1, le=1000)] = 8
    # Of the frames that have come since the last answer began, only the newest few are kept.
    max_new_pictures: Annotated[int, Meta(ge=1, le=1000)] = 3
    # If the client leaves a tool call unanswered for this long, the model speaks without it.
    tool_wait_s: Seconds = 8.0
    # Audio that is not yet part of a committed turn. More is refused. Ten minutes is 19 MB.
    max_buffer_s: Seconds = 600.0


class PlaybackConfig(Table, frozen=True, kw_only=True):
    """`[playback]` says how far a reply is made and sent ahead of being played."""

    # How far sending runs ahead of playing: the jitter a call survives, and the most that a client
    # which cannot flush its player will hear after a cancel.
    lead_ms: Annotated[int, Meta(ge=80, le=3_600_000)] = 300
    # The lead is topped up in pieces of about this much. Smaller ones cost more messages.
    frame_ms: Annotated[int, Meta(ge=20, le=1000)] = 60
    # How far synthesis runs ahead of playing. The rest of the time goes to other callers.
    run_ahead_ms: Annotated[int, Meta(ge=100, le=3_600_000)] = 3000
    # A reply with less than this in hand goes before any new answer: better late than broken.
    reserve_ms: Annotated[int, Meta(ge=0, le=1000)] = 600


class LeadConfig(Table, frozen=True, kw_only=True):
    """`[lead]` applies to a model that decides for itself when to speak."""

    # A caller whose audio is this late is taken to be silent, so that the model goes on.
    starve_ms: Milliseconds = 240
    # How far the model may fall behind the caller. Past this, audio is dropped and reported.
    max_backlog_ms: Milliseconds = 640
    # The model's turn begins with output louder than this, and ends after `quiet_ms` without.
    audible_dbfs: Annotated[float, Meta(ge=-120, le=0)] = -50.0
    quiet_ms: Milliseconds = 800
    # A turn is preceded by this much of its quiet, which is the jitter that playing it survives.
    cushion_ms: Annotated[int, Meta(ge=0, le=2000)] = 80
    # A longer turn goes on as a new response.
    max_turn_s: Seconds = 60.0


class Abilities(Table, frozen=True, kw_only=True):
    """`Abilities` say what the stages can do. `load_config` works them out; no file sets them."""

    lead: Lead | None = None
    detects_speech: bool = True
    transcribes: bool = True
    streams: bool = False
    # The codes of the languages that the recogniser knows. If it does not say, any is accepted.
    heard_languages: tuple[str, ...] = ()
    judges_words: bool = False
    hears: bool = False
    sees: bool = False
    clones: bool = False
    # Where the language model ends a reply if the session sets no limit.
    max_reply_tokens: int | None = None
    # The voices that speak an exact text, each with its language, or "" if it speaks any.
    voices: dict[str, str] = msgspec.field(default_factory=dict)


class PipelineConfig(Table, frozen=True, kw_only=True):
    """`[pipeline]` joins the stages, and says how long they may take."""

    edges: list[str]
    # A job that is owed output and gets none for this long fails, so no caller waits for ever.
    stall_timeout_s: Seconds = 30.0
    # A stage process that is stuck in one step for this long is killed and started again. Below
    # the stall timeout, so that the jobs which fail are told the cause.
    hang_timeout_s: Annotated[float, Meta(ge=1, le=86_400)] = 25.0


class Config(Table, frozen=True, kw_only=True):
    """A `Config` describes a whole deployment. `load_config` makes one."""

    server: ServerConfig = ServerConfig()
    session: Settings = Settings()
    turns: TurnConfig = TurnConfig()
    playback: PlaybackConfig = PlaybackConfig()
    lead: LeadConfig = LeadConfig()
    twilio: TwilioConfig = TwilioConfig()
    http: HttpConfig = HttpConfig()
    sleep: SleepConfig = SleepConfig()
    webrtc: WebRtcConfig = WebRtcConfig()
    pipeline: PipelineConfig
    stages: dict[str, StageConfig]
    agents: dict[str, Agent] = msgspec.field(default_factory=dict)
    abilities: Abilities = Abilities()

    def voice_names(self) -> list[str]:
        return [name for stage in self.stages.values() for name in stage.voice_names()]
