"""Qwen3-TTS beside the makers' qwen-tts, on checkpoints with random weights that it writes."""

import json
from unittest import mock

import numpy as np
import pytest
import torch

from duplex.audio.files import write_wav
from duplex.audio.formats import from_pcm16
from duplex.stage.contract import StageError
from duplex.stage.payloads import Say, Voice
from duplex_stages.nn.layers.linear import Placement
from duplex_stages.tts.qwen3 import dummy
from tests.parity import qwen_tts_reference as reference
from tests.stages.qwen3_tts import speaking
from tests.stages.qwen3_tts.speaking import CLIP, GREEDY, TRANSCRIPT, Job, advance, said, voiced

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not reference.IS_INSTALLED, reason="needs `make .venv/.references`"),
]

TEXT = "Well, it's a fine day for a walk by the river, and the café opens early."
LONG_TEXT = f"{TEXT} Quickly, jump over my lazy dog's big box of wax! Why? Just because."
CHINESE = "你好，今天天气很好。我们出去走走吧！"
STYLE = "Speak slowly, in a deep voice."
PAST_THE_WINDOW, FEW = 90, 30
PAUSE_SAMPLES = 12_000 + -(len(CLIP) // 2 + 12_000) % 1920
IN_CONTEXT = {"ref_text": TRANSCRIPT, "pause_samples": PAUSE_SAMPLES}
METHODS = {"CustomVoice": "custom_voice", "VoiceDesign": "voice_design", "Base": "voice_clone"}

# The first of these ends by itself, and the others are stopped.
# Each has the task type, the text, the frames, the feed, our voice, the tag and the makers' keys.
CASES = {
    "speaker": (
        "CustomVoice",
        TEXT,
        PAST_THE_WINDOW,
        "streamed",
        {"speaker": "Serena"},
        "pt-BR",
        {"speaker": "serena", "language": "Portuguese"},
    ),
    "style": (
        "CustomVoice",
        TEXT,
        PAST_THE_WINDOW,
        "whole",
        {"speaker": "ryan", "instructions": STYLE},
        None,
        {"speaker": "ryan", "instruct": STYLE},
    ),
    "dialect": (
        "CustomVoice",
        CHINESE,
        FEW,
        "streamed",
        {"speaker": "eric"},
        "zh-CN",
        {"speaker": "eric", "language": "Chinese"},
    ),
    "design": (
        "VoiceDesign",
        TEXT,
        PAST_THE_WINDOW,
        "whole",
        {"instructions": STYLE},
        "de",
        {"instruct": STYLE, "language": "German"},
    ),
    "design, streamed": (
        "VoiceDesign",
        TEXT,
        FEW,
        "streamed",
        {"instructions": STYLE},
        "nl",
        {"instruct": STYLE},
    ),
    "vector": ("Base", TEXT, FEW, "streamed", {}, None, {}),
    "in context": (
        "Base",
        LONG_TEXT,
        PAST_THE_WINDOW,
        "streamed",
        {},
        "en",
        IN_CONTEXT | {"language": "English"},
    ),
    "in context, short": ("Base", "Well.", FEW, "streamed", {}, None, IN_CONTEXT),
    "in context, whole": ("Base", TEXT, FEW, "whole", {}, None, IN_CONTEXT),
}
FULL_SIZES = "0.6B-Base", "1.7B-Base", "1.7B-CustomVoice"


def tiny_config(task):
    voices = {"voices": {"one": {"clip" if task == "Base" else "instructions": "any"}}}
    table = dummy.model_config(speaking.talker_config(task_type=task, **voices))
    if task == "Base":  # as in the 0.6B models, whose predictor has no projection
        table["talker_config"]["code_predictor_config"]["hidden_size"] = 32
    table["talker_config"]["code_predictor_config"]["num_hidden_layers"] = 2
    return table


def full_keys(name):
    voices = {"voices": {"one": {"clip": "any"}}} if "Base" in name else {}
    return {
        "model": f"Qwen/Qwen3-TTS-12Hz-{name}",
        "random_weights_seed": 0,
        "random_size": "full",
    } | voices


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """One child does all the makers' work, as it is slow to start.

    The weights are stored in bfloat16, as the published Talkers' are, so that our fp16 holds them.
    """
    folder = tmp_path_factory.mktemp("qwen3-tts")
    np.save(folder / "clip.npy", from_pcm16(CLIP))
    write_wav(folder / "clip.wav", from_pcm16(CLIP), 24_000)
    texts = [LONG_TEXT, CHINESE, STYLE, TRANSCRIPT]
    calls = [
        (
            "layout",
            dummy.model_config(speaking.talker_config(**full_keys(name))),
            dummy.codec_config("full"),
        )
        for name in FULL_SIZES
    ]
    calls += [
        ("write", folder / task, tiny_config(task), dummy.codec_config("tiny"), texts, "bfloat16")
        for task in METHODS
    ]
    for name, (task, text, frames, feed, _, _, keys) in CASES.items():
        keys = keys | {"text": text, "non_streaming_mode": feed == "whole"}
        keys |= {"clip": folder / "clip.npy"} if task == "Base" else {}
        calls.append(
            (
                "speak",
                folder / task,
                f"generate_{METHODS[task]}",
                keys,
                frames,
                folder / f"{name}.npz",
            )
        )
    layouts = dict(zip(FULL_SIZES, reference.call(*calls), strict=False))
    (folder / "layouts.json").write_text(json.dumps(layouts))
    return folder


def our_talker(made, task, voice, **keys):
    voice = {"clip": str(made / "clip.wav")} if task == "Base" else voice
    return speaking.talker(model=str(made / task), task_type=task, voices={"one": voice}, **keys)


@pytest.mark.parametrize("name", CASES)
def test_greedy_codes_and_the_waveform_are_the_makers(made, name):
    task, text, frames, feed, voice, tag, keys = CASES[name]
    talker = our_talker(made, task, voice, text_feed=feed, **GREEDY)
    clip = CLIP if task == "Base" else b""
    voice = Voice(clip=clip, language=tag, transcript=keys.get("ref_text", ""))
    job = Job(talker, *(Say(char, voice) for char in text))
    while len(job.codes) < frames and not job.done:
        advance(talker, job, steps=1)
    theirs = np.load(made / f"{name}.npz")
    assert job.codes == theirs["codes"].tolist()
    assert (len(job.codes), job.done) == ((27, True) if name == "speaker" else (frames, False))
    assert all(len(set(book)) > len(book) / 3 for book in zip(*job.codes, strict=True))

    sound = voiced(speaking.codec(model=str(made / task)), job.outputs).sound
    assert 0.01 < sound.std() < np.abs(sound).max() < 0.99
    np.testing.assert_allclose(sound, theirs["sound"], atol=1e-4)


def test_the_codec_loads_as_it_is_published_alone(made):
    frames = said(our_talker(made, "CustomVoice", {"speaker": "ryan"}), "Hi.").outputs[:3]
    homes = made / "CustomVoice", made / "CustomVoice/speech_tokenizer"
    inside, alone = (voiced(speaking.codec(model=str(home)), frames).sound for home in homes)
    assert len(alone) == 3 * 1920
    np.testing.assert_array_equal(inside, alone)


def test_rows_that_join_and_leave_draw_what_they_draw_alone(made):
    budget = {"spare_frames": 4, "frames_per_token": 1}
    talker = our_talker(made, "Base", {}, batch_size=3, budget=budget)
    codec = speaking.codec(model=str(made / "Base"), batch_size=3)
    voices = Voice(), Voice(clip=CLIP, transcript=TRANSCRIPT), Voice(language="fr"), Voice()
    says = [*map(Say, (TEXT, "Why? Just because.", CHINESE, STYLE), voices)]
    alone = [said(talker, say.text, say.voice, seed) for seed, say in enumerate(says)]
    assert len({str(job.codes) for job in alone}) == len(says)

    def staggered(stage, inputs):
        jobs = [cancelled := Job(stage, *inputs[0], seed=9)]
        for seed, payloads in enumerate(inputs):
            jobs.append(Job(stage, *payloads, seed=seed))
            advance(stage, *jobs, steps=3)
            if seed == 2:
                cancelled.done = True
                stage.close(cancelled)
        advance(stage, *jobs)
        return jobs[1:]

    together = staggered(talker, [[say] for say in says])
    assert [job.codes for job in together] == [job.codes for job in alone]
    for job, frames in zip(staggered(codec, [job.outputs for job in alone]), alone, strict=True):
        np.testing.assert_allclose(job.sound, voiced(codec, frames.outputs).sound, atol=1e-4)


@pytest.mark.parametrize("name", FULL_SIZES)
def test_names_and_shapes_are_the_makers_at_full_size(made, name):
    taken = {}

    def take(self, name, *shape):
        taken[name] = [*shape]
        return torch.empty(shape, device="meta")

    def meta(*_, **__):
        return Placement(torch.device("meta"), torch.float32)

    with (
        mock.patch.object(dummy.DummyWeights, "take", take),
        mock.patch("duplex_stages.tts.qwen3.model.place", meta),
        mock.patch("duplex_stages.tts.qwen3.model.FrameLoop"),
        mock.patch("duplex_stages.tts.qwen3.cloning.place", meta),
        mock.patch("duplex_stages.nn.layers.linear.place", meta),
        mock.patch("duplex_stages.codecs.mimi.model.Ticker"),
        mock.patch("duplex_stages.codecs.qwen.decoder.Ticker"),
        mock.patch("duplex_stages.tts.qwen3.voices.Voices._load", return_value="ryan"),
        mock.patch("duplex_stages.tts.qwen3.stage.Qwen3TalkerStage._reply"),
    ):
        speaking.talker(**full_keys(name))
        speaking.codec(random_size="full")
    model, codec = json.loads((made / "layouts.json").read_text())[name]
    used = {key: shape for key, shape in codec.items() if "Base" in name or key[0] == "d"}
    assert taken == model | used
    published = {"0.6B-Base": 915, "1.7B-Base": 1929, "1.7B-CustomVoice": 1917}[name]
    assert round(sum(map(np.prod, model.values())) / 1e6) == published


def test_a_checkpoint_of_another_task_type_is_refused(made):
    with pytest.raises(StageError, match=r'task_type is "CustomVoice", but .* is a Base model'):
        speaking.talker(model=str(made / "Base"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 1}, "tensors that its architecture lacks.*layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor talker.model.layers.2"),
        ({"intermediate_size": 7}, "has shape"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_code_groups": 8}, "draws 8 codes below 2048, but its codec takes 16"),
        ({"spk_id": {"ada": 3000}}, 'no speaker "ryan".* ada'),
    ],
)
def test_a_checkpoint_that_differs_from_its_config_is_refused(made, tmp_path, change, cause):
    for path in (made / "CustomVoice").iterdir():
        (tmp_path / path.name).symlink_to(path)
    config = json.loads((file := tmp_path / "config.json").read_text())
    config["talker_config"] |= change
    file.unlink()
    file.write_text(json.dumps(config))
    with pytest.raises(StageError, match=cause):
        speaking.talker(model=str(tmp_path))
