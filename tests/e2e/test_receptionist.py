"""The receptionist's tutorial, built from its page and phoned through the stand-in for Twilio.

The detector, the recogniser and the voice are the real ones. The caller is synthesised.
"""

import asyncio
import itertools
import json
import operator
import re
import runpy

import pytest

import duplex
from tests.e2e import receptionist_model
from tests.stages.endpoint.mock import listening, serving_beside
from tests.support import speech, twilio
from tests.support.serving import ROOT, hosting
from tests.support.serving import duplex as command

EXAMPLE = ROOT / "examples/receptionist"
PAGE = (ROOT / "docs/guide/receptionist.md").read_text()
STEPS = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
[INSTRUCTIONS] = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
TURNS = [
    ("Is this the dentist?", "Of course."),
    ("When are you open?", "From nine to five."),
    ("Where can I find you?", "On Elm Street."),
    ("Can I park my car?", "Behind the building."),
    ("Do you take new patients?", "Of course."),
    ("How much is a cleaning?", "Let me check. A cleaning is $85.50."),
    ("Can I pay by card?", "Of course."),
    ("Do you take insurance?", "Of course."),
    ("Can I make an appointment?", "Of course."),
    ("What is free on Tuesday?", "I have 10:30 am."),
    ("Is that in the morning?", "Of course."),
    ("Can I give you my name?", "Of course."),
    ("It is spelled K, I, R, B, Y.", "Thank you, Kirby."),
    ("Do you want my telephone number?", "Of course."),
    ("My number is four one five, six two eight, nine three seven one.", "That is 415-628-9371."),
    ("Could you book it for me?", "One moment. Booked for Tuesday at 10:30 am."),
    ("Will you send a reminder?", "Of course."),
    ("Can I bring a friend?", "Of course."),
    ("Should I arrive early?", "Of course."),
    ("Is there an elevator?", "Of course."),
    ("Can I eat before the visit?", "Of course."),
    ("Can I change the time later?", "Of course."),
    ("Where was the clinic again?", "On Elm Street."),
    ("Do you need anything else?", "Of course."),
    ("Thank you and goodbye.", "Thank you for calling. Goodbye."),
]


def write(folder, steps, service="127.0.0.1:9000"):
    (folder / "clinic.md").write_text(INSTRUCTIONS)
    (folder / "clinic.toml").write_text("\n".join(steps).replace("127.0.0.1:9000", service))
    return folder / "clinic.toml"


def test_each_step_of_the_tutorial_loads_and_the_last_is_the_example(tmp_path):
    for count in range(1, len(STEPS) + 1):
        assert duplex.load_config(write(tmp_path, STEPS[:count])).agents["clinic"].hang_up
    for name in ("clinic.md", "clinic.toml"):
        assert (tmp_path / name).read_text() == (EXAMPLE / name).read_text()


def played(server):
    """Count the responses that have been played. On a slow machine, a silence would not tell."""
    return sum(line.get("status") == "completed" for line in server.log)


async def phone(server):
    """Hold the call, and return the audio of each turn's answer."""
    said = [await asyncio.to_thread(speech.synthesise, text, twilio.RATE_HZ) for text, _ in TURNS]
    answers, responses = [], 1
    async with twilio.phoning(server.address, "clinic") as call:
        await call.until(lambda: played(server) == 1)
        await call.reply()
        for samples, (text, _) in zip(said, TURNS, strict=True):
            start = len(call.heard)
            call.say(samples)
            responses += 2 if re.search("How much|free|book", text) else 1
            await call.until(lambda due=responses: call.ending or played(server) >= due)
            await call.reply()
            answers.append(call.heard[start:])
        assert await call.ended() == "hung_up"
    return answers


@pytest.mark.slow
async def test_a_whole_call_ends_in_a_booking_and_a_report_that_is_right(tmp_path, monkeypatch):
    monkeypatch.setenv("DUPLEX_REPORT_SECRET", "a secret of the clinic's")
    monkeypatch.setenv("TWILIO_AUTH_TOKEN", twilio.AUTH_TOKEN)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    service = runpy.run_path(str(EXAMPLE / "bookings.py"))
    async with hosting(service["app"]) as at, listening(receptionist_model.answer) as model:
        options = ["--config", write(tmp_path, STEPS, at), "--llm-url", model.url, "--llm", "m"]
        # On a slow machine the holding phrase would come into the transcript.
        options += ["--record", tmp_path / "recordings", "--set", 'session.holding_phrase=""']
        async with serving_beside("--set=server.seed=1", *map(str, options)) as server:
            answers = await phone(server)
            async with asyncio.timeout(60):
                while not (files := list(tmp_path.glob("calls/*.json"))):
                    await asyncio.sleep(0.1)
    report = json.loads(files[0].read_text())

    visit = {"day": "Tuesday", "time": "10:30 am", "name": "Kirby", "phone": "415-628-9371"}
    assert service["diary"] == {("Tuesday", "10:30 am"): visit}
    assert "$85.50" in speech.transcribe(answers[5], twilio.RATE_HZ)
    assert f"ringing from {twilio.CALLER}." in model.bodies[-2]["messages"][0]["content"]

    assert (report["agent"], report["ended"]) == ("clinic", "agent_hung_up")
    assert report["values"]["caller"] == twilio.CALLER
    assert report["fields"] == {"name": "Kirby", "booked": True}
    calls = [(each["name"], each["arguments"], each["status"]) for each in report["tool_calls"]]
    assert calls == [
        ("prices", {}, "completed"),
        ("free_times", {"day": "Tuesday"}, "completed"),
        ("book", visit, "completed"),
        ("hang_up", {}, "completed"),
    ]
    # The agent may begin in a pause of the caller's, and then gives way.
    whole = (line for line in report["transcript"] if not line["interrupted"])
    runs = itertools.groupby(whole, operator.itemgetter("role"))
    greeting, *lines = (" ".join(each["text"] for each in run) for _, run in runs)
    assert greeting == "Elm Dental, how can I help?"
    questions, replies = zip(*TURNS, strict=True)
    assert tuple(lines[1::2]) == replies
    assert speech.word_error_rate(questions, lines[::2]) < 0.1
    assert len(report["timings"]["waits"]) >= len(TURNS)

    [recording] = (tmp_path / "recordings").glob("*.mcap")
    assert json.loads(command("replay", recording, "--json").stdout) == report
    assert command("replay", recording, "--check").returncode == 0
