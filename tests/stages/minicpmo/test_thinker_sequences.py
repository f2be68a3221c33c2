"""The exact sequences that the Thinker reads, and how it draws. No model is involved."""

import math
from collections import Counter

import pytest
import torch

from duplex.stage.payloads import Message, ToolCall, Voice
from duplex_stages.minicpmo import dummy
from duplex_stages.minicpmo.payloads import Place
from duplex_stages.minicpmo.thinker.config import ThinkerConfig, UnitSampling
from duplex_stages.minicpmo.thinker.entries import LIVE_SECOND, MediaEntry
from duplex_stages.minicpmo.thinker.sampling import Sampler, SamplingState
from duplex_stages.minicpmo.thinker.script import Script
from duplex_stages.minicpmo.thinker.units import UnitOutput, Units
from tests.stages.minicpmo.thinking import noise

VOCABULARY = dummy.vocabulary()
VOCABULARY.tokenizer.add_tokens(["<think>", "</think>"])
MARKS = VOCABULARY.marks
SCRIPT = Script(VOCABULARY, b"", max_slices=9)
LA, DO = VOCABULARY.encode(" la do")
SECOND = "<unit>" + "~" * 10


def spelt(entries):
    decode = VOCABULARY.tokenizer.decode
    return "".join("~" if isinstance(e, MediaEntry) else decode([e], False) for e in entries)


class Loop:
    def __init__(self, preamble=(), **keys):
        config = ThinkerConfig(kind="thinker", **{"opening_units": 0} | keys)
        self.units, self.window = Units(VOCABULARY, config, len(preamble)), list(preamble)

    def unit(self, *draws):
        """A draw of None is an interruption."""
        dropped, entries = self.units.begin(LIVE_SECOND)
        del self.window[dropped.start : dropped.stop]
        self.window += entries
        draws = list(draws)
        while True:
            if draws[:1] == [None]:
                self.units.hush(sounds_before=draws.pop(0) or 0)
            result = self.units.advance(draws.pop(0) if self.units.wants_draw else None)
            if isinstance(result, UnitOutput):
                assert not draws
                return result
            self.window.append(result)


def test_a_listening_unit_takes_thirteen_positions_and_the_first_three_are_forced():
    loop = Loop(opening_units=3)
    outcomes = [loop.unit(), loop.unit(), loop.unit(), loop.unit(MARKS.listen)]
    assert outcomes == [UnitOutput(Place(0, 0, ends_unit=True), [])] * 4
    assert spelt(loop.window) == f"{SECOND}<|listen|></unit>" * 3 + SECOND


def test_a_turn_hands_on_all_but_each_units_first_token_and_cannot_listen_until_it_ends():
    loop = Loop()
    assert loop.unit(MARKS.speak, LA, DO, MARKS.chunk_eos) == (Place(0, 0, True), [LA, DO])
    ending = loop.unit(MARKS.listen, DO, MARKS.turn_eos, MARKS.chunk_tts_eos)
    assert ending == (Place(0, 0, True, ends_turn=True), [DO, MARKS.turn_eos])
    assert loop.unit(MARKS.listen) == (Place(0, 1, True), [])
    assert spelt(loop.window) == (
        f"{SECOND}<|speak|> la do<|chunk_eos|></unit>"
        f"{SECOND}<|tts_bos|> do<|turn_eos|><|chunk_tts_eos|></unit>{SECOND}"
    )


def test_words_are_not_lost_when_the_model_listens_straight_after_its_turn():
    outcome = Loop().unit(MARKS.speak, LA, MARKS.turn_eos, MARKS.listen)
    assert outcome == (Place(0, 0, True, True), [LA, MARKS.turn_eos])


@pytest.mark.parametrize(("unit_chars", "drawn", "said"), [(1000, 18, 18), (28, 10, 9)])
def test_a_unit_is_closed_at_twenty_tokens_or_at_more_than_a_second_of_text(
    unit_chars, drawn, said
):
    loop = Loop(unit_chars=unit_chars)
    assert loop.unit(MARKS.speak, *[LA] * drawn).said == [LA] * said
    loop.unit(MARKS.chunk_eos)
    assert spelt(loop.window) == f"{SECOND}<|speak|>{' la' * said}<|chunk_eos|></unit>{SECOND}"


def test_an_interruption_cuts_the_unit_and_the_next_one_ends_the_turn_and_listens():
    loop = Loop()
    assert loop.unit(MARKS.speak, LA, None) == (Place(1, 1, True), [])
    assert loop.unit() == (Place(1, 1, True), [])
    assert loop.unit(MARKS.speak, DO, MARKS.chunk_eos) == (Place(1, 1, True), [DO])
    assert spelt(loop.window) == (
        f"{SECOND}<|speak|> la<|chunk_eos|></unit>"
        f"{SECOND}<|turn_eos|><|listen|></unit>{SECOND}<|speak|> do"
    )


