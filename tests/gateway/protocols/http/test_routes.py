"""The routes of docs/reference/protocols/http.md, through OpenAI's SDK."""

import asyncio
import base64
import contextlib
import io
import json
import re

import httpx
import numpy as np
import openai
import psutil
import pytest
import soundfile

from duplex import create_app, load_config
from duplex.audio import decoder
from duplex.audio.formats import from_pcm16
from duplex.gateway.protocols.http import jobs
from duplex.gateway.protocols.http.exchange import Exchange
from tests.support import media, tones
from tests.support.serving import SCRIPTED, SCRIPTED_LEAD, hosting

pytestmark = pytest.mark.asyncio(loop_scope="module")

SPEECH, TRANSCRIPTIONS = "/v1/audio/speech", "/v1/audio/transcriptions"


def said(*parts):
    """Each part is words, or seconds of silence."""
    return np.concatenate(
        [
            tones.speak(part, 16000) if isinstance(part, str) else tones.silence(1000 * part, 16000)
            for part in parts
        ]
    )


def wav(*parts):
    soundfile.write(file := io.BytesIO(), said(*parts), 16000, format="WAV")
    return file.getvalue()


def transcribe(served, file, model="whisper-1", **fields):
    return served.sdk.audio.transcriptions.create(file=("a.bin", file), model=model, **fields)


async def speak(served, text, model="tts-1", voice="alloy", **fields):
    answer = await served.sdk.audio.speech.create(input=text, model=model, voice=voice, **fields)
    return answer.content


async def metric(served, name):
    text = (await served.http.get("/metrics")).text
    return float(re.search(rf"^duplex_{re.escape(name)} (.+)", text, re.MULTILINE)[1])


async def until_idle(served):
    async with asyncio.timeout(30):
        while await metric(served, "audio_requests_open"):
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def hanging(served, **fields):
    """A request for speech whose first audio has come, and whose end never will."""
    body = {"input": "hello hello hello hang", **fields}
    async with served.http.stream("POST", SPEECH, json=body) as response:
        pieces, size = response.aiter_bytes(), 0
        while size < 1000:  # more than any header
            size += len(await anext(pieces))
        yield pieces


@pytest.mark.parametrize(
    ("asked", "codec"),
    [
        (openai.omit, "mp3"),
        *((each, each) for each in ("opus", "aac", "flac")),
        ("wav", "pcm_s16le"),
    ],
)
async def test_speech_comes_whole_in_each_format(served, asked, codec):
    found, samples = media.played(await speak(served, "one two three", response_format=asked))
    assert (found, tones.hear(samples)) == (codec, "one two three")
    assert 0.75 <= len(samples) / 24000 < 0.85


async def test_pcm_is_at_24_khz_and_wav_is_the_same_behind_44_bytes(served):
    pcm = await speak(served, "one two", response_format="pcm")
    assert (len(pcm), tones.hear(from_pcm16(pcm))) == (24000, "one two")
    assert (await speak(served, "one two", response_format="wav"))[44:] == pcm


async def test_a_text_with_nothing_to_say_gives_a_file_that_plays(served):
    assert len(media.played(await speak(served, " "))[1])


@pytest.mark.parametrize(
    ("fields", "heard"),
    [
        ({}, "red one"),
        ({"voice": {"id": "blue"}, "speed": 3}, "blue three"),
        ({"model": "desk"}, "green one"),
    ],
)
async def test_the_voice_is_the_named_one_or_else_the_agents_or_the_default(served, fields, heard):
    pcm = await speak(served, "what", response_format="pcm", **fields)
    assert tones.hear(from_pcm16(pcm)) == heard


async def test_speech_as_events_ends_with_done(served):
    stream = await speak(served, "one two", stream_format="sse")
    *deltas, done = [json.loads(line[6:]) for line in stream.split(b"\n\n") if line]
    file = b"".join(base64.b64decode(each["audio"]) for each in deltas)
    assert tones.hear(media.played(file)[1]) == "one two"
    assert done["type"] == "speech.audio.done"


