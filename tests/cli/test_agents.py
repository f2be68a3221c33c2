"""The commands and the client, with the agents of a real server. Their calls run side by side."""

import asyncio
import json
import sys

import pytest
import pytest_asyncio

import duplex
from duplex import CallError, events
from duplex.audio.files import write_wav
from duplex.cli import load_script
from duplex.client import file_call
from duplex.client.microphone import talk
from duplex.load.questions import Question
from duplex.load.run import run
from duplex.load.scenario import LoadError, Scenario
from tests.cli.test_cli import SoundCard
from tests.support import serving, tones

pytestmark = pytest.mark.asyncio(loop_scope="module")

BOOK = {"name": "book", "parameters": {"type": "object", "required": ["day"]}}
AGENTS = {
    "locked": {"tools": [BOOK]},
    "open": {"tools": [BOOK], "locked": False, "greeting": "hello"},
    "curt": {"hang_up": True},
}
CALLER = "caller.kind = 'tests.support.scripted:Tts'\n"
BOOKING = "[[turns]]\nsay = 'time'\ntools = [{ name = 'book', arguments = { day = 'red' } }]\n"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def url():
    keys = {"agents": AGENTS}
    config = duplex.load_config(serving.SCRIPTED[1], keys)
    async with serving.hosting(duplex.create_app(config, tools={"book": lambda day: "ten"})) as at:
        yield f"ws://{at}"


async def test_a_script_passes_fails_or_says_what_it_could_not_check(
    url, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(load_script, "configure_logs", lambda _: None)
    write_wav(tmp_path / "blue.wav", tones.speak("blue"), 24000)
    greeted = "greeting.contains = 'hello'\n" + BOOKING + "contains = 'ten'\n"
    scripts = {
        "open": greeted + "[[turns]]\naudio = 'blue.wav'\ncontains = 'Blue'\ntools = []",
        "locked": BOOKING,
        "curt": "[[turns]]\nsay = 'time'\n[[turns]]\nsay = 'red'",
    }

    async def play(agent):
        (path := tmp_path / f"{agent}.toml").write_text(CALLER + scripts[agent])
        saved = path.with_suffix(".json")
        return await asyncio.to_thread(
            load_script.run_script, path, url, None, agent, saved, g711=agent == "open"
        )

    statuses = await asyncio.gather(*map(play, scripts))
    shown = capsys.readouterr().out
    assert statuses == [0, 2, 1], shown
    assert "The script passed, in 2 turns." in shown
    assert "--set agents.locked.locked=false" in shown
    assert "hangs_up: the agent hung up, which was not expected" in shown
    assert "The script failed in turn 1. 1 more turn could not be played." in shown
    turns = json.loads((tmp_path / "open.json").read_text())["turns"]
    assert [(turn["heard"], turn["reply"]) for turn in turns] == [
        ("", "hello"),
        ("time", "you said ten"),
        ("blue", "you said blue"),
    ]


async def test_every_client_ends_cleanly_when_the_agent_hangs_up(url, monkeypatch):
    async def converse():
        async with duplex.connect(url, model="curt") as call:
            await call.send_text("time")
            received = [event async for event in call]
            await call.send_audio(bytes(960))
            return received[-1]

    monkeypatch.setitem(sys.modules, "sounddevice", SoundCard("time"))
    shown, question = [], Question("time", tones.speak("time"), 24000)
    loads = [
        Scenario(url=url + route, model="curt", callers=1, seconds=2, interrupt_rate=0)
        for route in ("", "/v1/duplex")
    ]
    async with asyncio.timeout(60):
        last, exchange, _, *results = await asyncio.gather(
            converse(),
            file_call.call(url, None, tones.speak("time"), model="curt"),
            talk(url, None, lambda *line: shown.append(line), model="curt"),
            *(run(scenario, [question]) for scenario in loads),
        )
    assert (type(last), last.reason) == (events.Ended, "hung_up")
    assert (exchange.heard, exchange.hung_up) == (["time"], True)
    assert shown[-1] == ("Ended", "the agent hung up")
    for result in results:
        assert ([turn.outcome for turn in result.turns], result.incidents) == (["heard"], [])


async def test_a_model_that_names_no_agent_is_an_error_on_either_route(url):
    with pytest.raises(CallError, match='did not open the agent "cort"'):
        await file_call.call(url, None, tones.speak("red"), model="cort")
    question = Question("red", tones.speak("red"), 24000)
    for route in ("", "/v1/duplex"):
        with pytest.raises(LoadError, match=r"agent .cort."):
            await run(Scenario(url=url + route, model="cort", callers=1), [question])
