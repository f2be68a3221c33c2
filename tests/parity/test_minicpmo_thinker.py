"""Both Thinker stages are compared with transformers, which reads a sequence written out by hand.

The sequences follow the makers' layout, in github.com/OpenBMB/MiniCPM-o-Demo at 28b60cf. A duplex
call is their `DuplexCapability`. A turn-based one is their `streaming_prefill` and
`streaming_generate` with whole clips and `omni_mode` off, which puts a newline between the parts of
a message as their `chat` does. The stage is told what to draw and nothing else, so its logits match
only if it lays the sequence out in the same way.
"""

import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.audio.resample import resample
from duplex.stage.payloads import (
    CLIP_RATE_HZ,
    AudioPart,
    Briefing,
    Hush,
    Message,
    Picture,
    Prompt,
    Sound,
    Voice,
)
from duplex_stages.hub import ModelFiles
from duplex_stages.minicpmo.checkpoint import default_clip
from duplex_stages.minicpmo.thinker.sampling import Sampler
from duplex_stages.nn.weights import Checkpoint
from tests.parity.test_minicpmo_audio_encoder import Reference, signal
from tests.parity.test_minicpmo_vision import Eye
from tests.stages.minicpmo.checkpoints import (
    REAL,
    reference_thinker,
    write_default_clip,
    write_random,
)
from tests.stages.minicpmo.talking import run
from tests.stages.minicpmo.thinking import Job, hidden, photo, thinker, turn_thinker

