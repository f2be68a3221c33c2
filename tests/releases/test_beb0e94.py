"""Whatever follows the docs of release beb0e94 works unchanged.

The folder `beb0e94` must never be edited. Its configs and examples are copied from that release,
`values.json` and `exports.json` are what that release made of them and exported, and `call.mcap`
is a call that it recorded on the scripted stages.
"""

import ast
import json
import re
import runpy
import shutil
import tomllib
from pathlib import Path

import msgspec
import pytest
import soundfile

import duplex
from duplex.recording.reader import read_recording
from duplex.recording.replay.what_if import what_if
from duplex.recording.views.timeline import timeline_of
from tests.recording.recorded import replay
from tests.support import tones
from tests.support.caller import calling, words_of
from tests.support.serving import SCRIPTED, hosting, serving

RELEASE = Path(__file__).with_name("beb0e94")
CALL = RELEASE / "call.mcap"
VALUES = json.loads((RELEASE / "values.json").read_text())
# The defaults of these now follow from the language or the model. `cpu` has the old defaults.
NOW_AUTOMATIC = {
    "turns.interruption_hint",
    "turns.stop_words",
    "turns.backchannels",
    "turns.dangling_words",
    "stages.asr.min_window_s",
    "stages.asr.padding_s",
    "stages.llm.context_tokens",
}


def flattened(value, path=()):
    if not isinstance(value, dict):
        return {".".join(path): value}
    return {k: v for name in value for k, v in flattened(value[name], (*path, name)).items()}


@pytest.mark.parametrize("name", VALUES)
def test_a_config_loads_with_the_same_values(name, tmp_path):
    duplex.load_config(RELEASE / "configs" / f"{name}.toml")
    # Today's bundled configs have other models, so the copies extend those of the release.
    for path in (RELEASE / "configs").iterdir():
        text = re.sub(r'(?m)^extends = "(.+?)"', r'extends = "\1.toml"', path.read_text())
        (tmp_path / path.name).write_text(text)
    config = duplex.load_config(tmp_path / f"{name}.toml")
    now, then = flattened(json.loads(msgspec.json.encode(config))), flattened(VALUES[name])
    for key in NOW_AUTOMATIC & then.keys():
        if now[key] is None:
            now[key] = flattened(VALUES["cpu"])[key]
    assert {key: now.get(key, "absent") for key in then} == then


@pytest.mark.parametrize("module", [duplex, duplex.events, duplex.payloads])
def test_every_export_is_there_with_its_fields_in_their_order(module):
    exports = json.loads((RELEASE / "exports.json").read_text())
    for name, fields in exports[module.__name__.rpartition(".")[2]].items():
        now = getattr(getattr(module, name), "__match_args__", ())
        assert list(now[: len(fields)]) == fields, name


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """The examples are in the working folder, with the scripted stages in place of the models."""
    shutil.copytree(RELEASE / "examples", tmp_path, dirs_exist_ok=True)
    config = tmp_path / "parrot.toml"
    config.write_text(config.read_text().replace('"cpu"', '"voice.toml"'))
    (tmp_path / "voice.toml").write_text(f"extends = '{SCRIPTED[1]}'")
    monkeypatch.chdir(tmp_path)
    return tmp_path


async def test_the_stage_is_found_by_its_entry_point_and_answers(examples, monkeypatch):
    project = tomllib.loads((examples / "pyproject.toml").read_text())["project"]
    [(group, kinds)] = project["entry-points"].items()
    (installed := examples / "duplex_parrot-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nparrot = {kinds['parrot']}\n")
    monkeypatch.setenv("PYTHONPATH", str(examples))
    with serving("--config", examples / "parrot.toml") as server:
        async with calling(server.address) as caller:
            caller.microphone.say(tones.speak("ada"))
            assert tones.hear((await caller.response())["audio"]) == "hello ada"


async def test_the_mounted_app_answers_the_python_client_and_a_realtime_client(examples):
    printed = []
    async with hosting(runpy.run_path("service.py")["app"]) as address:
        source = (examples / "client.txt").read_text().replace("127.0.0.1:8998", f"{address}/voice")
        client = compile(source, "client", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        await eval(client, {"print": printed.append})
        async with calling(f"{address}/voice") as caller:
            caller.microphone.say(tones.speak("red"))
            assert words_of(await caller.response()) == "you said red"
    assert printed == ["you said What is the capital of France?"]


def test_the_recording_prints_and_exports_whole(tmp_path):
    output = replay(CALL, "--wav", tmp_path / "a.wav", "--html", tmp_path / "a.html")
    replies = ["one two three", "you said stop", "you said my name is ada"]
    assert re.findall(r"User +(.+)", output) == ["count", "stop", "my name is ada"]
    assert re.findall(r"Agent +(.+)", output) == replies
    assert "Note:" not in output
    left, right = soundfile.read(tmp_path / "a.wav")[0].T
    assert tones.hear(left) == "count stop red my name is ada"
    assert tones.hear(right) == " ".join(replies)
    assert replies[-1] in (tmp_path / "a.html").read_text()


def test_a_what_if_finds_the_recordings_speech_and_replies():
    recording = read_recording(CALL)
    real, (same, _) = timeline_of(recording.steps), what_if(recording, {})
    for one, other in zip(real.entries, same.entries, strict=True):
        assert (other.text, other.doubt) == (one.text, None)
        assert other.start == pytest.approx(one.start, abs=0.01)
    hasty, _ = what_if(recording, {"session.silence_ms": 300})
    turns = [entry.text for entry in hasty.entries if entry.role == "user"]
    assert turns == ["count", "stop", "my name", "is ada"]


def test_the_recording_plays_to_a_live_server():
    with serving(*SCRIPTED) as server:
        output = replay(CALL, "--against", server.address)
    assert "Transcripts: 3 recorded, 3 now, 3 the same" in output
    assert "Replies: 3 recorded, 3 now" in output
