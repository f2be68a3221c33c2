"""`openai-chat` gives speech and pictures to an endpoint that checks them by the SDK's types."""

import base64
import io
import json
import wave

import pytest
from openai.types.chat import ChatCompletionContentPartParam
from PIL import Image
from pydantic import TypeAdapter

import duplex
from duplex import ContextError, StageError
from duplex.stage.payloads import AudioPart, Message, Text, Usage
from duplex.stage.pictures import read_picture
from tests.stages.endpoint.mock import DONE, OK, chunk, listening, refusal, says
from tests.stages.llm.openai_chat import CLOCK, RULES, answer, warmed
from tests.support.pictures import image_part, painted, saved

PARTS = TypeAdapter(list[ChatCompletionContentPartParam])
SPEECH = AudioPart.of(bytes(range(256)) * 50)


def parts_in(body):
    lists = [each["content"] for each in body["messages"] if isinstance(each["content"], list)]
    for parts in lists:
        assert PARTS.validate_python(parts, strict=True) == parts  # unknown keys would be dropped
    return [part for parts in lists for part in parts]


def picture_in(part):
    head, data = part["image_url"]["url"].split(",")
    assert head == "data:image/jpeg;base64"
    return Image.open(io.BytesIO(base64.b64decode(data)))


def counting(body):
    usage = {"prompt_tokens": 30, "prompt_tokens_details": {"audio_tokens": 10}}
    parts_in(body)
    return [OK, chunk("Yes.", "stop"), f"data: {json.dumps({'usage': usage})}\n\n".encode(), DONE]


@pytest.mark.parametrize("key", ["hears", "sees"])
def test_one_key_gives_a_pipeline_the_sense(key):
    llm = {"kind": "openai-chat", "url": "http://127.0.0.1:1/v1", "model": "m", key: True}
    able = duplex.load_config("cpu", {f"stages.llm.{k}": v for k, v in llm.items()}).abilities
    assert (able.hears, able.sees) == (key == "hears", key == "sees")


async def test_the_parts_arrive_in_order_with_the_speech_as_it_was():
    async with listening(counting) as endpoint:
        stage = await warmed(endpoint, hears=True, sees=True)
        outputs = await answer(stage, RULES, Message.of("user", [image_part(), "Look.", SPEECH]))
    assert outputs == [Text("Yes."), Usage(30, audio_tokens=10)]
    assert endpoint.bodies[0]["messages"][0]["content"] == RULES.text
    picture, text, speech = parts_in(endpoint.bodies[0])
    assert (picture_in(picture).size, text["text"]) == ((64, 48), "Look.")
    with wave.open(io.BytesIO(base64.b64decode(speech["input_audio"]["data"]))) as file:
        assert (file.getframerate(), file.readframes(99_999)) == (16000, SPEECH.data)


async def test_pictures_are_shrunk_and_lose_their_metadata():
    (exif := Image.Exif())[0x010F] = "a maker"
    photo = read_picture(saved(Image.new("RGB", (2048, 1024)), exif=exif, comment="a place"))
    low = read_picture(painted(size=(600, 600), kind="WEBP"), "low")
    async with listening(counting) as endpoint:
        await answer(await warmed(endpoint, sees=True), Message.of("user", [photo, low]))
    first, second = parts = parts_in(endpoint.bodies[0])
    assert [picture_in(part).size for part in parts] == [(1024, 512), (512, 512)]
    assert picture_in(first).info.keys().isdisjoint({"exif", "comment"})
    assert second["image_url"]["detail"] == "low"


async def test_a_model_that_lacks_the_sense_stops_the_start():
    def blind(body):
        return refusal("image_url is not supported") if parts_in(body) else says("Yes.")

    async with listening(blind) as endpoint:
        with pytest.raises(StageError, match="image_url is not supported"):
            await warmed(endpoint, sees=True)


async def test_a_refused_picture_has_the_session_leave_pictures_out():
    async with listening(counting) as endpoint:
        stage = await warmed(endpoint, sees=True)
        endpoint.scripts.append(refusal("Too many images provided. This model supports 5."))
        with pytest.raises(ContextError, match="refused a picture"):
            await answer(stage, Message.of("user", [image_part()] * 6))


async def test_dialects_that_add_words_to_a_turn_keep_its_speech():
    def fussy(body):
        if body["messages"][0]["role"] == "system":
            return refusal("The system role is not supported.")
        if "tool_choice" in body:
            return refusal("tool_choice is not supported.")
        return says('{"name": "clock", "arguments": {}}')

    async with listening(fussy) as endpoint:
        stage = await warmed(endpoint, hears=True)
        await answer(stage, RULES, Message.of("user", [SPEECH]), tools=(CLOCK,), must_call=True)
    assert [part["type"] for part in parts_in(endpoint.bodies[-1])] == [
        "text",
        "input_audio",
        "text",
    ]
