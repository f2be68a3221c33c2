"""The `openai-transcription` stage is tested against an endpoint that follows a script."""

import io
import json
import math

import numpy as np
import pytest
import soundfile

from duplex import StageError
from duplex.audio.formats import to_pcm16
from duplex.session.languages.english import ENGLISH
from duplex.session.turns.barge_in import interrupts
from duplex.stage.payloads import Prompt, Utterance
from duplex_stages.asr.openai import OpenAITranscriptionConfig, OpenAITranscriptionStage
from duplex_stages.endpoint.config import Fallback
from tests.stages.asr.whisper_stage import recorded, utterance
from tests.stages.endpoint.mock import HANG, listening, refusal, status
from tests.support import speech
from tests.support.scripted import arriving

PCM = b"\x0d\x0a\xff\x7f" * 4000


def result(text, **fields):
    return [status(200, json.dumps({"text": text, **fields}))]


def segment(text, confidence, no_speech=None):
    return {"text": text, "avg_logprob": math.log(confidence), "no_speech_prob": no_speech}


@pytest.fixture
async def endpoint():
    async with listening() as endpoint:
        yield endpoint


def stage_at(endpoint, *scripts, **options):
    endpoint.scripts += scripts
    options = {"check_speech": False} | options
    return OpenAITranscriptionStage(OpenAITranscriptionConfig(kind="", url=endpoint.url, **options))


async def hear(stage, pcm=PCM, **fields):
    [transcript] = [each async for each in stage.serve(arriving(Utterance(pcm, **fields)), 0)]
    return transcript


async def test_the_request_has_the_key_the_audio_the_language_and_the_hint(endpoint, monkeypatch):
    monkeypatch.setenv("DUPLEX_STT_API_KEY", "secret")
    stage = stage_at(endpoint, result(" Olá. "), language="de", extra_body={"temperature": 0})
    assert (await hear(stage, language="pt-BR", hint="Ada")).text == "Olá."
    [(head, fields)] = endpoint.requests
    assert head.startswith("post /v1/audio/transcriptions ")
    assert "authorization: bearer secret" in head
    samples, rate_hz = soundfile.read(io.BytesIO(fields.pop("file")), dtype="int16")
    assert (samples.tobytes(), rate_hz) == (PCM, 16000)
    assert fields == {
        "model": "whisper-1",
        "response_format": "verbose_json",
        "language": "pt",
        "prompt": "Ada",
        "temperature": "0",
    }


async def test_a_scrap_is_padded_and_the_language_is_left_to_the_endpoint(endpoint):
    await hear(stage_at(endpoint, result("")), b"\0\0")
    [fields] = endpoint.bodies
    assert soundfile.info(io.BytesIO(fields["file"])).duration == 0.1
    assert fields.keys() == {"model", "response_format", "file"}


@pytest.mark.parametrize(
    ("script", "text", "confidence"),
    [
        (result("Stop.", segments=[segment("Stop.", 0.9, 0.3)]), "Stop.", 0.9),
        (result("Stop.", logprobs=[{"logprob": math.log(p)} for p in (1, 0.64)]), "Stop.", 0.8),
        (result("Stop."), "Stop.", 0.7),
        (result("Stop.", segments=[segment("Stop.", 1)]), "Stop.", 0.7),
        (result("No. Bye", segments=[segment("No.", 0.9), segment("Bye", 0.3, 0.9)]), "No.", 0.9),
        (result("Thank you.", segments=[segment("Thank you.", 0.4, 0.8)]), "", 0.7),
        (result("[BLANK_AUDIO] ."), "", 0.7),
    ],
)
async def test_a_real_word_interrupts_and_an_invented_one_is_dropped(
    endpoint, script, text, confidence
):
    heard = await hear(stage_at(endpoint, script))
    assert (heard.text, heard.confidence) == (text, pytest.approx(confidence))
    assert interrupts(heard, ENGLISH, whole=True) == bool(text)


async def test_a_model_that_refuses_segments_is_not_asked_for_them_again(endpoint):
    stage = stage_at(endpoint, [status(400)], result("one"), result("two"))
    assert [(await hear(stage)).text for _ in range(2)] == ["one", "two"]
    asked = [(each["response_format"], each.get("include[]")) for each in endpoint.bodies]
    assert asked == [("verbose_json", None), ("json", "logprobs"), ("json", "logprobs")]


async def test_a_request_refused_for_another_reason_does_not_change_the_format(endpoint):
    stage = stage_at(endpoint, *[[status(400, "no such language")]] * 2, result("one"))
    with pytest.raises(StageError, match=r"answered 400$"):
        await hear(stage, language="xx")
    await hear(stage)
    assert endpoint.bodies[-1]["response_format"] == "verbose_json"


async def test_a_retry_sends_the_audio_again(endpoint):
    assert (await hear(stage_at(endpoint, [status(503)], result("one")))).text == "one"
    assert endpoint.bodies[0] == endpoint.bodies[1]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([status(401, "bad key sk-123")], "^the recogniser answered 401$"),
        ([status(200, "<html>")], "not a transcription"),
        ([status(200, "{}")], "not a transcription"),
        ([status(200, "{}")[:-1]], "^the connection to the recogniser failed$"),
        ([HANG], "timed out"),
    ],
)
async def test_a_failure_is_explained(endpoint, script, message):
    with pytest.raises(StageError, match=message):
        await hear(stage_at(endpoint, script, retries=0, read_timeout_s=0.5))


