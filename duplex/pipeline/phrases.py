"""Making the audio of the config's apology and holding phrase, once, as the server starts."""

import asyncio
import time

import structlog
from msgspec.structs import replace

from duplex.pipeline.chunks import End, Failed
from duplex.pipeline.config import Config
from duplex.pipeline.pace import Pace
from duplex.pipeline.payloads import Payload, Say
from duplex.pipeline.switchboard import Outcome, Switchboard


class PhraseCache:
    """Stands in for the synthesiser on those phrases, since that may be what has failed."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._voices = config.voice_names()
        self._outcomes: dict[Say, list[Outcome]] = {}

    async def fill(self, switchboard: Switchboard) -> None:
        settings, timeout_s = self._config.session, self._config.pipeline.stall_timeout_s
        for text in filter(None, (settings.apology, settings.holding_phrase)):
            outcomes = await _synthesise(say := settings.say(text), switchboard, timeout_s)
            if isinstance(end := outcomes[-1], Failed):
                structlog.get_logger().warning("a stock phrase is not cached", cause=end.message)
            else:
                self._outcomes[self._key(say)] = outcomes

    def find(self, request: Payload) -> list[Outcome]:
        """Return all that a job for `request` would give, or nothing."""
        return self._outcomes.get(self._key(request), []) if isinstance(request, Say) else []

    def _key(self, say: Say) -> Say:
        """A name that the synthesiser does not know means its first voice."""
        if self._voices and say.voice.name not in self._voices:
            return Say(say.text, replace(say.voice, name=self._voices[0]))
        return say


async def _synthesise(say: Say, switchboard: Switchboard, timeout_s: float) -> list[Outcome]:
    """Return a job's outputs, and last how it ended."""
    arrivals: asyncio.Queue[Outcome] = asyncio.Queue()
    line = switchboard.connect(0, lambda _, outcome: arrivals.put_nowait(outcome))
    try:
        switchboard.start(line, 1, say, Pace(time.monotonic()), turn=0, epoch=0)
        switchboard.feed(line, 1, End())
        async with asyncio.timeout(timeout_s):
            outcomes = [await arrivals.get()]
            while isinstance(outcomes[-1], Payload):
                outcomes.append(await arrivals.get())
        return outcomes
    except TimeoutError:
        return [Failed(f"the synthesiser did not finish in {timeout_s:g} s")]
    finally:
        switchboard.disconnect(line)
