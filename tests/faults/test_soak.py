"""Each of the soak's checks can fail."""

import random

import pytest
from msgspec.structs import replace

from benchmarks.soak import callers
from benchmarks.soak.footprint import footprint, grown
from benchmarks.soak.ledger import CascadeLedger, LedLedger
from benchmarks.soak.servers import CASCADE, check_log
from benchmarks.soak.stages import APOLOGY, HOLDING_PHRASE, answer
from benchmarks.soak.tally import Tally
from duplex import events
from duplex.audio.formats import to_pcm16
from duplex.stage.payloads import Message
from tests.support import tones
from tests.support.caller import calling
from tests.support.serving import serving

DUE = answer([Message("system", "call"), Message("user", "red")])
FORGETFUL = answer([Message("system", "call")])
SOUND = to_pcm16(tones.speak(DUE))
KILLED = "stage llm was killed by signal 9"


def reply(text, pcm=None, status="completed", reason=None, kept=None):
    return [
        events.ResponseStarted("r", "i", True, None),
        events.OutputAdded("r", None, None),
        events.AudioDelta("r", to_pcm16(tones.speak(text)) if pcm is None else pcm),
        events.TextDelta("r", text),
        events.ResponseEnded("r", status, reason, text if kept is None else kept),
    ]


def with_phrase(phrase, stream, sounds_as=None):
    """The response of `stream` begins with a stock phrase."""
    audio = events.AudioDelta("r", to_pcm16(tones.speak(sounds_as or phrase)), filler=True)
    ended = replace(stream[-1], text=f"{phrase} {stream[-1].text}")
    return [*stream[:2], audio, events.TextDelta("r", f"{phrase} "), *stream[2:-1], ended]


def violations_of(ledger_kind, instructions, stream, said=()):
    ledger = ledger_kind(instructions, tally := Tally())
    if said:
        ledger.unheard.append(said)
    for event in stream:
        ledger.note(event)
    ledger.close()
    return set(tally.violations)


@pytest.mark.parametrize(
    ("stream", "violations"),
    [
        (reply(DUE), set()),
        (reply("", b"", "failed", KILLED), set()),
        (with_phrase(HOLDING_PHRASE, reply(DUE)), set()),
        (with_phrase(APOLOGY, reply("", b"", "failed", KILLED)), set()),
        (with_phrase(HOLDING_PHRASE, reply("", b"")), {"lost history"}),
        (with_phrase(HOLDING_PHRASE, reply(DUE), sounds_as="red"), {"foreign audio"}),
        (reply(FORGETFUL), {"lost history"}),
        (reply(DUE, kept=""), {"lost history"}),
        ([*reply(DUE), events.Transcribed("j", "blue", 0)], {"lost history"}),
        (reply(DUE, SOUND[:1000] + b"\0\x70" + SOUND[1002:]), {"foreign audio"}),
        (reply(DUE, SOUND[2:])[:-1], {"foreign audio"}),
        (reply(DUE, SOUND[:-2]), {"lost audio"}),
        ([*reply(DUE), events.AudioDelta("r", SOUND)], {"stale audio"}),
        ([replace(reply(DUE)[0], epoch=1), reply(DUE)[2]], {"stale audio"}),
        (reply("", b"", "failed", "the models gave no output"), {"unexplained failure"}),
        ([events.Rejected("server_error", KILLED)], {"error event"}),
    ],
)
def test_a_doctored_stream_from_the_cascade_is_found_out(stream, violations):
    heard = events.Transcribed("turn", "red", 0)
    assert violations_of(CascadeLedger, "call", [heard, *stream], "red") == violations


@pytest.mark.parametrize(
    ("stream", "violations"),
    [
        ([*reply("", b"", "failed", KILLED), *reply("red"), *reply("you said red")], set()),
        (reply("red"), {"lost history"}),
        ([*reply("", b"", "failed", KILLED), *reply("you said red")], {"lost history"}),
        (reply("you said red", to_pcm16(tones.speak("you said blue"))), {"foreign audio"}),
    ],
)
def test_a_doctored_stream_from_a_leading_model_is_found_out(stream, violations):
    assert violations_of(LedLedger, "red", [*reply("red"), *stream]) == violations


def test_a_response_that_begins_before_its_transcript_answers_that_turn():
    ledger = CascadeLedger("call", tally := Tally())
    ledger.unheard.append("red")
    stream = with_phrase(HOLDING_PHRASE, reply(DUE))
    for event in (*stream[:4], events.Transcribed("turn", "red", 0), *stream[4:]):
        ledger.note(event)
    assert (ledger.latest.turn, ledger.latest.status) == (1, "completed")
    assert not tally.violations


@pytest.mark.parametrize(
    ("kept", "violations"),
    [("red blue", set()), ("red", set()), ("", {"lost history"}), ("red ada", {"lost history"})],
)
def test_a_restored_call_may_lack_only_its_latest_turn(kept, violations):
    ledger = CascadeLedger("call", tally := Tally())
    for word in ("red", "blue"):
        ledger.unheard.append(word)
        ledger.note(events.Transcribed(word, word, 0))
    ledger.check_restored([events.ItemView(word, "user", True, word) for word in kept.split()])
    assert set(tally.violations) == violations


def test_only_an_inflicted_death_may_be_logged_as_an_error():
    death = {"event": "stage died", "level": "error", "cause": KILLED}
    log = [death, death | {"cause": "stage llm exited"}, death | {"event": "session crashed"}]
    check_log(log, tally := Tally())
    assert (tally.counts, tally.violations) == ({"restarts": 1}, {"logged error": 2})


@pytest.mark.slow
async def test_a_stage_that_forgets_and_one_that_leaks_are_found_out():
    kinds = {"llm": "ForgetfulLlm", "vad": "LeakyVad"}
    options = [f"--set=stages.{name}.kind=tests.faults.stages:{kinds[name]}" for name in kinds]
    with serving(*CASCADE, *options) as server:
        early, tally, rng = footprint(server), Tally(), random.Random(1)
        while tally.counts["turns"] < tally.counts["calls"] + 2:
            await callers.CascadeVisit(rng, tally).run(server.address)
        assert set(tally.violations) == {"lost history"}
        for _ in range(10):
            async with calling(server.address) as caller:
                caller.microphone.say(tones.speak("red"))
                await caller.next("input_audio_buffer.speech_started")
        assert {"stages' memory, MB", "stages' descriptors"} <= {*grown(early, footprint(server))}


@pytest.mark.slow
async def test_a_stage_that_never_answers_is_a_hung_session(monkeypatch):
    monkeypatch.setattr(callers, "PATIENCE_S", 3)
    with serving(*CASCADE, "--set=stages.llm.kind=tests.faults.stages:MuteLlm") as server:
        await callers.CascadeVisit(random.Random(1), tally := Tally()).run(server.address)
    assert set(tally.violations) == {"hung session"}
