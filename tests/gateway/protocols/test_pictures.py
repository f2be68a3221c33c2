"""Pictures through a real server, on both protocols, and in its recordings."""

import asyncio
import base64
import re
import uuid

import numpy as np
import pytest
from PIL import Image

import duplex
from duplex import events
from tests.recording.recorded import recording_of, replay
from tests.support.caller import calling, words_of
from tests.support.pictures import data_uri, painted, saved
from tests.support.serving import SCRIPTED, serving

SEEING = "--set=stages.llm.kind=tests.support.scripted:SeeingLlm"
SPREAD = "--set=server.gateways=2", "--set=stages.llm.replicas=[{}, {}]"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture(scope="module")
def server(folder):
    with serving(*SCRIPTED, SEEING, f"--set=server.record={folder}", *SPREAD) as server:
        yield server


def item_of(*urls, text=None):
    content = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in urls]
    content += [{"type": "input_text", "text": text}] * bool(text)
    return {"type": "message", "role": "user", "content": content}


async def test_a_realtime_model_sees_frames_and_pictures_beside_text(server):
    async with calling(server.address, microphone=False) as caller:
        assert caller.all("session.created")[0]["session"]["sees"]
        await caller.send("conversation.item.create", item=item_of(data_uri(painted("red"))))
        png = data_uri(painted("blue", kind="PNG"), "image/png")
        await caller.send("conversation.item.create", item=item_of(png, text="one"))
        await caller.send("response.create")
        response = await caller.response()
        assert words_of(response) == "red blue one"
        details = response["usage"]["input_token_details"]
        assert (details["image_tokens"], details["text_tokens"]) == (64, 6)
        frame, captioned = (each["item"] for each in caller.all("conversation.item.added")[:2])
        assert frame["content"] == [{"type": "input_image"}]
        assert [part["type"] for part in captioned["content"]] == ["input_image", "input_text"]
        aside = {"conversation": "none", "input": [item_of(data_uri(painted("green")))]}
        await caller.send("response.create", response=aside)
        assert words_of(await caller.response()) == "green"


async def test_an_item_comes_back_in_its_order_and_is_not_shown_once_deleted(server):
    [picture], text = item_of(data_uri(painted()))["content"], {"type": "input_text"}
    content = [text | {"text": "one"}, picture, text | {"text": "two"}, picture]
    async with calling(server.address, microphone=False) as caller:
        await caller.send("conversation.item.create", item=item_of() | {"content": content})
        key = (await caller.next("conversation.item.added"))["item"]["id"]
        await caller.send("conversation.item.retrieve", item_id=key)
        item = (await caller.next("conversation.item.retrieved"))["item"]
        assert [part.get("text") for part in item["content"]] == ["one", None, "two", None]
        await caller.send("conversation.item.delete", item_id=key)
        await caller.type("one")
        assert words_of(await caller.response()) == "you said one"


async def test_a_data_uri_may_be_unpadded_url_safe_in_lines_or_of_the_wrong_type(server):
    file = (file := painted()) + bytes((1 - len(file)) % 3)
    encodings = base64.b64encode(file).rstrip(b"="), base64.urlsafe_b64encode(file)
    urls = [f"data:image/png;base64,{b.decode()}" for b in (*encodings, base64.encodebytes(file))]
    async with calling(server.address, microphone=False) as caller:
        await caller.send("conversation.item.create", item=item_of(*urls, text="one"))
        await caller.send("response.create")
        assert words_of(await caller.response()) == "red red red one"


async def test_a_bad_picture_gets_its_own_error_and_fails_no_reply(server):
    good = data_uri(painted())
    faults = {
        "cut short": [data_uri(painted(size=(640, 480))[:-900])],
        "not a link": ["https://pictures.invalid/a.jpg"],
        "not base64": ["data:image/png;base64,abcde"],
        "not a JPEG": [good, data_uri(b"hello")],
        "8 pictures": [good] * 9,
    }
    async with calling(server.address, microphone=False) as caller:
        for cause, urls in faults.items():
            await caller.send("conversation.item.create", item=item_of(*urls), event_id=cause)
            error = (await caller.next("error"))["error"]
            assert (error["code"], error["event_id"]) == ("invalid_image", cause)
            assert cause in error["message"]
        await caller.type("one")
        assert words_of(await caller.response()) == "you said one"


async def test_callers_on_two_gateways_and_two_replicas_keep_their_own_pictures(server):
    async def ask_twice(colour):
        async with calling(server.address, microphone=False) as caller:
            await caller.send("conversation.item.create", item=item_of(data_uri(painted(colour))))
            await caller.type("one")
            assert words_of(await caller.response()) == f"{colour} one"
            await caller.type("two")  # this prompt only names the picture
            assert words_of(await caller.response()) == "you said two"

    await asyncio.gather(*map(ask_twice, ["red", "green", "blue"] * 2))


async def test_full_hd_frames_of_the_worst_kind_fit_the_limits(server):
    noise = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    noise[:64, :64] = 0, 255, 0
    url = data_uri(saved(Image.fromarray(noise), quality=75))
    assert 1 << 20 < len(url) < (2 << 20) - 100_000  # a second's allowance, less the audio
    async with calling(server.address, microphone=False) as caller:
        for _ in range(4):
            await caller.send("conversation.item.create", item=item_of(url))
        await caller.type("one")
        assert words_of(await caller.response()) == "green green green one"


async def test_a_native_call_shows_pictures_and_its_recording_keeps_them(server, folder, tmp_path):
    async with duplex.connect(server.address) as call:
        opened = await anext(call)
        assert opened.sees
        await call.send_picture(b"hello")
        assert (await anext(call)).code == "invalid_image"
        lie = events.ImageFile(painted("red"), digest="x", width=1)
        await call.send(events.AddItem("user", images=(lie,)))
        await call.send_picture(painted("blue"))
        await call.send_text("one")
        async for event in call:
            if isinstance(event, events.ResponseEnded):
                assert event.text == "red blue one"
                break
    path = await recording_of(opened.session_id, folder)
    assert re.search("Camera +2 pictures", replay(path))
    replay(path, "--check")
    replay(path, "--html", page := tmp_path / "call.html")
    assert page.read_text().count("data:image/jpeg") == 2


@pytest.fixture(scope="module")
def blind():
    with serving(*SCRIPTED) as server:
        yield server


@pytest.mark.parametrize(("event_id", "errors"), [("video_a1", 1), (str(uuid.UUID(int=7)), 0)])
async def test_a_server_that_cannot_see_says_so_once_but_not_to_pipecat(blind, event_id, errors):
    async with calling(blind.address, microphone=False) as caller:
        for _ in range(5):
            item = item_of(data_uri(painted()))
            await caller.send("conversation.item.create", item=item, event_id=event_id)
        await caller.type("one")
        assert words_of(await caller.response()) == "you said one"
        assert ["cannot see" in e["error"]["message"] for e in caller.all("error")] == [
            True
        ] * errors
        assert caller.all("conversation.item.added")[0]["item"]["status"] == "incomplete"
