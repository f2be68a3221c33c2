"""Qwen3-TTS's stages, on the dummy's random weights."""

import asyncio
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from duplex.audio.formats import to_pcm16
from duplex.config.errors import ConfigError
from duplex.config.loading import load_config
from duplex.stage.contract import StageError
from duplex.stage.payloads import Say, Voice
from duplex_stages.qwen_speech.payloads import Frame, Primer
from duplex_stages.tts.qwen3.script import Script
from duplex_stages.tts.spoken.pronouncer import Pronouncer
from tests.stages.qwen3_tts import speaking
from tests.stages.qwen3_tts.speaking import CLIP, TRANSCRIPT, Job, advance, said, voiced
from tests.support import tones

TEXTS = "Good morning.", "How are you today?", "Fine."
OTHER_CLIP = to_pcm16(tones.speak("hello ada thank you"))


def scripted(*pieces, usual=40, most=80):
    """The text of each passage, and all the written words."""
    script = Script(Pronouncer("en", {}), lambda text: [*text], usual, most)
    texts, words = [], []
    for piece in [*pieces, None]:
        script.end() if piece is None else script.push(piece)
        while script.can_read or (script.passages and script.passages[0].is_whole):
            script.read()
            if script.passages and script.passages[0].is_whole:
                texts.append("".join((passage := script.passages.popleft()).tokens))
                words += passage.words
    assert script.is_spoken
    return texts, "".join(word.written for word in words)


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("It is **$5**. 😀", ["It is five dollars."]),
        ("- Eggs\n- Milk\nThat is all.", ["Eggs\nMilk\nThat is all."]),
        ("你好，世界。", ["你好，世界。"]),
        (" ... ! ", []),
        ("word " * 40, ["word" + " word" * 16] * 2 + ["word" + " word" * 5]),
    ],
)
def test_text_is_cleaned_and_cut_into_passages(text, spoken):
    assert scripted(text)[0] == spoken


@given(st.lists(st.integers(0, 150), max_size=8))
def test_passages_do_not_depend_on_how_the_text_arrives(cuts):
    text = (
        "It costs $5 million, Dr. Lee said to us. 好的，谢谢。 And then there was a long pause. "
        * 2
    )
    edges = [0, *sorted(cuts), len(text)]
    pieces = [text[start:stop] for start, stop in pairwise(edges)]
    assert scripted(*pieces) == (scripted(text)[0], text.strip())


def test_a_reply_speaks_while_its_text_is_written_and_sits_out_when_there_is_none(talker):
    job, other = (
        Job(talker, Say("Good mor", Voice()), is_whole=False),
        Job(talker, Say("Hi.", Voice())),
    )
    advance(talker, job, other)
    assert (len(job.codes), job.done, other.done) == (len("Good"), False, True)
    job.inbox.append(Say("ning.", Voice()))
    job.input_ended = True
    advance(talker, job)
    assert job.codes == said(talker, "Good morning.").codes


def test_the_first_frame_comes_in_the_first_step(talker):
    advance(talker, job := Job(talker, Say("Hello there.", Voice())), steps=1)
    assert len(job.codes) == 1
    talker.close(job)


def test_the_seed_the_voice_and_the_language_each_change_the_speech(talker):
    ways = [(Voice(), 0), (Voice(), 1), (Voice("serena"), 0), (Voice(language="ja"), 0)]
    assert len({str(said(talker, TEXTS[1], *way).codes) for way in ways}) == len(ways)
    for same in Voice("ryan"), Voice("alloy"), Voice(language="nl"):
        assert said(talker, TEXTS[0], same).codes == said(talker, TEXTS[0]).codes


