import io
import struct

import numpy as np
import pytest
import soundfile
import sphn
from hypothesis import given
from hypothesis import strategies as st

from duplex.audio.formats import to_pcm16
from duplex.audio.ogg import OpusError, OpusReader, OpusWriter
from tests.support import tones
from tests.support.turnless_callers import ogg_page

SAID = tones.speak("one two three four", word_ms=240)
STREAM = OpusWriter().write(to_pcm16(SAID))


def read(*pieces):
    reader = OpusReader()
    return [samples for piece in pieces for samples in reader.read(piece)]


@pytest.mark.parametrize("size", [1, 28, 500, len(STREAM)])
def test_a_stream_cut_anywhere_gives_what_sphn_gives_for_the_whole(size):
    heard = np.concatenate(read(*(STREAM[at : at + size] for at in range(0, len(STREAM), size))))
    assert np.array_equal(heard, sphn.OpusStreamReader(24000).append_bytes(STREAM))
    assert len(heard) == len(SAID)
    assert tones.hear(heard) == "one two three four"


def test_the_writer_takes_pieces_of_any_size():
    writer = OpusWriter()
    assert b"".join(writer.write(to_pcm16(piece)) for piece in np.array_split(SAID, 37)) == STREAM


def test_the_stream_is_a_file_to_a_reader_that_checks_its_pages():
    heard, rate_hz = soundfile.read(io.BytesIO(STREAM), dtype="float32")
    assert len(heard) / rate_hz == pytest.approx(len(SAID) / 24000 - 0.08)
    assert tones.hear(heard, rate_hz) == "one two three four"


def test_a_long_stereo_file_from_another_encoder_is_read_a_packet_at_a_time():
    file, said = io.BytesIO(), tones.speak(tones.COUNTING, 48000, word_ms=300)
    soundfile.write(file, np.stack([said, said], 1), 48000, format="OGG", subtype="OPUS")
    packets = read(file.getvalue())
    assert max(map(len, packets)) <= 2880
    assert tones.hear(np.concatenate(packets)) == tones.COUNTING


def test_a_stream_may_end_with_an_empty_packet():
    assert len(read(STREAM, ogg_page([b""], flags=4))) == len(read(STREAM))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"RIFF", "not an Ogg stream"),
        (STREAM + b"\0", "not an Ogg stream"),
        (ogg_page([b"\1vorbis"], flags=2), "other than Opus"),
        (ogg_page([struct.pack("8sBB", b"OpusHead", 1, 6)], flags=2), "one or two channels"),
        (ogg_page([b""]), "empty"),
        (ogg_page([b"\3\xff"]), "cannot be decoded"),
        ((ogg_page([])[:-1] + b"\xc8" + b"\xff" * 200 * 256) * 2, "may have 64770 bytes"),
    ],
    ids=["wav", "lost place", "vorbis", "surround", "empty", "bad packet", "endless packet"],
)
def test_a_broken_stream_says_what_is_wrong(data, cause):
    with pytest.raises(OpusError, match=cause):
        read(data)


@given(st.lists(st.binary(max_size=300), max_size=5))
def test_any_packets_give_a_little_finite_audio_or_a_refusal(packets):
    try:
        heard = read(ogg_page(packets))
    except OpusError:
        return
    assert all(len(samples) <= 2880 and np.isfinite(samples).all() for samples in heard)
