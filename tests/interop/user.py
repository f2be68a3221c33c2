"""The person at a client: what they type and say, and what the client gives back to them."""

import asyncio
import contextlib
import dataclasses
import time

RATE_HZ = 24000
BYTES_PER_S = 2 * RATE_HZ
FRAME_BYTES = BYTES_PER_S // 50
CAMERA_SIZE = 640, 480
FORECAST = "green"


@dataclasses.dataclass
class User:
    # Every conversation opens with a typed message, as Pipecat's must.
    opening: str = ""
    instructions: str = "Answer in one short sentence."
    has_tool: bool = False
    # Whether the answer to the opening has to be a call.
    forces_tool: bool = False

    # The colour in front of the camera, if there is one.
    colour: tuple[int, int, int] | None = None

    # What the client has reported through its own interface.
    transcripts: list[str] = dataclasses.field(default_factory=list)
    captions: str = ""
    played: bytearray = dataclasses.field(default_factory=bytearray)
    cities: list[str] = dataclasses.field(default_factory=list)

    _unsaid: bytes = b""

    @property
    def is_speaking(self):
        return bool(self._unsaid)

    def say(self, pcm):
        self._unsaid += pcm

    async def microphone(self):
        """20 ms at a time, at the pace of speech: what there is to say, or silence."""
        due = time.monotonic()
        while True:
            due += FRAME_BYTES / BYTES_PER_S
            await asyncio.sleep(due - time.monotonic())
            frame, self._unsaid = self._unsaid[:FRAME_BYTES], self._unsaid[FRAME_BYTES:]
            yield frame.ljust(FRAME_BYTES, b"\0")

    async def camera(self):
        """RGB frames of `CAMERA_SIZE`, ten a second."""
        while True:
            await asyncio.sleep(0.1)
            if self.colour:
                yield bytes(self.colour) * (CAMERA_SIZE[0] * CAMERA_SIZE[1])

    def has_heard(self, pcm):
        """Whether most of `pcm` was played. Pipecat pads or drops a little where audio ran dry."""
        starts = range(0, len(pcm), 5 * FRAME_BYTES)
        found = sum(pcm[start : start + FRAME_BYTES] in self.played for start in starts)
        return found > 0.7 * len(starts)

    def weather(self, city):
        """The body of the one tool."""
        self.cities.append(city)
        return FORECAST


@contextlib.asynccontextmanager
async def running(*coroutines):
    """Run these beside the block. If one fails, so does the block."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
        yield
        for task in tasks:
            task.cancel()
