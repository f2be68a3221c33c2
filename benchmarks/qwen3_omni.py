"""A frame of Qwen3-Omni's speech beside transformers, with random weights at the published widths.

python -m benchmarks.qwen3_omni [--layers 20]

A frame is one pass of the Talker and fifteen of the code predictor. Both sides have the same
weights, and each row has its own text. Each of the Talker's 20 layers takes 0.6 GB in float32.
"""

import math
import time
import warnings
import zlib
from unittest.mock import Mock, patch

import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

from benchmarks.qwen3_frames import ROWS, frame_parser, show, show_header
from duplex.stage.payloads import Sampling
from duplex_stages.qwen_omni import dummy
from duplex_stages.qwen_omni.config import TalkerConfig
from duplex_stages.qwen_omni.payloads import MARK_ROWS, Embeddings, TalkerPrompt, TalkerText
from duplex_stages.qwen_omni.talker.stage import TalkerStage
from tests.parity.qwen_omni_reference import reference_config
from tests.stages.jobs import FakeJob

PROMPT_TOKENS = 16


class PooledWeights(dummy.DummyWeights):
    """Every tensor is cut from one pool of noise, since drawing billions would take minutes."""

    def __init__(self):
        self._pool = torch.randn(2**27, generator=torch.Generator().manual_seed(0))

    def __contains__(self, name):
        return name.endswith("experts.gate_up_proj")

    def take(self, name, *shape):
        noise = self._pool[zlib.crc32(name.encode()) % 2**24 :][: math.prod(shape)].view(shape)
        if len(shape) == 1:
            noise = noise / 10 + name.endswith("weight")
        elif "embedding" not in name:
            noise = noise / math.sqrt(shape[-1])
        return noise.bfloat16()  # as the published weights are


def their_frames(table, weights, dtype, frames):
    config = reference_config(table).talker_config
    with no_init_weights():
        talker = transformers.Qwen3OmniMoeTalkerForConditionalGeneration._from_config(
            config, dtype=getattr(torch, dtype)
        )
    for name, parameter in talker.eval().requires_grad_(False).named_parameters():
        parameter.copy_(weights.take(f"talker.{name}", *parameter.shape))
    stamps, size = [], config.text_config.vocab_size
    talker.register_forward_hook(lambda *_: stamps.append(time.monotonic()))
    for rows in ROWS:
        stamps.clear()
        prompt, text, pad = (
            torch.randn(rows, length, config.text_config.hidden_size, dtype=talker.dtype)
            for length in (PROMPT_TOKENS + 9, frames + 1, 1)
        )
        talker.generate(
            inputs_embeds=prompt,
            attention_mask=torch.ones(prompt.shape[:2], dtype=torch.long),
            trailing_text_hidden=text,
            tts_pad_embed=pad,
            max_new_tokens=frames + 1,
            do_sample=True,
            top_k=50,
            temperature=0.9,
            repetition_penalty=1.05,
            suppress_tokens=[*range(size - 1024, size)],
            output_hidden_states=True,
            return_dict_in_generate=True,
        )
        yield rows, [np.diff(stamps)]


def our_frames(table, weights, quantization, frames, states):
    """`states` gains the Talker's last state for each of the rows' prompts."""
    keys = {"threads": torch.get_num_threads(), "quantization": quantization}
    with (
        patch.object(dummy, "config", return_value=table),
        patch.object(dummy, "DummyWeights", return_value=weights),
    ):
        stage = TalkerStage(TalkerConfig(kind="", random_weights_seed=0, **keys))
    torch.manual_seed(0)
    talker = stage.talker.loop.talker
    talker.draw = Mock(wraps=talker.draw)

    def embeddings(count):
        return Embeddings.of(torch.randn(count, table["talker_config"]["thinker_hidden_size"]))

    for rows in ROWS:
        jobs, stamps = [], []
        for seed in range(rows):
            heard, is_media = embeddings(PROMPT_TOKENS + MARK_ROWS), [False] * PROMPT_TOKENS
            prompt = TalkerPrompt("ethan", Sampling(), heard, is_media, [])
            jobs.append(job := FakeJob([prompt, TalkerText("", embeddings(frames + 1))], seed))
            job.state = stage.open(job)
        for _ in range(frames + 1):
            stage.step(jobs)
            stamps.append(time.monotonic())
        states[quantization] = talker.draw.call_args_list[-frames - 1].args[0]
        for job in jobs:
            assert len(job.outputs) == frames + 1
            stage.close(job)
        yield rows, [np.diff(stamps)]


def main():
    arguments = frame_parser(__doc__, layers=8).parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "Passing `repetition_penalty`")
    table, weights = dummy.config("full"), PooledWeights()
    table["talker_config"]["text_config"]["num_hidden_layers"] = arguments.layers
    show_header("Talker")
    frames, states = arguments.frames, {}
    for dtype in arguments.theirs:
        show(f"transformers, {dtype}", dict(their_frames(table, weights, dtype, frames)))
    for each in arguments.ours:
        show(f"ours, quantization = {each}", dict(our_frames(table, weights, each, frames, states)))
    if (exact := states.pop("none", None)) is not None:
        for name, state in states.items():
            print(
                f"{name} changes the Talker's state by {(state - exact).norm() / exact.norm():.2%}"
            )


if __name__ == "__main__":
    main()
