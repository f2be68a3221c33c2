"""The config's greetings are voiced as the server starts."""

import os
import signal

from duplex import load_config
from duplex.pipeline.host import pipeline
from duplex.session.languages.stock_phrases import cached_greetings
from duplex.stage.payloads import Say, Voice
from tests.support import tones
from tests.support.caller import calling
from tests.support.scripted import speech
from tests.support.serving import SCRIPTED, serving


async def test_the_greeting_needs_no_synthesiser():
    with serving(*SCRIPTED, "--set", 'session.greeting="hello ada"') as server:
        async with calling(server.address) as caller:
            os.kill(pid := server.pid_of("tts"), signal.SIGSTOP)
            try:
                assert tones.hear((await caller.response())["audio"]) == "hello ada"
            finally:
                os.kill(pid, signal.SIGCONT)


def test_only_greetings_that_are_short_and_the_same_in_every_call_are_cached():
    agents = {
        "fixed": {"greeting": "hello", "speed": 1.5},
        "personal": {"greeting": "hello {{caller}}"},
        "long": {"greeting": "hello " * 100},
        "mute": {"greeting": "red", "speak": False},
    }
    config = load_config(SCRIPTED[1], {"agents": agents})
    assert [(say.text, say.voice.speed) for say in cached_greetings(config)] == [("hello", 1.5)]


async def test_the_cache_is_bounded_and_knows_a_voice_by_any_name_that_means_it(monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_CACHED_BYTES", len(speech("red").pcm))
    says = [Say("red", Voice()), Say("one", Voice())]
    async with pipeline.run_pipeline(load_config(SCRIPTED[1]), says) as running:
        client = running.client
        assert list(client.cached) == says[:1]
        monkeypatch.setattr(client, "_voices", {"ada": "en", "bea": "en"})
        names = [client.as_voiced(Say("red", Voice(name))).voice.name for name in ("alloy", "bea")]
        assert names == ["ada", "bea"]
