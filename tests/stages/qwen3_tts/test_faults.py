"""Each test is a fault that users of Qwen3-TTS report. The weights are bent to commit it."""

from unittest import mock

import numpy as np
import pytest
from structlog.testing import capture_logs

from duplex.stage.contract import StageError
from duplex.stage.payloads import Say, Voice, Word
from duplex_stages.qwen_speech.payloads import Frame, Primer
from duplex_stages.tts.qwen3.dummy import DummyWeights
from tests.stages.qwen3_tts import speaking
from tests.stages.qwen3_tts.speaking import CLIP, TRANSCRIPT, Job, advance, said, voiced

END_CODE = 2150
FRAMES = np.random.default_rng(0).integers(2048, size=(80, 16)).tolist()
CLONE = Voice(clip=CLIP, transcript=TRANSCRIPT)


def never_ending(**keys):
    """The dummy ends as soon as it may. This one has the same pull away from the end."""
    take = DummyWeights.take

    def bent(self, name, *shape):
        tensor = take(self, name, *shape)
        if name == "talker.codec_head.weight":
            tensor[END_CODE] *= -1
        return tensor

    with mock.patch.object(DummyWeights, "take", bent):
        return speaking.talker(**keys)


@pytest.fixture(scope="module")
def runaway():
    return never_ending()


def passages(job):
    return 1 + sum(isinstance(each, Primer) for each in job.outputs)


def test_a_talker_that_never_stops_is_cut_off_and_that_is_reported(runaway):
    with capture_logs() as log:
        job = said(runaway, "Hi.")
    assert (len(job.codes), job.reason, job.text) == (40 + 12 * 3, "length", "Hi.")
    assert [line["frames"] for line in log if "did not stop" in line["event"]] == [76]
    assert runaway.model.loop.batcher.pool.free == 8 * 2048


def test_the_text_after_a_runaway_is_still_spoken():
    talker = never_ending(passage_tokens=4, budget={"spare_frames": 2, "frames_per_token": 1})
    job = said(talker, text := "It ran on. But this sentence has its own turn.")
    assert (job.text, passages(job), job.reason) == (text, 2, "length")


def test_a_runaway_ends_with_its_context_whatever_its_budget(runaway):
    with mock.patch.object(runaway.model.loop, "context", 30):
        job = said(runaway, "Hi.")
    assert job.reason == "length"
    assert 3 < len(job.codes) < 30


def test_a_tiny_text_cannot_babble_for_ten_seconds(runaway):
    assert len(said(runaway, "A").codes) * 0.08 < 5


def test_slow_speech_is_not_cut_off(runaway):
    job = Job(runaway, Say("Slow.", Voice()))
    advance(runaway, job, steps=90)  # users found 6 frames a token, and at least 75, too few
    assert not job.done
    runaway.close(job)


def test_a_short_first_clause_is_not_spoken_by_itself(talker):
    job = Job(talker, Say("Oh. ", Voice()), is_whole=False)
    advance(talker, job)
    job.inbox.append(Say("I see.", Voice()))
    job.input_ended = True
    advance(talker, job)
    assert job.codes == said(talker, "Oh. I see.").codes
    assert passages(job) == 1


@pytest.mark.parametrize(
    ("first", "rest"),
    [("Let me check.", " It is."), ("Sure!", " Yes."), ("好的。", "谢谢。")],
)
def test_a_sentence_is_spoken_to_its_end_if_the_text_stalls_after_it(talker, first, rest):
    job = Job(talker, Say(first, Voice()), is_whole=False)
    advance(talker, job)
    with mock.patch("time.monotonic", return_value=job.state.reply.pause_at):
        advance(talker, job)
    assert (job.codes, job.text, job.done) == (said(talker, first).codes, first, False)
    job.inbox.append(Say(rest, Voice()))
    job.input_ended = True
    advance(talker, job)
    assert (job.text, passages(job), job.done) == (first + rest, 2, True)


@pytest.mark.parametrize("text", ["Let me", "It is 3.", "Yes. Well,"])
def test_a_text_that_stalls_within_a_sentence_is_waited_for(talker, text):
    advance(talker, job := Job(talker, Say(text, Voice()), is_whole=False))
    assert talker.wake_at() == np.inf
    talker.close(job)


