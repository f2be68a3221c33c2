import base64

import numpy as np
import pytest
from openai import AsyncOpenAI

from tests.interop.apps import with_livekit, with_moshi, with_pipecat
from tests.interop.offline import offline
from tests.interop.relay import relaying, until
from tests.interop.user import BYTES_PER_S, User

moshi_clients = pytest.mark.parametrize("app", [with_moshi, with_livekit], ids=["moshi", "livekit"])
live_clients = pytest.mark.parametrize(
    "app", [with_pipecat, with_livekit], ids=["pipecat", "livekit"]
)

ANSWER = "capital of Japan is Tok"  # the voice gives the city three syllables, spelt in many ways


@pytest.fixture(autouse=True)
def _offline():
    with offline():
        yield


def is_audible(pcm):
    return np.abs(np.frombuffer(bytes(pcm), "<i2").astype(int)).max(initial=0) > 300


async def answer_played(user):
    """Words come with their audio. LiveKit's Live client plays only 0.8 s of quiet."""
    await until(lambda: "Tokyo" in user.captions)
    await until(
        lambda: (
            user.captions.endswith(".") and not is_audible(user.played[-BYTES_PER_S * 6 // 10 :])
        )
    )


async def transcribe(server, pcm):
    client = AsyncOpenAI(api_key="unused", base_url=f"http://{server.address}/v1")
    async with client, client.realtime.connect(extra_query={"intent": "transcription"}) as call:
        manual = {"input": {"turn_detection": None}}
        await call.session.update(session={"type": "transcription", "audio": manual})
        await call.input_audio_buffer.append(audio=base64.b64encode(pcm).decode())
        await call.input_audio_buffer.commit()
        async for event in call:
            if event.type.startswith(("error", "conversation.item.input_audio_transcription.c")):
                return event.transcript
    return None


@moshi_clients
async def test_the_cascade_answers_a_moshi_client_aloud(app, real_server, question):
    user = User()
    user.say(question)
    async with app.moshi_conversation(real_server.address, user):
        await answer_played(user)
    assert ANSWER in await transcribe(real_server, user.played)


@live_clients
async def test_the_cascade_answers_a_live_client_aloud(app, real, real_server, question):
    user = User()
    async with app.live_conversation(real.address, user):
        await real.until(lambda: real.all("session.started"))
        user.say(question)
        await answer_played(user)
        await real.until(lambda: user.transcripts)
    assert "Japan" in user.transcripts[0]
    assert ANSWER in await transcribe(real_server, user.played)
    assert real.all("session.closed")[0]["usage"]["seconds"] > len(question) / BYTES_PER_S


@live_clients
async def test_a_live_client_has_the_cascade_speak_first(app, real):
    user = User("Say what the capital of Italy is.")
    async with app.live_conversation(real.address, user):
        await real.until(lambda: "Rome" in user.captions and is_audible(user.played))
    assert real.all("session.commentary.appended")


@moshi_clients
async def test_a_model_that_leads_is_heard_and_read_by_a_moshi_client(
    app, leading_server, question
):
    user = User()
    user.say(question)
    async with app.moshi_conversation(leading_server.address, user):
        await until(lambda: user.captions and is_audible(user.played[BYTES_PER_S:]))


@live_clients
async def test_a_model_that_leads_is_heard_and_read_by_a_live_client(app, leading_server, question):
    user = User()
    user.say(question)
    async with (
        relaying(leading_server.address) as relay,
        app.live_conversation(relay.address, user),
    ):
        await relay.until(lambda: user.captions and is_audible(user.played[BYTES_PER_S:]))
    assert relay.all("session.closed")
