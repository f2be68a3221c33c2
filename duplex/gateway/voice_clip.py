"""A voice given as an audio file, as the JSON protocols allow."""

from duplex.audio.files import AudioFileError, decode_audio
from duplex.audio.formats import to_pcm16
from duplex.pipeline.payloads import CLIP_RATE_HZ
from duplex.session.events import CloneVoice, RefusedError
from duplex.session.voice_clip import LONGEST_CLIP_S


def clone_command(data: bytes) -> CloneVoice:
    """Raises `RefusedError`."""
    try:
        samples = decode_audio(data, "the voice's clip", CLIP_RATE_HZ, most_s=LONGEST_CLIP_S)
    except AudioFileError as error:
        raise RefusedError("invalid_value", str(error)) from None
    return CloneVoice(to_pcm16(samples), CLIP_RATE_HZ)