def test_the_speech_cannot_end_before_its_last_word_has_been_read(talker, codec):
    job = said(talker, text := "The dummy would end at any frame.")
    assert len(job.codes) == len(text)  # it has a token for each byte
    speech = voiced(codec, job.outputs)
    assert (len(speech.sound), speech.text) == (1920 * len(text), text)


def test_a_model_that_would_end_at_once_still_makes_a_sound():
    assert len(said(speaking.talker(text_feed="whole"), "Hello there.").codes) == 2


@pytest.mark.parametrize(("silent", "trim_ms", "kept"), [(3, 2000, 5), (3, 0, 8), (6, 160, 6)])
def test_silence_is_dropped_from_the_start_and_only_there(silent, trim_ms, kept):
    codec = speaking.codec(trim_ms=trim_ms)
    levels = iter([0.001] * silent + [0.2] + [0] * (7 - silent))
    frames = [Frame(codes, [Word(f" {at}", 0, 9)]) for at, codes in enumerate(FRAMES[:8])]
    with mock.patch.object(type(codec._decoder), "__call__") as decode:
        decode.side_effect = lambda *_: [np.full(1920, next(levels), np.float32)]
        speech = voiced(codec, frames)
    assert (len(speech.sound), speech.text) == (kept * 1920, " 0 1 2 3 4 5 6 7")


def test_the_clauses_of_a_reply_are_one_sequence(talker):
    assert passages(said(talker, "Yes, of course. We open at nine; come then! Is that all?")) == 1


def test_a_long_text_begins_afresh_at_the_end_of_a_sentence():
    sentences = ["Well, first, Dr. Lee.", "Then there is the second one here. Bye."]
    talker = speaking.talker(passage_tokens=10, **speaking.GREEDY)
    job = said(talker, " ".join(sentences), english := Voice(language="en"))
    assert passages(job) == 2
    assert job.codes == [frame for each in sentences for frame in said(talker, each, english).codes]


def test_a_designed_voice_is_not_begun_afresh_while_there_is_room():
    voices = {"calm": {"instructions": "A calm, low voice."}}
    talker = speaking.talker(task_type="VoiceDesign", voices=voices, passage_tokens=10)
    assert passages(said(talker, "This is the first, and it is long. " * 2)) == 1


def test_a_clip_is_heard_whole_and_then_half_a_second_of_silence(cloner):
    primer = said(cloner, "Hi.", CLONE).outputs[0]
    assert len(primer.codes) == -(-(len(CLIP) // 2 + 12_000) // 1920)


@pytest.mark.parametrize("transcript", ["Red.", TRANSCRIPT * 9])
def test_a_transcript_that_cannot_be_the_clips_is_not_used(cloner, clip_file, transcript):
    with capture_logs() as log:
        job = said(cloner, "Hello.", Voice(clip=CLIP, transcript=transcript))
    assert job.outputs == said(cloner, "Hello.", Voice(clip=CLIP)).outputs
    assert any("cloned without it" in line["event"] for line in log)
    voices = {"ada": {"clip": clip_file, "transcript": transcript}}
    with pytest.raises(StageError, match=r"voices\.ada\.transcript: .* too short or too long"):
        speaking.talker(task_type="Base", voices=voices)


def test_a_primed_stream_goes_on_as_one_pass_would_and_plays_none_of_the_clip(codec):
    frames = [Frame(codes, []) for codes in FRAMES]
    whole = voiced(codec, frames).sound
    for steps in (80 + 1, 5 + 1):  # the second time, the state after the clip has been kept
        job = Job(codec, Primer(FRAMES[:75]), *frames[75:])
        advance(codec, job, steps=steps)
        assert job.done
        np.testing.assert_array_equal(job.sound, whole[75 * 1920 :])
    assert np.abs(voiced(codec, frames[75:]).sound - job.sound).max() > 0.01


def test_frames_give_the_same_sound_however_they_arrive(codec):
    frames = [Frame(codes, []) for codes in FRAMES[:20]]
    job = Job(codec, frames[0], is_whole=False)
    for start, stop in [(1, 2), (2, 9), (9, 20)]:
        advance(codec, job)
        assert len(job.sound) == start * 1920  # each has left at once
        job.inbox += frames[start:stop]
    job.input_ended = True
    advance(codec, job)
    np.testing.assert_array_equal(job.sound, voiced(codec, frames).sound)
