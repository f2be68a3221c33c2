import pytest

from duplex.audio.files import read_audio, write_wav
from tests import tones
from tests.serving import SCRIPTED, duplex, serving


@pytest.fixture(scope="module")
def url():
    with serving(*SCRIPTED) as server:
        yield f"http://{server.address}"


def test_call_prints_both_sides_and_the_latency_and_saves_the_reply(url, tmp_path):
    write_wav(tmp_path / "in.wav", tones.speak("red green", 44100), 44100)
    result = duplex("call", "in.wav", "--url", url, cwd=tmp_path)
    heard, answer, latency, _ = result.stdout.splitlines()
    assert (heard, answer) == ("You:     red green", "Agent:   you said red green")
    assert int(latency.split()[1]) >= 450  # it includes the silence that ends the turn
    assert tones.hear(read_audio(tmp_path / "reply.wav", 24000)) == "you said red green"


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (tones.silence(200), (), "heard no speech"),
        (tones.speak("crash"), (), "as asked"),
        (tones.speak("red"), ("--out", "in.wav"), "would overwrite"),
        (tones.speak("red"), ("--url", "ws://127.0.0.1:1"), "is `duplex serve` running"),
    ],
)
def test_a_call_that_fails_says_why_in_one_line(url, tmp_path, samples, options, message):
    write_wav(tmp_path / "in.wav", samples, 24000)
    result = duplex("call", "in.wav", "--url", url, *options, cwd=tmp_path)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert message in line


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ("--set", "stages.llm.thread=2"),
            'stages.llm.thread: unknown key; did you mean "threads"?',
        ),
        (("--llm-url", "http://127.0.0.1:1/v1"), "--llm-url needs --llm"),
        (("--llm-url", "localhost:8000", "--llm", "m"), "stages.llm: url must look like"),
    ],
)
def test_serve_refuses_a_bad_config_in_one_line(options, message):
    result = duplex("serve", *options)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert message in line
