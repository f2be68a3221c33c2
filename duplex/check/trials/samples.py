"""A stage with no sample jobs of its own is given what a session would send it."""

from collections.abc import Sequence

import numpy as np

from duplex.audio.files import read_audio
from duplex.audio.formats import to_pcm16
from duplex.load.questions import BUNDLED, Question, bundled_texts
from duplex.stage import payloads
from duplex.stage.checking import Sample
from duplex.stage.contract import Stage
from duplex.stage.payloads import LISTEN_RATE_HZ, Message, Payload, Voice

EXCHANGE_S = 10
"""A caller who takes turns is taken to ask a question, and hear its answer, this often."""
_STREAM_S, _FRAME_MS, _REPLY_TOKENS = 8, 20, 32


def question(row: int, rate_hz: int) -> Question:
    texts = [*bundled_texts().items()]
    name, text = texts[row % len(texts)]
    return Question(text, read_audio(BUNDLED / f"{name}.ogg", rate_hz), rate_hz)


def from_session(kind: type[Stage], instructions: str, row: int) -> Sample | None:
    """Return None for a stage that takes nothing which a session sends."""
    if kind.lead and payloads.Sound in kind.takes:
        sounds = [payloads.Sound(pcm) for pcm in _stream(row, kind.lead.rate_hz, kind.lead.tick_ms)]
        call_s = len(sounds) * kind.lead.tick_ms / 1000
        return Sample(sounds, call_s, [payloads.Briefing(instructions)], ends=False)
    if payloads.Audio in kind.takes:
        frames = _stream(row, LISTEN_RATE_HZ, _FRAME_MS)
        return Sample([*map(payloads.Audio, frames)], _STREAM_S, ends=False)
    asked = question(row, LISTEN_RATE_HZ)
    pcm = to_pcm16(asked.samples)
    system = [Message("system", instructions)] if instructions else []
    turn = Message("user", "", pcm=pcm) if kind.hears else Message("user", asked.text)
    choices: Sequence[Payload] = (
        payloads.Utterance(pcm),
        payloads.Pause(pcm),
        payloads.Prompt([*system, turn], Voice(), _REPLY_TOKENS),
        payloads.Say(f"{asked.text} That is a good question, and here is the answer.", Voice()),
    )
    return next((Sample([each], EXCHANGE_S) for each in choices if type(each) in kind.takes), None)


def _stream(row: int, rate_hz: int, tick_ms: int) -> list[bytes]:
    """A question and then silence, in whole ticks."""
    size = rate_hz * tick_ms // 1000
    ticks = max(1, _STREAM_S * 1000 // tick_ms)
    sound = np.pad(question(row, rate_hz).samples, (0, ticks * size))[: ticks * size]
    return [to_pcm16(tick) for tick in sound.reshape(ticks, size)]
