import asyncio
import contextlib
import subprocess
import sys
import time
import tomllib

import numpy as np
import pytest
import structlog
from typer.testing import CliRunner

from duplex import CallError
from duplex.audio.files import read_audio, write_wav
from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.cli import app
from duplex.client import file_call
from duplex.client.microphone import talk
from tests.support import scripted, tones
from tests.support.serving import ROOT, SCRIPTED, SCRIPTED_LEAD, duplex, serving, until
from tests.support.unruly_lead import UNRULY


@pytest.fixture(scope="module")
def url():
    with serving(*SCRIPTED) as server:
        yield f"http://{server.address}"


@pytest.fixture(scope="module")
def led_url():
    with serving(*UNRULY) as server:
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
        (tones.speak("crash"), (), "stage llm raised an error"),
        (tones.speak("red"), ("--out", "in.wav"), "would overwrite"),
        (tones.speak("one two three four"), ("--voice-clip", "in.wav"), "cannot clone"),
        (tones.speak("red"), ("--voice-transcript", "Red."), "give --voice-clip"),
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
        ((*SCRIPTED_LEAD, "--llm", "m"), "has no such stage: its one model listens and speaks"),
        (("--llm-url", "localhost:8000", "--llm", "m"), "stages.llm: url must look like"),
    ],
)
def test_serve_refuses_a_bad_config_in_one_line(options, message):
    result = duplex("serve", *options)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert message in line


@pytest.mark.slow
def test_call_keeps_all_that_a_leading_model_says_in_a_cloned_voice(led_url, tmp_path):
    write_wav(tmp_path / "in.wav", np.append(tones.silence(1500), tones.speak("hello")), 24000)
    write_wav(tmp_path / "ada.wav", tones.speak("my name is ada"), 24000)
    result = duplex("call", "in.wav", "--url", led_url, "--voice-clip", "ada.wav", cwd=tmp_path)
    said = "my name is ada you said hello"
    assert result.stdout.splitlines()[0] == f"Agent:   {said}"
    assert "Latency" in result.stdout
    assert tones.hear(read_audio(tmp_path / "reply.wav", 24000)) == said


@pytest.mark.slow
async def test_a_call_ends_with_a_model_that_never_stops_or_never_begins(led_url, monkeypatch):
    monkeypatch.setattr(file_call, "_BEGINS_WITHIN_S", 2)
    monkeypatch.setattr(file_call, "_ENDS_WITHIN_S", 2)
    samples = np.concatenate([tones.speak("please"), tones.silence(1000), tones.speak("stop")])
    endless, mute = await asyncio.gather(
        file_call.call(led_url, None, samples),
        file_call.call(led_url, None, tones.silence(100)),
        return_exceptions=True,
    )
    assert endless.answer.startswith("you said please one")
    assert (endless.cut_short, endless.latency_s) == (True, None)
    assert isinstance(mute, CallError)
    assert "said nothing" in str(mute)


class SoundCard:
    """Stands in for `sounddevice`, with a microphone that says one word."""

    PortAudioError = ZeroDivisionError
    read_available = 0

    def __init__(self, word="blue"):
        self.unread, self.played = to_pcm16(tones.speak(word)), b""
        self.RawStream = lambda *_, **__: contextlib.nullcontext(self)

    def read(self, frames):
        time.sleep(frames / 24000)
        pcm, self.unread = self.unread[: 2 * frames], self.unread[2 * frames :]
        return pcm.ljust(2 * frames, b"\0"), False

    def write(self, pcm):
        self.played += pcm


async def test_with_no_file_the_call_uses_the_microphone_and_the_speaker(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "sounddevice", card := SoundCard())
    lines = asyncio.Queue()
    talking = asyncio.create_task(talk(url, None, lambda *line: lines.put_nowait(line)))
    shown = dict([await asyncio.wait_for(lines.get(), 30) for _ in range(4)])
    # The server ends a reply by its own clock, and the speaker may be behind that.
    await until(lambda: tones.hear(from_pcm16(card.played)) == "you said blue")
    talking.cancel()
    await asyncio.wait([talking])
    assert (shown["You"], shown["Agent"]) == ("blue", "you said blue")
    assert tones.hear(from_pcm16(card.played)) == "you said blue"


@pytest.mark.slow
async def test_the_words_of_a_model_that_never_stops_are_shown_as_they_come(led_url, monkeypatch):
    monkeypatch.setitem(sys.modules, "sounddevice", SoundCard("please"))
    monkeypatch.setattr("duplex.client.microphone._LINE_CHARS", 7)
    lines = asyncio.Queue()
    talking = asyncio.create_task(talk(led_url, None, lambda *line: lines.put_nowait(line)))
    shown = [await asyncio.wait_for(lines.get(), 30) for _ in range(3)]
    talking.cancel()
    await asyncio.wait([talking])
    assert shown[1:] == [("Agent", "you said"), ("Agent", "please")]


def test_the_version_is_that_of_the_package():
    stated = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, ["--version"]).stdout == f"duplex {stated}\n"


class Chatty(scripted.Vad):
    def __init__(self, config):
        structlog.get_logger().info("a detail")
        structlog.get_logger().warning("a worry")


def test_the_log_level_holds_in_the_server_and_in_its_stages():
    chatty = ["--set", "stages.vad.kind=tests.cli.test_cli:Chatty"]
    chatty += [f"--set=stages.{name}.process=one" for name in ("vad", "asr", "llm", "tts")]
    with serving(*SCRIPTED, *chatty, "--log-level", "WARNING") as server:
        assert [line["event"] for line in server.log] == ["a worry"]


def test_the_server_imports_no_model_library_and_no_other_command():
    check = (
        "import sys, typer, duplex.cli; typer.main.get_command(duplex.cli.app).commands['serve'];"
        "duplex.create_app(duplex.load_config()); print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    unneeded = {"torch", "transformers", "onnx", "onnxruntime", "ctranslate2", "duplex.load"}
    assert not unneeded.intersection(imported)
