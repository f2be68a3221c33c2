"""`duplex call` speaks to a server, from a file or the microphone."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from duplex.audio.files import AudioFileError, read_audio, write_wav
from duplex.audio.formats import Samples, from_pcm16, to_pcm16
from duplex.cli.terminal import ApiKey, Model, explained, file_option, printable
from duplex.client import file_call
from duplex.client.call import CallError
from duplex.client.microphone import HUNG_UP, lag_note, talk
from duplex.session.history.limits import LONGEST_CLIP_S


def call(
    audio_file: Annotated[
        Path | None, typer.Argument(help="WAV, FLAC, MP3 or Ogg. Without one, the microphone.")
    ] = None,
    url: Annotated[str, typer.Option(help="The server.")] = "ws://127.0.0.1:8998",
    out: Annotated[
        Path | None, typer.Option(help="Where to save a file's reply (reply.wav).")
    ] = None,
    voice_clip: Annotated[
        Path | None, file_option("Speech whose voice the agent takes, if it can clone.")
    ] = None,
    voice_transcript: Annotated[
        str, typer.Option(help="All that the clip says, for a closer clone.", show_default=False)
    ] = "",
    model: Model = None,
    api_key: ApiKey = None,
) -> None:
    """Speak to a server, and print both sides and the latency."""
    with explained():
        if voice_transcript and not voice_clip:
            raise CallError("--voice-transcript is what a clip says; give --voice-clip as well")
        if audio_file:
            out = out or Path("reply.wav")
            _call_with_file(url, api_key, model, audio_file, voice_clip, voice_transcript, out)
        elif out:
            raise CallError("--out saves the reply to a file; name the file to speak as well")
        else:
            clip = to_pcm16(_read_clip(voice_clip)) if voice_clip else None
            with suppress(KeyboardInterrupt):
                uvloop.run(talk(url, api_key, _show, clip, model, voice_transcript))


def _read_clip(path: Path) -> Samples:
    samples = read_audio(path, file_call.RATE_HZ)
    if len(samples) > LONGEST_CLIP_S * file_call.RATE_HZ:
        raise AudioFileError(f"{path} is longer than the {LONGEST_CLIP_S} s of a voice's clip")
    return samples


def _call_with_file(
    url: str,
    api_key: str | None,
    model: str | None,
    audio_file: Path,
    voice_clip: Path | None,
    voice_transcript: str,
    out: Path,
) -> None:
    samples = read_audio(audio_file, file_call.RATE_HZ)
    clip = _read_clip(voice_clip) if voice_clip else None
    for source in filter(None, (audio_file, voice_clip)):
        if out.exists() and out.samefile(source):
            raise AudioFileError(f"the reply would overwrite {source}: choose another --out")
    exchange = uvloop.run(file_call.call(url, api_key, samples, clip, model, voice_transcript))
    if exchange.heard:
        _show("You", " ".join(exchange.heard))
    _show("Agent", exchange.answer + " [still talking]" * exchange.cut_short)
    if exchange.hung_up:
        _show("Ended", HUNG_UP)
    if exchange.dropped_ms:
        _show("Lag", lag_note(exchange.dropped_ms))
    if exchange.latency_s is not None:
        _show("Latency", f"{exchange.latency_s * 1000:.0f} ms, end of speech to first audio")
    write_wav(out, from_pcm16(exchange.pcm), file_call.RATE_HZ)
    _show("Saved", str(out))


def _show(label: str, text: str) -> None:
    typer.echo(f"{label + ':':9}{printable(text)}")
