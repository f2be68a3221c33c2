import numpy as np
import pytest

from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.audio.libopus import Encoder
from duplex.gateway.transport.webrtc.jitter import JitterBuffer
from tests.support import tones

pytestmark = pytest.mark.slow
FRAME_BYTES = 960


@pytest.fixture(scope="module")
def packets():
    encoder = Encoder()
    return [encoder.encode(to_pcm16(each)) for each in tones.speak("one two").reshape(-1, 480)]


def arrive(buffer, packets, order, start_s=0.0):
    """Both counters wrap around on the way. Return what each arrival gave."""
    return [
        buffer.push((65530 + n) % 2**16, (960 * (n - 9)) % 2**32, packets[n], start_s + 0.02 * step)
        for step, n in enumerate(order)
    ]


def test_a_packet_that_comes_in_order_is_not_held(packets):
    given = arrive(JitterBuffer(), packets, range(25))
    assert {len(pcm) for pcm in given} == {FRAME_BYTES}
    assert tones.hear(from_pcm16(b"".join(given))) == "one two"


def test_swapped_and_repeated_packets_give_the_same_audio(packets):
    buffer, order = JitterBuffer(), [0, 1, 2, 3, 4, 6, 5, 5, 7, 2, 9, 8, *range(10, 25)]
    in_order = arrive(JitterBuffer(), packets, range(25))
    assert b"".join(arrive(buffer, packets, order)) == b"".join(in_order)
    assert buffer.lost == 0


def test_a_lost_packet_is_concealed_and_holds_up_only_the_next_two(packets):
    buffer = JitterBuffer()
    given = arrive(buffer, packets, [n for n in range(25) if n != 7])
    assert [len(pcm) // FRAME_BYTES for pcm in given[6:11]] == [1, 0, 0, 4, 1]
    assert np.std(from_pcm16(given[9][:FRAME_BYTES])) > 0.1
    assert (buffer.received, buffer.lost) == (24, 1)


def test_the_packet_after_a_loss_is_released_even_if_it_is_the_last(packets):
    buffer = JitterBuffer()
    arrive(buffer, packets, [0, 2])
    assert len(buffer.advance(0.06)) == 2 * FRAME_BYTES


def test_time_goes_on_when_packets_stop_and_is_not_counted_twice(packets):
    buffer = JitterBuffer()
    assert buffer.advance(5) == b""
    arrive(buffer, packets, [0])
    assert buffer.advance(0.1) == b""
    assert buffer.advance(0.4) == bytes(20 * FRAME_BYTES)
    arrive(buffer, packets, [21], start_s=0.42)
    assert len(buffer.advance(0.46)) == FRAME_BYTES


def test_packets_that_a_stall_has_delayed_are_all_kept(packets):
    buffer = JitterBuffer()
    arrive(buffer, packets, [0])
    buffer.advance(0.3)
    assert len(b"".join(arrive(buffer, packets, range(1, 25), 0.3))) == 24 * FRAME_BYTES


def test_a_flood_of_long_gaps_or_of_nonsense_gives_a_bounded_amount(packets):
    buffer = JitterBuffer()
    pcm = b"".join(
        buffer.push(n, n << 20, (packets[0], b"", b"\xff")[n % 3], 0) for n in range(999)
    )
    assert len(pcm) <= 12 * 50 * FRAME_BYTES
