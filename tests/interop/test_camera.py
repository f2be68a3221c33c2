"""LiveKit and Pipecat send a camera's frames as items, and delete none."""

import logging

import pytest

from tests.interop.apps import with_livekit, with_pipecat
from tests.interop.offline import offline
from tests.interop.relay import relaying
from tests.interop.test_conversation import in_tones
from tests.interop.user import User

APPS = pytest.mark.parametrize("app", [with_pipecat, with_livekit], ids=["pipecat", "livekit"])


def frames(relay):
    items = (event["item"] for event in relay.all("conversation.item.added"))
    return [item for item in items if item.get("content") == [{"type": "input_image"}]]


@APPS
async def test_the_model_sees_the_camera_and_old_frames_drop_out(app, seeing_server):
    user = User("one", colour=(0, 0, 255))
    with offline():
        async with (
            relaying(seeing_server.address) as relay,
            app.conversation(relay.address, user),
        ):
            await relay.until(lambda: relay.responses and relay.all("conversation.item.deleted"))
            user.say(in_tones("two"))
            await relay.until(lambda: "blue two" in user.captions and len(relay.responses) == 2)
    assert len(relay.all("response.created")) == 2


@APPS
async def test_a_call_with_a_camera_goes_on_where_the_model_cannot_see(app, scripted, caplog):
    user = User("one", colour=(0, 0, 255))
    async with app.conversation(scripted.address, user):
        await scripted.until(lambda: scripted.responses and len(frames(scripted)) > 1)
        user.say(in_tones("two"))
        await scripted.until(lambda: "you said two" in user.captions)
    assert {item["status"] for item in frames(scripted)} == {"incomplete"}
    codes = [each["error"]["code"] for each in scripted.all("error")]
    assert codes.count("pictures_unsupported") == (app is with_livekit)
    errors = [each.getMessage() for each in caplog.records if each.levelno >= logging.ERROR]
    assert all("cannot see" in each for each in errors)
    caplog.clear()