TOLERANCE = {"atol": 5e-3, "rtol": 2e-3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    if REAL:
        return REAL
    write_random(folder := tmp_path_factory.mktemp("minicpmo"))
    write_default_clip(folder, signal(1.5))
    return str(folder)


@pytest.fixture(scope="module")
def qwen(model):
    files = ModelFiles(model)
    qwen = reference_thinker(json.loads(files.get("config.json").read_text()))["llm"]
    weights = Checkpoint(files, prefixes=("llm.",))
    for name, tensor in qwen.eval().requires_grad_(False).state_dict().items():
        tensor.copy_(weights.take(f"llm.{name}", *tensor.shape))
    weights.finish()
    return qwen


@pytest.fixture(scope="module")
def whisper(model):
    return Reference.load(model)


@pytest.fixture(scope="module")
def default_voice(model, whisper):
    clip = from_pcm16(to_pcm16(default_clip(ModelFiles(model))))
    return whisper.whole(resample(clip, CLIP_RATE_HZ, 16000))


class Expected:
    """An `Expected` is the sequence that the makers' code would give the model."""

    def __init__(self, model, qwen):
        self._tokenizer = Tokenizer.from_file(str(ModelFiles(model).get("tokenizer.json")))
        self._qwen = qwen
        self._embeddings = []
        self._draws = []  # the position that each is drawn from, and the token
        self._spoken = []  # the position of each token that goes to the Talker, and the token
        self._logits = []  # those that the stage drew from

    def given(self, *parts):
        """Add text, in which special tokens are spelt out, and embeddings of audio or a tile."""
        table = self._qwen.model.embed_tokens.weight
        for part in parts:
            self._embeddings += table[self._encode(part)] if isinstance(part, str) else part

    def drawn(self, text, *, read_as=None, spoken=False):
        """Add what the model chooses. The makers may put another token in its place."""
        for token, read in zip(self._encode(text), self._encode(read_as or text), strict=True):
            self._draws.append((len(self._embeddings) - 1, token))
            if spoken:
                self._spoken.append((len(self._embeddings), token))
            self._embeddings.append(self._qwen.model.embed_tokens.weight[read])

    def draw(self, logits, *_):
        """Stand in for the stage's sampler."""
        self._logits.append(logits[0].clone())
        return [self._draws[len(self._logits) - 1][1]]

    def check(self, job):
        """Compare every logit that was drawn from, and every state that was handed on."""
        inputs = torch.stack(self._embeddings)[None]
        states = self._qwen.model(inputs_embeds=inputs).last_hidden_state[0]
        theirs = self._qwen.lm_head(states[[at for at, _ in self._draws]])
        torch.testing.assert_close(torch.stack(self._logits), theirs, **TOLERANCE)
        tokens = [token for thought in job.thoughts for token in thought.tokens]
        assert tokens == [token for _, token in self._spoken]
        ours = [state for thought in job.thoughts for state in hidden(thought)]
        for state, (at, _) in zip(ours, self._spoken, strict=True):
            np.testing.assert_allclose(state, states[at], **TOLERANCE)

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids


@pytest.fixture
def expected(model, qwen):
    return Expected(model, qwen)


@pytest.mark.parametrize(
    ("instructions", "shown"), [("Be brief.", "Be brief."), ("", "Streaming Omni Conversation.")]
)
def test_a_duplex_call_matches_qwen3_on_the_makers_layout(
    model, whisper, default_voice, expected, monkeypatch, instructions, shown
):
    samples = signal(6, seed=2)
    seconds = whisper.streamed(samples)
    expected.given(f"<|im_start|>system\n{shown}\n<|audio_start|>", default_voice)
    expected.given("<|audio_end|><|im_end|>")
    # The model is made to listen as the call opens.
    expected.given("<unit>", seconds[0], "<|listen|></unit>")
    # It begins a turn.
    expected.given("<unit>", seconds[1])
    expected.drawn("<|speak|>")
    expected.drawn(" la do", spoken=True)
    expected.drawn("<|chunk_eos|>")
    # It may not listen until it has ended that turn.
    expected.given("</unit><unit>", seconds[2])
    expected.drawn("<|listen|>", read_as="<|tts_bos|>")
    expected.drawn(" me<|turn_eos|>", spoken=True)
    expected.drawn("<|chunk_tts_eos|>")
    # It begins another, and is interrupted.
    expected.given("</unit><unit>", seconds[3])
    expected.drawn("<|speak|>")
    expected.drawn(" no", spoken=True)
    expected.drawn("<|chunk_eos|>")
    expected.given("</unit><unit>", seconds[4], "<|turn_eos|><|listen|>")
    # It chooses to listen.
    expected.given("</unit><unit>", seconds[5])
    expected.drawn("<|listen|>")

    stage = thinker(model=model, random_weights_seed=None, opening_units=1, prefill_tokens=16)
    monkeypatch.setattr(Sampler, "in_units", expected.draw)
    job = Job(stage, Briefing(instructions))
    sounds = [Sound(to_pcm16(second)) for second in samples.reshape(-1, 16000)]
    for payload in [*sounds[:4], Hush(), *sounds[4:]]:
        job.inbox.append(payload)
        run(stage, job)
    expected.check(job)


def answer(model, expected, monkeypatch, prompt):
    stage = turn_thinker(model=model, random_weights_seed=None)
    monkeypatch.setattr(Sampler, "in_replies", expected.draw)
    run(stage, job := Job(stage, prompt))
    assert job.outcome == "complete"
    return job


def test_a_spoken_reply_matches_qwen3_on_the_makers_layout(
    model, whisper, default_voice, expected, monkeypatch
):
    first, second = signal(2.3, seed=2), signal(1.1, seed=3)
    expected.given(
        "<|im_start|>system\nClone the voice in the provided audio prompt.\n<|audio_start|>",
        default_voice,
        "<|audio_end|>\nAs an assistant, you will speak using this voice style.\n"
        "Be brief.<|im_end|>\n"
        "<|im_start|>user\n<|audio_start|>",
        whisper.whole(first),
        "<|audio_end|><|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n<|tts_bos|>A bird.<|tts_eos|><|im_end|>\n"
        "<|im_start|>user\n<|audio_start|>",
        whisper.whole(second),
        "<|audio_end|>\nAnd this?<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n<|tts_bos|>",
    )
    expected.drawn(" la do me no" * 3, spoken=True)  # more than the ten tokens of one block
    expected.drawn("<|tts_eos|>")

    messages = [
        Message("system", "Be brief."),
        Message("user", "", pcm=to_pcm16(first)),
        Message("assistant", "A bird."),
        Message("user", "And this?", pcm=to_pcm16(second)),
    ]
    expected.check(answer(model, expected, monkeypatch, Prompt(messages, Voice())))


def test_a_written_reply_matches_qwen3_on_the_makers_layout(model, expected, monkeypatch):
    expected.given(
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nSing.<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    expected.drawn(" la do<|im_end|>")

    messages = [Message("system", "Be brief."), Message("user", "Sing.")]
    expected.check(answer(model, expected, monkeypatch, Prompt(messages)))


def test_camera_frames_stand_before_their_units_audio(
    model, whisper, default_voice, expected, monkeypatch
):
    samples, eye = signal(3, seed=2), Eye.load(model)
    seconds, large, small = whisper.streamed(samples), photo(480, 640), photo(320, 240, seed=1)
    overview, upper, lower = eye.see(large, (392, 518), (546, 728), rows=2)
    expected.given("<|im_start|>system\nLook.\n<|audio_start|>", default_voice)
    expected.given("<|audio_end|><|im_end|><unit><image>", overview, "</image>")
    expected.given("<slice>", upper, "</slice><slice>", lower, "</slice>", seconds[0])
    expected.drawn("<|listen|>")
    expected.given("</unit><unit>", seconds[1])
    expected.drawn("<|listen|>")
    expected.given("</unit><unit><image>", *eye.see(small, (518, 392)), "</image>", seconds[2])
    expected.drawn("<|listen|>")

    stage = thinker(model=model, random_weights_seed=None, opening_units=0, max_slices=2)
    monkeypatch.setattr(Sampler, "in_units", expected.draw)
    first, second, third = (Sound(to_pcm16(each)) for each in samples.reshape(-1, 16000))
    job = Job(stage, Briefing("Look."), Picture(large), first, second, Picture(small), third)
    run(stage, job)
    expected.check(job)


def test_a_picture_stands_where_its_message_has_it(model, whisper, expected, monkeypatch):
    speech, picture = signal(1.1, seed=3), photo(800, 800)
    overview, *cells = Eye.load(model).see(picture, (448, 448), (896, 896), rows=2, columns=2)
    expected.given("<|im_start|>user\nHere.\n<image>", overview, "</image>")
    expected.given("<slice>", cells[0], "</slice><slice>", cells[1], "</slice>\n")
    expected.given("<slice>", cells[2], "</slice><slice>", cells[3], "</slice>\n")
    expected.given("<|audio_start|>", whisper.whole(speech), "<|audio_end|><|im_end|>\n")
    expected.given("<|im_start|>assistant\n<think>\n\n</think>\n\n")
    expected.drawn(" la do<|im_end|>")

    message = Message.of("user", ["Here.", picture, AudioPart.of(to_pcm16(speech))])
    expected.check(answer(model, expected, monkeypatch, Prompt([message])))