@pytest.mark.parametrize("file_format", ["mp3", "opus", "aac", "flac", "wav", "pcm"])
async def test_speech_is_sent_as_it_is_made_and_stops_when_the_client_leaves(served, file_format):
    name = 'audio_requests_total{result="abandoned",route="speech"}'
    before = await metric(served, name)
    async with hanging(served, response_format=file_format):
        assert await metric(served, "audio_requests_open") == 1
    await until_idle(served)
    assert await metric(served, name) == before + 1


async def test_a_client_that_does_not_read_holds_the_synthesiser_back(served, monkeypatch):
    may_write, is_spent, steers = asyncio.Event(), asyncio.Event(), []
    write, steer = Exchange.write, jobs.Jobs.steer

    async def write_later(*arguments):
        await may_write.wait()
        await write(*arguments)

    def note_credit(self, number, urgency):
        steers.append(urgency.credit_ms)
        if urgency.credit_ms <= 0:
            is_spent.set()
        steer(self, number, urgency)

    monkeypatch.setattr(Exchange, "write", write_later)
    monkeypatch.setattr(jobs.Jobs, "steer", note_credit)
    speaking = asyncio.create_task(speak(served, "one two " * 500, response_format="pcm"))
    await asyncio.wait_for(is_spent.wait(), 30)
    await asyncio.sleep(0.2)
    assert len(steers) < 600  # a ring's worth, 520 words, can be made before any is read
    may_write.set()
    assert len(await speaking) == 1000 * 12000


async def test_a_failure_has_a_status_at_first_and_later_cuts_the_stream(served):
    with pytest.raises(openai.InternalServerError, match="the model broke"):
        await speak(served, "crash")
    with pytest.raises(httpx.RemoteProtocolError):
        await served.http.post(SPEECH, json={"input": "one two three crash"})
    stream = await transcribe(served, wav("hello", 2, "crash"), stream=True)
    assert (await anext(stream)).delta == "hello"
    with pytest.raises(openai.APIError, match="the model broke"):
        await anext(stream)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("webm", "libopus", {"live": True}),
        ("webm", "libopus", {"live": True, "gap": (2, 5)}),
        ("ipod", "aac", {"rate_hz": 44100}),
        ("mp3", "libmp3lame", {}),
        ("wav", "pcm_s16le", {"live": True, "rate_hz": 8000}),
    ],
)
async def test_a_recording_gives_segments_with_true_times(served, container, codec, options):
    file = media.recorded(said(1, "one two", 5, "red green blue", 1), container, codec, **options)
    if container == "ipod":
        assert file.index(b"mdat") < file.index(b"moov")
    result = await transcribe(served, file, response_format="verbose_json")
    assert (result.text, result.language) == ("one two red green blue", "en")
    times = [time for each in result.segments for time in (each.start, each.end)]
    assert [*times, result.duration] == pytest.approx([1, 1.5, 6.5, 7.25, 8.25], abs=0.08)


async def test_the_text_comes_in_each_format_and_as_a_stream(served):
    file = wav("one two", 2, "red")
    result = await transcribe(served, file)
    assert (result.text, result.usage.seconds) == ("one two red", 3)
    assert await transcribe(served, file, response_format="text") == "one two red\n"
    assert await transcribe(served, file, response_format="srt") == (
        "1\n00:00:00,000 --> 00:00:00,512\none two\n\n2\n00:00:02,496 --> 00:00:02,750\nred\n\n"
    )
    *deltas, done = [each async for each in await transcribe(served, file, stream=True)]
    assert ([each.delta for each in deltas], done.text) == (["one two", " red"], "one two red")


async def test_words_stay_text_in_subtitles(served):
    vtt = await transcribe(served, wav("what"), prompt="<b>\n\n-->", response_format="vtt")
    assert vtt == "WEBVTT\n\n00:00:00.000 --> 00:00:00.250\n&lt;b&gt; --&gt; None\n\n"


