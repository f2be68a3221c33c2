"""The `openai-speech` stage against an endpoint on loopback that follows a script."""

import asyncio
import io

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from duplex import StageError
from duplex.stage.payloads import Prompt, Say, Voice
from duplex_stages.tts.openai.stage import (
    OpenAISpeechConfig,
    OpenAISpeechStage,
    SpeechFallback,
)
from duplex_stages.tts.spoken.pronouncer import SpokenWord
from duplex_stages.word_times import Timing
from tests.stages.endpoint.mock import HANG, listening, ok, refusal, status
from tests.support.scripted import arriving

PCM = ok("audio/pcm")
SECOND = bytes(range(240)) * 200
ANY_VOICE = Voice()


@pytest.fixture
async def endpoint():
    async with listening(lambda body: [PCM, SECOND]) as endpoint, asyncio.timeout(30):
        yield endpoint


def speak(endpoint, *pieces, voice=ANY_VOICE, **options):
    stage = OpenAISpeechStage(OpenAISpeechConfig(kind="", url=endpoint.url, **options))
    return stage.serve(arriving(*(Say(piece, voice) for piece in pieces)), 0)


async def whole(speaking):
    slices = [each async for each in speaking]
    return b"".join(s.pcm for s in slices), "".join(w.text for s in slices for w in s.words)


async def test_each_clause_is_a_request_with_the_key_and_without_markup(endpoint, monkeypatch):
    monkeypatch.setenv("DUPLEX_TTS_API_KEY", "secret")
    speaking = speak(endpoint, "Hel", "lo. It is **la", "te**", extra_body={"x": 1})
    assert await whole(speaking) == (2 * SECOND, "Hello. It is late")
    head = endpoint.requests[0][0]
    assert head.startswith("post /v1/audio/speech ")
    assert "authorization: bearer secret" in head
    shared = {"model": "tts-1", "voice": "alloy", "response_format": "wav", "x": 1}
    assert endpoint.bodies == [shared | {"input": text} for text in ("Hello.", "It is late")]


@pytest.mark.parametrize(("asked", "sent"), [("bea", "bea"), ("marin", "ada")])
async def test_an_unknown_voice_means_the_default(endpoint, asked, sent):
    await whole(speak(endpoint, "Hi", voice=Voice(asked, 1.5), voices=("ada", "bea")))
    assert (endpoint.bodies[0]["voice"], endpoint.bodies[0]["speed"]) == (sent, 1.5)


async def test_text_with_nothing_to_say_costs_no_request(endpoint):
    assert await whole(speak(endpoint, "🙂 ")) == (b"", "")
    assert not endpoint.requests


async def test_audio_is_passed_on_as_it_comes_in_whole_samples_and_with_every_word(endpoint):
    heard = asyncio.Event()
    endpoint.scripts += [[PCM, SECOND[:101], heard, SECOND[101:200]]]
    speaking = speak(endpoint, "Spoken very fast.")
    first = await anext(speaking)
    assert (first.pcm, [word.text for word in first.words]) == (SECOND[:100], ["Spoken"])
    heard.set()
    assert await whole(speaking) == (SECOND[100:200], " very fast.")


async def test_only_the_next_clause_is_fetched_ahead_and_a_cancel_hangs_up_on_both(endpoint):
    endpoint.improvise = lambda body: [PCM, SECOND, HANG]
    speaking = speak(endpoint, "One. Two. Three. Four.")
    await anext(speaking)
    assert [(await endpoint.asked.get())["input"] for _ in range(2)] == ["One.", "Two."]
    await speaking.aclose()
    assert {(await endpoint.hung_up.get())["input"] for _ in range(2)} == {"One.", "Two."}
    assert len(endpoint.requests) == 2


async def test_a_clause_is_asked_for_again_only_until_its_audio_starts(endpoint):
    broken_off = status(200, "\0" * 2000)[:-1000]
    endpoint.scripts += [[status(503)], [PCM, SECOND], [broken_off]]
    speaking = speak(endpoint, "One. Two.")
    pcm = b""
    while len(pcm) < len(SECOND) + 1000:
        pcm += (await anext(speaking)).pcm
    with pytest.raises(StageError, match=r"connection to the synthesiser failed"):
        await anext(speaking)
    assert [body["input"] for body in endpoint.bodies] == ["One.", "One.", "Two."]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([status(403)], "^the synthesiser answered 403$"),
        ([status(400, "no such voice")], "answered 400$"),
        ([PCM], "sent no audio"),
        ([ok("audio/mpeg"), SECOND], "neither WAV nor raw PCM"),
        ([ok("audio/wav"), b"RIFF", SECOND], "neither WAV nor raw PCM"),
        ([PCM, HANG], "timed out"),
    ],
)
async def test_a_failure_is_explained(endpoint, script, message):
    endpoint.scripts += [script]
    with pytest.raises(StageError, match=message):
        await whole(speak(endpoint, "Hi", retries=0, read_timeout_s=0.5))