def test_each_level_has_its_own_sampling_and_the_config_may_fix_the_seed():
    def first_frames(**keys):
        talker = speaking.talker(**keys)
        return [said(talker, "Hi", seed=seed).codes[0] for seed in range(4)]

    for narrow in {"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}:
        frames = first_frames(sampling=narrow)
        assert (len({each[0] for each in frames}), len({str(each) for each in frames})) == (1, 4)
    assert len({str(each) for each in first_frames(**speaking.GREEDY)}) == 1
    assert len({str(each) for each in first_frames(seed=7)}) == 1


def test_more_jobs_than_rows_wait_their_turn(talker, codec):
    narrow, narrow_codec = speaking.talker(batch_size=1), speaking.codec(batch_size=1)
    advance(narrow, *(jobs := [Job(narrow, Say(text, Voice())) for text in TEXTS]))
    assert [job.outputs for job in jobs] == [said(talker, text).outputs for text in TEXTS]
    advance(narrow_codec, *(sounds := [Job(narrow_codec, *job.outputs) for job in jobs]))
    for sound, job in zip(sounds, jobs, strict=True):
        np.testing.assert_array_equal(sound.sound, voiced(codec, job.outputs).sound)


def test_a_clip_is_cloned_once_with_or_without_its_transcript(cloner):
    voices = Voice(clip=OTHER_CLIP), Voice(clip=OTHER_CLIP, transcript="Hello Ada, thank you.")
    with mock.patch.object(cloner.model, "cloner", wraps=cloner.model.cloner) as clone:
        by_vector, in_context, *again = (said(cloner, TEXTS[1], each) for each in voices * 2)
    assert clone.call_count == 2
    assert [job.outputs for job in again] == [by_vector.outputs, in_context.outputs]
    assert by_vector.codes not in (in_context.codes, said(cloner, TEXTS[1]).codes)
    assert [type(job.outputs[0]) for job in (by_vector, in_context)] == [Frame, Primer]


def test_a_failed_clone_fails_only_its_job_and_is_tried_again(cloner):
    voice = Voice(clip=CLIP[2:])
    with mock.patch.object(cloner.model, "cloner", side_effect=ZeroDivisionError):
        advance(cloner, *(jobs := [Job(cloner, Say("Hi.", each)) for each in (voice, Voice())]))
    assert [job.failure for job in jobs] == [
        "the voice cannot be cloned: the server's log says why",
        None,
    ]
    assert said(cloner, "Hi.", voice).codes


def test_a_row_that_overflows_fails_alone(talker):
    jobs = [Job(talker, Say(text, Voice())) for text in TEXTS[:2]]
    advance(talker, *jobs, steps=2)
    with torch.inference_mode():
        talker.model.loop.batcher.shard.store[:, jobs[0].state.reply.row.kv.slots] = torch.nan
    advance(talker, *jobs)
    assert "not finite" in jobs[0].failure
    assert jobs[1].codes == said(talker, TEXTS[1]).codes


@pytest.mark.parametrize("payload", [Frame([1] * 15, []), Frame([2048] * 16, []), Primer([[]])])
def test_the_codec_refuses_frames_of_another_model(codec, payload):
    assert voiced(codec, [payload]).failure == "the codec takes frames of 16 codes below 2048"


def test_the_stages_speak_as_before_after_a_sleep(cloner, codec):
    def speak():
        frames = said(cloner, TEXTS[0], Voice(clip=CLIP, transcript=TRANSCRIPT)).outputs
        return voiced(codec, frames).sound

    before = speak()
    for change in cloner.sleep, codec.sleep, cloner.wake, codec.wake:
        asyncio.run(change())
    np.testing.assert_array_equal(speak(), before)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"task_type": "Base"}, r"Base model has no voices of its own: set voices\.NAME\.clip"),
        ({"model": "Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign"}, r"voices\.NAME\.instructions"),
        ({"voices.a.clip": "a.wav"}, r"voices\.a\.clip: CustomVoice takes speaker and instr"),
        ({"task_type": "Base", "voices.a.transcript": "Hi"}, r"voices\.a\.clip: Base needs it"),
        ({"voices.a.language": "Klingon"}, "is not a language"),
        ({"quantization": "fp16"}, "is for float32 on the cpu"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(keys, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config("qwen3-tts", {f"stages.tts.{key}": value for key, value in keys.items()})


@pytest.mark.parametrize(
    ("name", "stage", "weights"),
    [
        ("qwen3-tts-dummy", "tts", "fp16"),
        ("qwen3-omni-dummy", "talker", "fp16"),
        ("qwen3-tts-dummy", "codec", "none"),
        ("qwen3-tts", "tts", "none"),
    ],
)
def test_by_default_only_a_talker_on_a_cpu_packs_its_weights(name, stage, weights):
    assert load_config(name).stages[stage].weight_format == weights


@pytest.mark.parametrize(("name", "stage"), [("qwen3-tts", "tts"), ("qwen3-omni", "talker")])
@pytest.mark.parametrize("can_pack", [True, False])
def test_a_talker_is_estimated_in_fp16_only_where_torch_can_pack_it(name, stage, can_pack):
    def estimate(quantization):
        keys = {"random_size": "full", "quantization": quantization}
        config = load_config(f"{name}-dummy", {"stages": {stage: keys}})
        return config.stages[stage].footprint().weights_bytes

    with mock.patch("duplex_stages.nn.layers.linear.can_pack_fp16", return_value=can_pack):
        assert estimate("int8") < estimate("auto") <= estimate("none")
        assert (estimate("auto") < estimate("none")) == can_pack


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"voices": {"zoe": {}}}, 'no speaker "zoe"'),
        ({"model": "0.6B", "voices": {"ryan": {"instructions": "Shout."}}}, "follow none"),
        ({"task_type": "Base", "voices": {"a": {"clip": "absent.wav"}}}, "cannot read absent.wav"),
        ({"voices": {"ryan": {"instructions": "Shout. " * 300}}}, "raise context_tokens"),
    ],
)
def test_a_voice_that_could_not_speak_stops_the_start(keys, cause):
    with pytest.raises(StageError, match=cause):
        speaking.talker(random_weights_seed=0, **keys)


def test_only_a_base_model_takes_clips():
    base = {"stages.tts.task_type": "Base", "stages.tts.voices.ada.clip": "ada.wav"}
    for name in "qwen3-tts", "qwen3-tts-dummy":
        custom, cloning = load_config(name).abilities, load_config(name, base).abilities
        assert (custom.clones, next(iter(custom.voices))) == (False, "ryan")
        assert (cloning.clones, cloning.voices) == (True, {"ada": ""})
