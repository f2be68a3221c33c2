"""A scenario says what the callers do, and what the server must achieve."""

import math
from urllib.parse import urlsplit

import msgspec

from duplex.client.call import without_secrets

FRAME_MS = 20
FRAME_S = FRAME_MS / 1000
REALTIME_RATE_HZ = 24000


class LoadError(Exception):
    """The test cannot be run, so it says nothing about the server's speed."""


class Scenario(msgspec.Struct, frozen=True, kw_only=True):
    """A `Scenario` holds the options of one run."""

    url: str = "ws://127.0.0.1:8998"
    model: str | None = None
    callers: int = 4
    # Questions begin for this long. The last ones are then heard out, or slow ones would be lost.
    seconds: float = 60.0
    seed: int = 0
    think_s: float = 2.0
    # The shares of replies that the caller talks over, and that it vanishes in.
    interrupt_rate: float = 0.1
    drop_rate: float = 0.0
    # Callers join evenly over this long, which is about one turn, or over half of a shorter run.
    stagger_s: float = 10.0
    # How long a caller bears silence before it gives up on the call. Far beyond any goal, so that
    # a slow server still gets a figure.
    patience_s: float = 30.0
    # The goal: the 95th percentile of first audio, and the share of replies to stay under.
    goal_ms: float = 1500.0
    goal_stalled: float = 0.01
    # Asked of the server. None leaves its own setting.
    silence_ms: int = 500
    instructions: str | None = None
    max_tokens: int | None = None
    rate_hz: int = REALTIME_RATE_HZ
    # Turns end by what was said, in place of after `silence_ms`.
    semantic: bool = False
    # A Realtime caller asks for transcripts of its own speech.
    transcripts: bool = False

    def __post_init__(self) -> None:
        if not math.isfinite(self.seconds + self.goal_ms + self.interrupt_rate + self.drop_rate):
            raise LoadError("times and rates must be finite numbers")
        if self.interrupt_rate + self.drop_rate > 1:
            raise LoadError("the interrupt rate and the drop rate add up to more than 1")
        try:
            native = self.native
        except ValueError as error:
            raise LoadError(without_secrets(f"{self.url} is not a URL: {error}")) from None
        if not native and self.rate_hz != REALTIME_RATE_HZ:
            raise LoadError("Realtime audio is 24000 Hz; other rates need a URL in /v1/duplex")
        if self.rate_hz * FRAME_MS % 1000:
            raise LoadError(f"{FRAME_MS} ms at {self.rate_hz} Hz is not a whole number of samples")

    @property
    def native(self) -> bool:
        return urlsplit(self.url).path.rstrip("/").endswith("/v1/duplex")