async def test_a_quiet_speaker_after_a_loud_one_is_found(served):
    samples = np.concatenate([said("one", 8), said("two") / 50])
    soundfile.write(file := io.BytesIO(), samples, 16000, format="WAV")
    assert (await transcribe(served, file.getvalue())).text == "one two"


async def test_silence_gives_no_segments(served):
    result = await transcribe(served, wav(30), response_format="verbose_json")
    assert (result.text, result.segments, result.duration) == ("", [], 30)


@pytest.mark.parametrize(
    ("fields", "given"),
    [
        ({"prompt": "Hi.", "keywords": ["a", "b"], "language": "de"}, "Hi. a, b de"),
        ({"languages": ["de", "fr"]}, "auto de fr"),
        ({"model": "desk"}, "Ada None en es"),
        ({"model": "desk", "language": "auto"}, "Ada auto en es"),
    ],
)
async def test_the_recogniser_is_given_the_hints(served, fields, given):
    assert (await transcribe(served, wav("what"), **fields)).text == given


async def test_the_chunking_strategy_sets_the_pause_that_ends_a_segment(served):
    strategy = {"type": "server_vad", "silence_duration_ms": 3000}
    result = await transcribe(
        served, wav("one", 2, "two"), chunking_strategy=strategy, response_format="verbose_json"
    )
    assert [each.text for each in result.segments] == ["one two"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"timestamp_granularities": ["segment", "word"]}, "word timestamps"),
        ({"response_format": "diarized_json"}, "diarization"),
        ({"known_speaker_names": ["Ada"]}, "known_speaker_names"),
        ({"include": ["logprobs"]}, "logprobs"),
        ({"language": "klingon"}, "language"),
        ({"prompt": "a" * 40_000}, "prompt"),
        ({"response_format": "srt", "stream": True}, "response_format"),
    ],
)
async def test_what_cannot_be_given_is_refused_by_name(served, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        await transcribe(served, wav("one"), **fields)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (SPEECH, {"json": {"input": "a" * 4097}}, "input"),
        (SPEECH, {"json": {"input": "a", "speed": 5}}, "speed"),
        (SPEECH, {"json": {"input": "a", "response_format": "wma"}}, "response_format"),
        (SPEECH, {"content": b"{"}, "JSON"),
        (TRANSCRIPTIONS, {"json": {}}, "multipart"),
        (TRANSCRIPTIONS, {"files": {"audio": b"a"}}, "named file"),
        (TRANSCRIPTIONS, {"files": {"file": b""}}, "cannot be decoded"),
    ],
)
async def test_a_bad_request_is_told_why(served, path, body, named):
    response = await served.http.post(path, **body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


async def test_a_file_that_names_another_is_not_followed(served, tmp_path, monkeypatch):
    (tmp_path / "a.mp3").write_bytes(media.recorded(said("hello"), "mp3", "libmp3lame"))
    monkeypatch.chdir(tmp_path)
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/a.mp3\n#EXT-X-ENDLIST\n"
    for file in ("ffconcat version 1.0\nfile a.mp3\n", playlist):
        with pytest.raises(openai.BadRequestError, match="cannot be decoded"):
            await transcribe(served, file.encode())


async def test_a_file_that_is_too_large_or_too_long_gets_413(served):
    async def with_no_length():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        yield bytes(3 << 20)

    headers = {"content-type": "multipart/form-data; boundary=b"}
    endless = await served.http.post(TRANSCRIPTIONS, content=with_no_length(), headers=headers)
    assert endless.status_code == 413
    # The first is refused before its first word. The second has few packets, far apart.
    long = media.recorded(said("crash", 61), "flac", "flac", rate_hz=16000, live=True)
    sparse = media.recorded(said(63), "matroska", "flac", rate_hz=16000, gap=(1, 62))
    for file in (bytes(3 << 20), long, sparse):
        with pytest.raises(openai.APIStatusError) as refused:
            await transcribe(served, file)
        assert refused.value.status_code == 413


async def test_a_client_that_leaves_a_transcription_ends_its_decoder(served):
    def decoders():
        return [each for each in psutil.Process().children() if decoder.__file__ in each.cmdline()]

    file = media.recorded(said("one", 2, "hang", 50), "flac", "flac", rate_hz=16000)
    async with await transcribe(served, file, stream=True) as stream:
        await anext(stream)
        assert decoders()
    await until_idle(served)
    assert not decoders()


async def test_requests_beyond_the_limit_get_429_and_take_no_places_from_calls(served):
    async with hanging(served), hanging(served):
        with pytest.raises(openai.RateLimitError, match="max_requests"):
            await transcribe(served, wav("one"))
        assert await metric(served, "sessions") == 0
    await until_idle(served)


async def test_the_work_is_not_counted_as_what_callers_cost(served):
    pipeline = served.gateway._running.services.admission._pipeline
    before, steps = pipeline.demands_s(), sum(pipeline.meters["vad"].batch_sizes.cells)
    await transcribe(served, wav("one", 20, "two"))
    assert sum(pipeline.meters["vad"].batch_sizes.cells) > steps
    assert pipeline.demands_s() == before


async def test_the_models_are_the_agents_and_the_stock_names(served):
    names = [each.id async for each in served.sdk.models.list()]
    assert names == ["duplex", "desk", "gpt-realtime", "tts-1", "whisper-1"]
    assert (await served.sdk.models.retrieve("desk")).owned_by == "duplex"
    assert (await served.http.head("/v1/models")).status_code == 200
    with pytest.raises(openai.NotFoundError):
        await served.sdk.models.retrieve("a/b")


async def test_every_route_needs_the_key_itself(served):
    secret = (await served.http.post("/v1/realtime/client_secrets")).json()["value"]
    for method, path in (("POST", SPEECH), ("POST", TRANSCRIPTIONS), ("GET", "/v1/models")):
        for key in ("wrong", secret):
            headers = {"authorization": f"Bearer {key}"}
            assert (await served.http.request(method, path, headers=headers)).status_code == 401


async def test_an_allowed_page_may_read_the_answers(served):
    headers = {"origin": "https://ours.example", "access-control-request-headers": "authorization"}
    asked = await served.http.options(SPEECH, headers=headers | {"authorization": ""})
    assert asked.headers["access-control-allow-headers"] == "authorization"
    answer = await served.http.post(SPEECH, json={"input": "one"}, headers=headers)
    assert answer.headers["access-control-allow-origin"] == "https://ours.example"


@pytest.mark.parametrize("origin", ["https://theirs.example", "null"])
async def test_another_sites_form_is_refused_by_a_server_with_no_key(origin):
    transport = httpx.ASGITransport(create_app(load_config(SCRIPTED[1])))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        answer = await http.post(TRANSCRIPTIONS, files={"file": b"a"}, headers={"origin": origin})
    assert answer.status_code == 403
    assert "access-control-allow-origin" not in answer.headers


async def test_a_pipeline_says_which_stage_it_lacks_and_needs_no_detector():
    keys = {
        "pipeline.edges": ["session -> model -> session", "session -> asr -> session"],
        "stages.asr": {"kind": "tests.support.scripted:Asr", "process": "model"},
    }
    async with (
        hosting(create_app(load_config(SCRIPTED_LEAD[1], keys))) as address,
        httpx.AsyncClient(base_url=f"http://{address}", trust_env=False, timeout=60) as http,
    ):
        refused = await http.post(SPEECH, json={"input": "one"})
        heard = await http.post(TRANSCRIPTIONS, files={"file": wav("one", 5, "two")})
        assert "tts-1" not in (await http.get("/v1/models")).text
    assert (refused.status_code, heard.json()["text"]) == (404, "one two")
    assert "no stage that speaks" in refused.json()["error"]["message"]


async def test_last_of_all_a_drain_refuses_new_requests_and_fails_those_that_outlast_it(served):
    async with hanging(served, stream_format="sse") as pieces:
        draining = asyncio.create_task(served.gateway.drain())
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            await speak(served, "one")
        while b"the server has shut down" not in await anext(pieces):
            pass
        await draining
