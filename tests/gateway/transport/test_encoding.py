"""A track's audio is encoded ahead on a thread, and its packets show no sign of that."""

import threading

import pytest

from duplex.audio.formats import to_pcm16
from duplex.audio.libopus import SILENCE, Encoder
from duplex.gateway.transport.webrtc.encoding import AheadEncoder
from tests.support import tones

SAID = to_pcm16(tones.speak("one two three four", word_ms=240))
FRAMES = [SAID[at : at + 960] for at in range(0, len(SAID), 960)]


def played(encoder, frames, lead=14, stop=None):
    packets = []
    for number, frame in enumerate(frames[:stop], 1):
        packets.append(encoder.encode(frame))
        encoder.foresee(b"".join(frames[number : number + lead]) + b"part of a frame")
    return packets


def plainly(frames):
    return [*map(Encoder().encode, frames)]


@pytest.mark.parametrize("lead", [0, 1, 3, 14, 100])
def test_the_packets_are_those_of_a_plain_encoder_whatever_the_lead(lead):
    encoder = AheadEncoder()
    packets = [*played(encoder, FRAMES, lead), encoder.encode(None), encoder.encode(None)]
    assert packets == [*plainly([*FRAMES, bytes(960)]), SILENCE]


def test_only_the_first_frame_is_encoded_on_the_callers_thread(monkeypatch):
    threads = []
    monkeypatch.setattr(Encoder, "encode", lambda *_: threads.append(threading.current_thread()))
    played(AheadEncoder(), FRAMES)
    assert len(threads) == len(FRAMES)
    assert threads.count(threading.current_thread()) == 1


def test_a_pause_is_silent_at_once_and_the_reply_goes_on_from_there():
    encoder = AheadEncoder()
    played(encoder, FRAMES, stop=5)
    for _ in range(2):
        assert encoder.encode(None) == SILENCE
        encoder.foresee(b"".join(FRAMES[5:]))
    assert played(encoder, FRAMES[5:]) == plainly(FRAMES[5:])


def test_nothing_of_a_reply_that_was_cut_is_sent_in_the_next():
    encoder = AheadEncoder()
    played(encoder, FRAMES, stop=5)
    assert played(encoder, FRAMES[26:]) == plainly(FRAMES[26:])
