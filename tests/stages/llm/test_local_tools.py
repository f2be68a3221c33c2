"""Calls and usage from SmolLM2-135M-Instruct, with its real weights."""

import json

import jsonschema
import numpy as np
import pytest
from msgspec.structs import replace

from duplex import StageError
from duplex.stage.payloads import Message, Prompt, Text, Tool, ToolCall, Usage
from duplex_stages.llm.local.config import DecoderConfig
from duplex_stages.llm.local.writer import Writer
from duplex_stages.options import ChatSampling


def taking(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


STRING = {"type": "string"}
WEATHER = Tool("get_weather", "Get the current weather in a city.", taking(city=STRING))
TIMER = Tool("set_timer", "Start a countdown timer.", taking(minutes={"type": "integer"}))
PARIS = "What is the weather in Paris?"
SCHEMAS = [
    {},
    taking(a=STRING, b=STRING, c={"type": "array", "items": STRING}, d={"type": "object"}),
    taking(n={"type": "integer", "minimum": 3}, x={"type": "number"}, on={"type": "boolean"}),
    taking(unit={"enum": ["°C", "°F"]}, day=STRING | {"format": "date"}),
    taking(path=STRING | {"format": "path"}, code=STRING | {"pattern": "^[A-Z]{3}$"}),
    taking(to={"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]})
    | {"$defs": {"place": taking(city=STRING, zip=STRING)}},
    {"allOf": [taking(a=STRING), taking(b=STRING)]},
]


@pytest.fixture(scope="module")
def writer():
    sampling = ChatSampling(temperature=0, repetition_penalty=1.1)
    return Writer(DecoderConfig(kind="decoder", quantization="int8", threads=1, sampling=sampling))


def ask(question, *tools, then=(), max_tokens=48, **options):
    instructions = Message("system", "You are a helpful voice assistant. Answer briefly.")
    messages = [instructions, Message("user", question), *then]
    return Prompt(messages, tools=tools, max_tokens=max_tokens, **options)


def write(writer, prompt):
    """The draft, and what each step gave."""
    draft = writer.begin(1, prompt, 0)
    steps = writer.step([draft])
    while not (draft.ended or draft.error):
        steps += writer.step([draft])
    writer.release(1, draft)
    return draft, steps


def given(steps, kind):
    return [payload for step in steps for payload in step if isinstance(payload, kind)]


def test_a_forced_call_has_sensible_arguments_and_its_result_is_spoken(writer):
    draft, steps = write(writer, ask(PARIS, WEATHER, must_call=True))
    calls = given(steps, ToolCall)
    assert calls == [ToolCall("get_weather", '{"city": "Paris"}')]
    assert (draft.ended, given(steps, Text)) == ("complete", [])
    assert len(steps) < given(steps, Usage)[-1].output_tokens / 2

    then = [Message("assistant", "", tuple(calls)), Message("tool", '{"sky": "light rain"}')]
    _, steps = write(writer, ask(PARIS, WEATHER, then=then, max_tokens=20))
    assert "rain" in "".join(piece.text for piece in given(steps, Text))
    assert given(steps, Usage)[0].cached_tokens > draft.reply_start


@pytest.mark.parametrize("schema", SCHEMAS)
def test_even_a_model_that_writes_noise_ends_a_valid_call_within_the_budget(writer, schema):
    prompt = ask("Go.", Tool('a "tool"', "", schema), must_call=True)
    noise = np.random.default_rng(0)
    for _ in range(2):
        guide = writer._composer._guides.start(prompt, 160)
        tokens = writer._composer._guides.opening + guide.advance([])
        while not guide.call:
            tokens += guide.advance([guide.choose(noise.random(49152))])
            assert len(tokens) <= 160
        assert guide.call.name == 'a "tool"'
        jsonschema.validate(json.loads(guide.call.arguments), schema)


def test_a_call_that_the_model_opens_by_itself_is_guided_and_not_spoken(writer):
    draft = writer.begin(1, ask("Set a timer for 10 minutes.", WEATHER, TIMER), 0)
    for token in writer._chat.tokenizer.encode("Sure. <tool_call>\n").ids:
        if not draft.guide:
            writer._composer._append(draft, token)
    steps = []
    while not draft.ended:
        steps += writer.step([draft])
    writer.release(1, draft)
    assert "".join(piece.text for piece in given(steps, Text)) == "Sure. "
    assert given(steps, ToolCall) == [ToolCall("set_timer", '{"minutes": 10}')]


def test_a_call_with_nothing_to_choose_is_given_at_once(writer):
    _, steps = write(writer, ask("Bye.", Tool("hang_up"), must_call=True))
    assert given(steps, ToolCall) == [ToolCall("hang_up", "{}")]


@pytest.mark.parametrize("max_tokens", [1, 20])
def test_a_budget_too_small_for_the_call_gives_none_of_it(writer, max_tokens):
    draft, steps = write(writer, ask(PARIS, WEATHER, must_call=True, max_tokens=max_tokens))
    assert (draft.ended, given(steps, Text | ToolCall)) == ("length", [])
    assert given(steps, Usage)[-1].output_tokens == max_tokens


@pytest.mark.parametrize(
    "schema",
    [taking(a={"type": "text"}), taking(a={"$ref": "#/none"}), {"required": 1, "properties": []}],
)
def test_an_unusable_schema_is_named_and_holds_no_cache(writer, schema):
    with pytest.raises(StageError, match='the tool "broken" are not a JSON Schema'):
        writer.begin(1, ask(PARIS, WEATHER, Tool("broken", "", schema), must_call=True), 0)
    writer.forget(1)
    assert writer._prefix_cache.make_room(writer._config.cache_tokens)


def test_the_last_usage_is_under_eight_tokens_behind_wherever_a_reply_is_cancelled(writer):
    draft, steps = writer.begin(1, ask("Tell me a long story.", max_tokens=20), 0), []
    while not draft.ended:
        steps += writer.step([draft])
        assert 0 <= draft.written - given(steps, Usage)[-1].output_tokens < 8
    writer.release(1, draft)
    assert draft.written == 20
    assert len(given(steps, Usage)) <= 5


def test_usage_comes_with_the_first_token_and_at_the_end(writer):
    write(writer, ask("Tell me a story.", max_tokens=0))
    draft, steps = write(writer, ask("Tell me a story.", max_tokens=4))
    *_, first, last = given(steps, Usage)
    assert (first.output_tokens, last.output_tokens) == (1, 4)
    assert 0 < last.cached_tokens < last.input_tokens == draft.reply_start


def test_an_unusable_schema_met_in_mid_reply_fails_that_reply_alone(writer, monkeypatch):
    broken = Tool("broken", "", taking(a={"type": "text"}))
    drafts = [writer.begin(2, ask("Hi.", tool), 0) for tool in (broken, Tool("hang_up"))]
    scripts = {draft: iter(writer._chat.tokenizer.encode('{"name": "').ids) for draft in drafts}
    monkeypatch.setattr(writer._composer, "_choose", lambda draft, _: next(scripts[draft]))
    monkeypatch.setattr(writer, "_config", replace(writer._config, prefill_tokens=512))
    while not drafts[0].error:
        steps = writer.step(drafts)
    for draft in drafts:
        writer.release(1, draft)
    assert '"broken"' in drafts[0].error
    assert given(steps, ToolCall) == [ToolCall("hang_up", "{}")]
