"""`duplex call` with no file holds a live conversation through the microphone and the speaker."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from duplex.client.call import Call, CallError, connect
from duplex.client.player import Player
from duplex.session import events
from duplex.stage.extras import install_advice

_RATE_HZ = 24000
_FRAME = _RATE_HZ // 50
_FRAMES_PER_ACK = 5
_LINE_CHARS = 60
HUNG_UP = "the agent hung up"

Show = Callable[[str, str], None]


async def talk(
    url: str,
    api_key: str | None,
    show: Show,
    voice_clip: bytes | None = None,
    model: str | None = None,
    voice_transcript: str = "",
) -> None:
    """Run until a hang-up, calling `show(label, text)` for each line. Raises `CallError`."""
    try:
        import sounddevice
    except ImportError as error:
        raise CallError(f"the microphone needs an extra: {install_advice('mic')}") from error
    except OSError as error:
        raise CallError(f"the microphone needs the PortAudio library: {error}") from error
    try:
        with sounddevice.RawStream(_RATE_HZ, _FRAME, channels=1, dtype="int16") as device:
            dialling = connect(
                url,
                rate_hz=_RATE_HZ,
                api_key=api_key,
                model=model,
                voice_clip=voice_clip,
                voice_transcript=voice_transcript,
            )
            async with dialling as call:
                show("Ready", "speak, with headphones if you can; Ctrl-C hangs up")
                player = Player(_RATE_HZ)
                listening = asyncio.create_task(_listen(call, player, show))
                try:
                    await _carry_audio(call, device, player, listening.done)
                    await listening
                finally:
                    listening.cancel()
    except sounddevice.PortAudioError as error:
        raise CallError(f"cannot use the microphone and speaker: {error}") from error


async def _carry_audio(
    call: Call, device: Any, player: Player, is_over: Callable[[], bool]
) -> None:
    """The microphone is the clock: for each frame that it gives, the speaker gets one."""

    def exchange(pcm: bytes) -> bytes:
        device.write(pcm)
        return bytes(device.read(_FRAME)[0])

    device.read(device.read_available)  # what was said while connecting
    device.write(bytes(2 * _FRAME * 2))  # a little in hand, so the speaker does not run dry
    for count in itertools.takewhile(lambda _: not is_over(), itertools.count()):
        await call.send_audio(await asyncio.to_thread(exchange, player.read(2 * _FRAME)))
        if count % _FRAMES_PER_ACK == 0 and (played := player.report()):
            await call.send(played)


async def _listen(call: Call, player: Player, show: Show) -> None:
    """A model that leads may never finish, so its words are shown whenever they fill a line."""
    model_leads, line, shown_chars = False, "", 0
    async for event in call:
        for played in player.note(event):
            await call.send(played)
        match event:
            case events.Opened():
                model_leads = event.model_leads
            case events.ResponseStarted():
                line, shown_chars = "", 0
            case events.TextDelta(text=text) if model_leads:
                if len(line) >= (_LINE_CHARS if text.startswith(" ") else 2 * _LINE_CHARS):
                    show("Agent", line.strip())
                    line, shown_chars = "", shown_chars + len(line)
                line += text
            case events.Restored():
                show("Link", "the session was lost, and the call goes on from its history")
            case events.ToolUsed(name=name, status=status) if status != "running":
                show("Tool", f"{name} [{status}]")
            case events.Ended():
                show("Ended", HUNG_UP)
            case events.Lagging(dropped_ms):
                show("Lag", lag_note(dropped_ms))
            case events.Transcribed(text=text) if text:
                show("You", text)
            case events.Latency(total_ms=total_ms):
                show("Latency", f"{total_ms} ms")
            case (
                events.ResponseEnded(status="failed", reason=str(why))
                | events.Rejected(message=why)
            ):
                show("Error", why)
            case events.ResponseEnded(status=status, text=text):
                rest = text[shown_chars:].strip()
                show("Agent", rest if status == "completed" else f"{rest} [{status}]")


def lag_note(dropped_ms: int) -> str:
    return f"the model is slower than real time, and missed {dropped_ms / 1000:.1f} s of your audio"