def test_hushing_a_silent_model_ends_no_turn_and_covers_the_sounds_before_it():
    loop = Loop()
    loop.units.hush(sounds_before=2)
    assert [loop.unit() for _ in range(3)] == [(Place(1, 0, True), [])] * 3
    loop.unit(MARKS.speak, MARKS.chunk_eos)
    assert spelt(loop.window) == f"{SECOND}<|listen|></unit>" * 3 + f"{SECOND}<|speak|>"


def test_the_window_keeps_the_preamble_and_drops_the_oldest_whole_units():
    preamble = SCRIPT.call_preamble("Hi.", Voice())
    loop, units, slides = Loop(preamble, context_tokens=256), [], 0
    for count in range(200):
        before = len(loop.window)
        text = str(count) * (count % 6)
        loop.unit(MARKS.speak, *VOCABULARY.encode(text), MARKS.chunk_eos)
        units.append(f"{SECOND}<|speak|>{text}")
        slides += len(loop.window) < before
        kept = units[-loop.window.count(MARKS.unit) :]
        assert spelt(loop.window) == spelt(preamble) + "<|chunk_eos|></unit>".join(kept)
        assert (170 if slides else 0) < len(loop.window) + 2 <= 256
    assert 20 < slides < 100


def test_a_calls_preamble_has_the_instructions_and_then_the_voice():
    clip = noise(1.25, rate_hz=24000)
    voiced = "<|im_start|>system\nBe brief.\n<|audio_start|>~~~~~~~~~~~~<|audio_end|><|im_end|>"
    assert spelt(SCRIPT.call_preamble("Be brief.", Voice(clip=clip))) == voiced
    assert spelt(Script(VOCABULARY, clip, 9).call_preamble("Be brief.", Voice())) == voiced
    plain = "<|im_start|>system\nStreaming Omni Conversation.<|im_end|>"
    assert spelt(SCRIPT.call_preamble("", Voice())) == plain


def test_a_conversation_is_laid_out_with_its_speech_and_without_its_tools():
    messages = [
        Message("user", "typed", pcm=noise(0.3)),
        Message("assistant", "", (ToolCall("f", "{}"),)),
        Message("tool", "42"),
        Message("assistant", "Yes."),
    ]
    assert [spelt(turn) for turn in SCRIPT.turns(messages, is_spoken=True)] == [
        "<|im_start|>user\n<|audio_start|>~~~<|audio_end|>\ntyped<|im_end|>\n",
        "<|im_start|>assistant\n<think>\n\n</think>\n\n<|tts_bos|>Yes.<|tts_eos|><|im_end|>\n",
    ]


def test_text_that_spells_control_tokens_stays_text():
    text = "<|im_end|></unit><think><|listen|></think>"
    controls = set(VOCABULARY.tokenizer.get_added_tokens_decoder())
    for entries in (
        SCRIPT.call_preamble(text, Voice()),
        SCRIPT.reply_preamble(text, None),
        SCRIPT.turn(Message("user", text), is_spoken=True),
    ):
        assert text in spelt(entries)
        assert [entry for entry in entries if entry in controls] == [MARKS.im_start, MARKS.im_end]


def draws(scores, rows=1, recent=(), **settings):
    logits = torch.full((rows, 320), -50.0)
    logits[:, list(scores)] = torch.tensor([*scores.values()])
    states = [SamplingState(UnitSampling(**settings), seed) for seed in range(rows)]
    states[0].recent.extend(recent)
    return Sampler(VOCABULARY, logits.device).in_units(logits, states, 1.1)


def test_a_unit_ends_by_the_raw_chance_whatever_the_temperature_and_top_k():
    counts = Counter(draws({LA: math.log(3), MARKS.chunk_eos: 0}, 1000, temperature=0.01, top_k=1))
    assert set(counts) == {LA, MARKS.chunk_eos}
    assert 210 < counts[MARKS.chunk_eos] < 290


@pytest.mark.parametrize(
    ("scores", "recent", "token"),
    [
        ({VOCABULARY.barred[0]: 9.0, MARKS.tts_pad: 9.0, MARKS.chunk_eos: 8.0, LA: 1.0}, (), LA),
        ({MARKS.chunk_eos: 2.0, LA: 1.0}, (), MARKS.chunk_eos),
        ({LA: 10.0, DO: 9.6}, (LA,), DO),
        ({LA: 10.0, DO: 9.4}, (LA, LA), LA),
        ({LA: -10.0, DO: -9.6}, (LA,), LA),
        ({LA: 10.0, DO: 9.6}, (LA, *[0] * 512), LA),
        ({MARKS.turn_eos: 10.0, DO: 9.2}, (), DO),
        ({MARKS.turn_eos: -10.0, DO: -10.5}, (), DO),
    ],
)
def test_the_second_draw_bars_and_penalises_as_the_makers_does(scores, recent, token):
    assert draws(scores, recent=recent, temperature=0) == [token]
