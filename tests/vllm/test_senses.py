"""The `vllm` stage hears and sees, on a real engine with a tiny random Qwen2.5-Omni."""

import numpy as np
import pytest
import pytest_asyncio

from duplex import ContextError, StageError, decode_picture
from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.stage.payloads import AudioPart, ImagePart, Message, Prompt, Text
from duplex_stages.llm.vllm.stage import VllmConfig, VllmStage
from duplex_stages.options import ChatSampling
from tests.support import tones
from tests.support.pictures import image_part
from tests.support.scripted import arriving

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

RED, BLUE = (AudioPart.of(to_pcm16(tones.speak(f"{word} " * 4, 16000))) for word in ("red", "blue"))
RULES = Message("system", "Be brief.")
TOKENS = 8
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 25,
    "skip_mm_profiling": True,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tests.vllm.tiny_omni import write_model

    return (folder := tmp_path_factory.mktemp("omni")), *write_model(folder)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stage(model):
    config = VllmConfig(
        kind="vllm",
        model=str(model[0]),
        hears=True,
        sees=True,
        context_tokens=1024,
        sampling=ChatSampling(temperature=0, max_tokens=TOKENS),
        engine=ENGINE,
    )
    stage = VllmStage(config)
    yield stage
    stage._engine._llm.shutdown()


async def ask(stage, *messages, **options):
    prompt = Prompt([RULES, *messages], **options)
    return [output async for output in stage.serve(arriving(prompt), 0)]


def text_of(outputs):
    return "".join(each.text for each in outputs if isinstance(each, Text))


def user(*parts):
    return Message.of("user", parts)


def reference(model, *messages):
    """What transformers writes, from a prompt that it has made itself."""
    _, thinker, processor = model
    kinds = {AudioPart: "audio", ImagePart: "image", str: "text"}
    turns = [
        {"role": each.role, "content": [{"type": kinds[type(p)], "text": p} for p in each.parts]}
        for each in (RULES, *messages)
    ]
    media = Prompt([*messages]).media
    inputs = processor(
        text=processor.tokenizer.apply_chat_template(
            turns, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
        ),
        audio=[from_pcm16(each.data) for each in media if type(each) is AudioPart] or None,
        images=[decode_picture(each) for each in media if type(each) is ImagePart] or None,
        return_tensors="pt",
    )
    count = inputs["input_ids"].shape[1]
    tokens = thinker.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
    return processor.tokenizer.decode(tokens[0, count:]), count


async def test_speech_and_pictures_give_the_words_that_transformers_gives(stage, model):
    red, blue, reply = image_part("red"), image_part("blue", (112, 84)), Message("assistant", "So.")
    written = set()
    for messages in (
        [user(RED)],
        [user(BLUE)],
        [user(red, "What?")],
        [user(blue, "What?")],
        [user(red, RED), reply, user(blue, "And", BLUE)],
    ):
        outputs = await ask(stage, *messages)
        assert (text_of(outputs), outputs[-2].input_tokens) == reference(model, *messages)
        written.add(text_of(outputs))
    assert len(written) == 5
    usage = outputs[-2]
    assert usage.image_tokens == 4 + 12
    assert usage.audio_tokens == pytest.approx(25 * len(RED.data + BLUE.data) / 32000, abs=2)


async def test_speech_that_was_read_ahead_is_cached_for_its_session_alone(stage):
    history = user(AudioPart.of(RED.data * 10)), Message("assistant", "So.")
    await ask(stage, *history, max_tokens=0, session="a")
    own, other = [(await ask(stage, *history, user(BLUE), session=name))[-2] for name in "ab"]
    assert own.cached_tokens > own.input_tokens / 2
    assert other.cached_tokens == 0


async def test_a_prompt_whose_speech_is_too_long_says_how_much_fits_and_harms_no_later_one(stage):
    long = AudioPart.of(to_pcm16(np.random.default_rng(0).uniform(-1, 1, 25 * 16000)))
    with pytest.raises(ContextError) as caught:
        await ask(stage, user(long), Message("assistant", "So."), user(long))
    assert 0.6 < caught.value.share_that_fits < 0.9
    assert len(text_of(await ask(stage, user(long)))) == TOKENS


async def test_a_click_or_a_typed_placeholder_fails_no_reply(stage):
    outputs = await ask(stage, user(AudioPart.of(bytes(64)), "<|AUDIO|><|IMAGE|>"))
    assert len(text_of(outputs)) == TOKENS


async def test_a_template_that_knows_no_parts_gets_vllms_placeholder_unless_it_is_numbered(
    stage, monkeypatch
):
    monkeypatch.setattr(stage._chat, "placeholder_for", lambda modality: None)
    monkeypatch.setitem(stage._chat.placeholders, ImagePart, stage._placeholder_for("image", ""))
    outputs = await ask(stage, user(image_part("red"), "Or", image_part("blue")))
    assert (len(text_of(outputs)), outputs[-2].image_tokens) == (TOKENS, 8)
    with pytest.raises(StageError, match=r"hears is set, .* no place for audio"):
        stage._placeholder_for("audio", "hears")