def wav(rate_hz, channels=1, subtype="PCM_16"):
    """Return a script that sends one second at a quarter of full scale."""
    file = io.BytesIO()
    soundfile.write(file, np.full((rate_hz, channels), 0.25), rate_hz, subtype, format="WAV")
    return [ok("audio/wav"), file.getvalue(), b"LIST\4\0\0\0INFO"]


@pytest.mark.parametrize("layout", [(22050,), (48000, 2), (16000, 1, "FLOAT")])
async def test_a_wav_is_played_at_its_own_rate_without_its_header(endpoint, layout):
    endpoint.scripts += [wav(*layout)]
    slices = [each async for each in speak(endpoint, "Hi")]
    samples = np.frombuffer(b"".join(each.pcm for each in slices), "<i2")
    assert {each.rate_hz for each in slices} == {len(samples)} == {layout[0]}
    assert np.allclose(samples, 8192, atol=1)


@pytest.mark.parametrize("length", [bytes(4), b"\xff" * 4])
async def test_a_wav_that_is_streamed_with_no_length_is_read_to_its_end(endpoint, length):
    head, file, _ = wav(24000)
    endpoint.scripts += [[head, file[:40], length, SECOND]]
    assert await whole(speak(endpoint, "Hi")) == (SECOND, "Hi")


@pytest.mark.parametrize(("only", "options"), [("wav", {"rate_hz": 24000}), ("pcm", {})])
async def test_the_one_format_that_an_endpoint_has_is_learned_at_start(endpoint, only, options):
    answer, refused = wav(48000) if only == "wav" else [PCM, SECOND], refusal("Not valid.")
    endpoint.improvise = lambda body: answer if body["response_format"] == only else refused
    stage = OpenAISpeechStage(OpenAISpeechConfig(kind="", url=endpoint.url, **options))
    await stage.warm(Prompt([]))
    assert (await whole(stage.serve(arriving(Say("Hi", ANY_VOICE)), 0)))[1] == "Hi"
    assert len(endpoint.requests) == 3


@pytest.mark.parametrize("failure", [refusal("Voice not supported", 422), [status(500)], [PCM]])
async def test_the_default_speaks_for_a_voice_on_which_the_endpoint_raises(endpoint, failure):
    endpoint.improvise = lambda body: failure if body["voice"] == "nova" else [PCM, SECOND]
    pcm, _ = await whole(speak(endpoint, "One. Two. Three.", voice=Voice("nova")))
    assert pcm == 3 * SECOND
    assert [body["voice"] for body in endpoint.bodies[-2:]] == ["alloy", "alloy"]


async def test_a_reply_keeps_its_rate_when_the_fallback_takes_over(endpoint):
    endpoint.scripts += [wav(24000), [status(403)]]
    async with listening(lambda body: wav(16000)) as other:
        fallback = SpeechFallback(url=other.url, voices=("ada",))
        slices = [each async for each in speak(endpoint, "One. Two.", fallback=fallback)]
    assert {each.rate_hz for each in slices} == {24000}
    assert sum(len(each.pcm) for each in slices) == pytest.approx(4 * 24000, abs=200)
    assert other.bodies[0]["voice"] == "ada"


def test_words_share_a_whole_clause_by_their_length():
    clause = [SpokenWord("x", spoken) for spoken in ("abcd", " 1", " abcdefghij")]
    words = Timing(clause, 1).words_in(0, 2000, 2000, complete=True)
    assert [(word.start, word.end) for word in words] == [(0, 400), (400, 900), (900, 2000)]


@given(st.lists(st.integers(1, 3000), min_size=1), st.floats(1, 3000), st.integers(0, 5))
def test_however_wrong_the_estimate_every_word_comes_in_order_within_the_audio(
    sizes, estimate, late
):
    texts = ["One", " two", " 3000", " four."]
    timing, timed, start = Timing([SpokenWord(text, text) for text in texts], estimate), [], 0
    for index, size in enumerate([*sizes, 0]):
        complete = index >= min(late, len(sizes))
        received = sum(sizes) if complete else start + size
        for word in timing.words_in(start, start + size, received, complete=complete):
            assert 0 <= word.start <= size
            timed.append((word.text, start + word.start, start + word.end))
        start += size
    words, starts, ends = map(list, zip(*timed, strict=True))
    assert (words, starts, ends) == (texts, sorted(starts), sorted(ends))
    assert ends[-1] <= sum(sizes)


@pytest.mark.parametrize(("language", "name"), [("de-AT", "bea"), ("fr", "ada"), (None, "ada")])
async def test_the_session_s_language_picks_the_voice_that_is_listed_for_it(
    endpoint, language, name
):
    options = {"voices": ("ada", "bea"), "voice_languages": {"bea": "de"}}
    await whole(speak(endpoint, "Hi", voice=Voice("ada", language=language), **options))
    assert endpoint.bodies[0]["voice"] == name


@pytest.mark.parametrize(
    ("language", "text", "spoken"),
    [("de", "120", "120"), ("en-GB", "Bravo 120", "Bravo one hundred and twenty")],
)
async def test_figures_are_read_in_the_session_s_language(endpoint, language, text, spoken):
    await whole(speak(endpoint, text, voice=Voice(language=language)))
    assert endpoint.bodies[0]["input"] == spoken
