"""The speech that a session's voice is cloned from."""

from duplex.audio.formats import from_pcm16, is_louder, to_pcm16
from duplex.audio.resample import resample
from duplex.pipeline.config import Abilities
from duplex.pipeline.payloads import CLIP_RATE_HZ
from duplex.session.events import CloneVoice, RefusedError

LONGEST_CLIP_S = 30
_SHORTEST_CLIP_S = 1
_SILENT_DBFS = -60


def checked_clip(command: CloneVoice, abilities: Abilities) -> bytes:
    """The clip at the stages' rate. Raises `RefusedError`."""
    if not abilities.clones:
        raise RefusedError("unsupported_parameter", "these models cannot clone a voice")
    pcm, seconds = command.audio, len(command.audio) / 2 / command.rate_hz
    if len(pcm) % 2:
        raise RefusedError("invalid_value", "a voice's clip must be whole 16-bit samples")
    if not _SHORTEST_CLIP_S <= seconds <= LONGEST_CLIP_S:
        raise RefusedError(
            "invalid_value",
            f"a voice's clip must last {_SHORTEST_CLIP_S} to {LONGEST_CLIP_S} s, not {seconds:.1f}",
        )
    if not is_louder(pcm, _SILENT_DBFS):
        raise RefusedError("invalid_value", "the voice's clip is silent")
    return to_pcm16(resample(from_pcm16(pcm), command.rate_hz, CLIP_RATE_HZ))