def openai_after_whisper(fields):
    if fields["model"] != "gpt-transcribe":
        return refusal(f"The model `{fields['model']}` does not exist.", 404)
    if fields["response_format"] != "json":
        return refusal("response_format 'verbose_json' is not compatible with this model.")
    if "language" in fields:
        return refusal("Unsupported parameter: 'language'. Use 'languages' instead.")
    return result(fields["languages[]"])


async def test_what_gpt_transcribe_wants_is_learned_at_start(endpoint):
    endpoint.improvise = openai_after_whisper
    await (stage := stage_at(endpoint)).warm(Prompt([]))
    endpoint.requests.clear()
    assert (await hear(stage, language="de")).text == "de"
    assert len(endpoint.requests) == 1


async def test_a_model_that_the_endpoint_lacks_stops_the_start(endpoint):
    endpoint.improvise = openai_after_whisper
    with pytest.raises(StageError, match='has the model "absent"'):
        await stage_at(endpoint, model="absent").warm(Prompt([]))


async def test_a_hint_that_is_too_long_for_groq_keeps_its_end(endpoint):
    too_long = refusal("prompt length must be 896 characters or fewer")
    endpoint.improvise = lambda f: too_long if len(f["prompt"].encode()) > 896 else result("Yes.")
    stage = stage_at(endpoint)
    for _ in range(2):
        assert (await hear(stage, hint="Zoë, " * 300 + "Stop.")).text == "Yes."
    assert len(endpoint.requests) == 3
    assert endpoint.bodies[-1]["prompt"].endswith("Zoë, Stop.")


HINT = ENGLISH.interruption_hint


@pytest.mark.parametrize(
    ("hinted", "unhinted", "heard"),
    [
        (HINT, None, ""),
        ("Mm-hmm. Stop. Uh-huh.", "", ""),
        (f"{HINT} Cancel it.", "Cancel it.", "Cancel it."),
        ("Stop.", None, "Stop."),
        ("No. Okay.", "No, OK", "No. Okay."),
    ],
)
async def test_a_hint_that_comes_back_is_not_taken_for_speech(endpoint, hinted, unhinted, heard):
    endpoint.improvise = lambda fields: result(hinted if "prompt" in fields else unhinted)
    assert (await hear(stage_at(endpoint), hint=HINT)).text == heard


async def test_the_fallback_recognises_when_the_endpoint_fails(endpoint):
    async with listening(lambda fields: result(fields["model"])) as other:
        stage = stage_at(endpoint, [status(403)], fallback=Fallback(url=other.url, model="spare"))
        assert (await hear(stage)).text == "spare"


async def test_a_keyword_that_is_written_for_a_noise_is_discarded(endpoint):
    endpoint.improvise = lambda fields: result("Acme.", segments=[segment("Acme.", 0.9, 0)])
    stage = stage_at(endpoint, check_speech=True)
    noise = np.random.default_rng(0).normal(0, 0.05, 16000).astype(np.float32)
    heard = await hear(stage, to_pcm16(noise), hint="Acme")
    assert (heard.text, heard.discarded) == ("", "Acme.")
    said = to_pcm16(speech.synthesise("Acme.", 16000))
    assert (await hear(stage, said, hint="Acme")).text == "Acme."


@pytest.mark.parametrize(("written", "max_passed"), [("Thank you.", 2), ("Acme.", 3)])
async def test_words_that_are_written_for_a_real_cough_are_often_discarded(
    endpoint, written, max_passed
):
    endpoint.improvise = lambda fields: result(written)
    stage, coughs = stage_at(endpoint, check_speech=True), recorded("sounds", "cough")
    heard = [await hear(stage, utterance(samples).pcm) for samples, _ in coughs]
    assert sum(bool(each.text) for each in heard) <= max_passed < len(coughs)


@pytest.mark.parametrize(
    ("written", "max_passed"),
    [("Thank you.", 1), ("Thanks for watching!", 0), ("Untertitel der Amara.org-Community", 0)],
)
async def test_confident_words_are_discarded_for_a_cough_in_which_the_endpoint_heard_no_speech(
    endpoint, written, max_passed
):
    endpoint.improvise = lambda fields: result(written, segments=[segment(written, 0.8, 0.7)])
    stage, coughs = stage_at(endpoint, check_speech=True), recorded("sounds", "cough")
    heard = [await hear(stage, utterance(samples).pcm) for samples, _ in coughs]
    assert sum(bool(each.text) for each in heard) <= max_passed


@pytest.mark.parametrize("gain", [1, 0.03])
@pytest.mark.parametrize(("written", "no_speech"), [("Thank you.", None), ("Stop.", 0.7)])
async def test_no_real_word_is_discarded_for_a_stock_phrase_or_the_endpoints_doubt_alone(
    endpoint, gain, written, no_speech
):
    endpoint.improvise = lambda fields: result(written, segments=[segment(written, 0.8, no_speech)])
    stage = stage_at(endpoint, check_speech=True)
    for samples, text in recorded("sounds", "stop") + recorded("sounds", "no"):
        assert (await hear(stage, utterance(gain * samples).pcm)).text, text


async def test_brackets_stay_unless_they_name_a_sound(endpoint):
    heard = await hear(stage_at(endpoint, result("(415) 555-0132 (coughs)")))
    assert (heard.text, heard.discarded) == ("(415) 555-0132", "(coughs)")


async def test_the_language_is_reported_kept_for_a_short_turn_and_held_to_a_list(endpoint):
    endpoint.improvise = lambda fields: result("Ja.", language=fields.get("language", "dutch"))
    stage = stage_at(endpoint)
    assert (await hear(stage)).language == "nl"
    assert (await hear(stage, last_language="de")).language == "de"
    assert (await hear(stage, languages=("de", "en"))).language == "de"
