"""What an 8-bit KV ring costs in precision, beside the same model with a full one.

python -m benchmarks.kv_int8

PersonaPlex has random weights, and both sides are made to say the same tokens, so that their logits
can be compared at every step. Mimi has its real weights and hears real speech: it is served with a
full ring, but its transformers are the only trained ones here that run on the ring.
"""

from functools import partial
from unittest.mock import patch

import numpy as np
import torch

from duplex.audio.files import read_audio
from duplex.load.questions import BUNDLED
from duplex_stages.codecs.mimi import model as mimi
from duplex_stages.codecs.mimi.format import FRAME_SAMPLES, RATE_HZ
from duplex_stages.codecs.mimi.weights import read_weights
from duplex_stages.hub import ModelFiles
from duplex_stages.nn.layers.linear import place
from duplex_stages.nn.streaming.rows import Rows
from duplex_stages.nn.weights import RandomWeights
from duplex_stages.personaplex.lm.model import LanguageModel, MoshiShape
from tests.stages.personaplex.mimi_probe import revealing_encoder, stream

SHAPE = MoshiShape(256, 704, 8, 2000, 128, 352, 2)
FRAMES, CONTEXT = 300, 200
MIMI_FRAMES = 130  # its ring holds 125


def error(ours, wanted):
    return float((ours - wanted).norm() / wanted.norm())


@torch.inference_mode()
def moshi_logits(dtype, in_8_bits):
    """The text's [frames, tokens], and the eight codes' [8 * frames, codes]."""
    placement = place("cpu", dtype)
    model = LanguageModel(SHAPE, RandomWeights(0), placement)
    rows = Rows(1, placement.device, CONTEXT)
    ring = model.temporal.new_ring(rows, in_8_bits=in_8_bits)
    said = torch.randint(2000, (1 + FRAMES, 17), generator=torch.Generator().manual_seed(0))
    hidden, logits = [], []
    for x in model.temporal.embed(said[1:], said[:-1], torch.arange(FRAMES)).split(1):
        hidden.append(model.temporal(x, ring, rows.alone(0, 1)))
        rows.advance(1, 0)

    def choose(stream, own):
        logits.append(own.float())
        return said[1:, stream]

    model.predict(torch.cat(hidden), choose)
    return logits[0], torch.cat(logits[1:])


def compare_moshi():
    wanted = moshi_logits("float32", False)
    for dtype, in_8_bits in ("float32", True), ("bfloat16", False), ("bfloat16", True):
        cells = [
            f"{name} logits off by {error(ours, exact):.2%}, "
            f"top token the same in {(ours.argmax(1) == exact.argmax(1)).float().mean():.1%}"
            for name, ours, exact in zip(
                ("text", "audio"), moshi_logits(dtype, in_8_bits), wanted, strict=True
            )
        ]
        print(f"PersonaPlex, {dtype}, {'8-bit' if in_8_bits else 'full'} ring:", "; ".join(cells))


def compare_mimi():
    weights, placement = read_weights(ModelFiles("kyutai/mimi")), place("cpu", "float32")
    speech = np.concatenate([read_audio(path, RATE_HZ) for path in sorted(BUNDLED.glob("0*.ogg"))])
    frames = torch.from_numpy(speech[: MIMI_FRAMES * FRAME_SAMPLES]).view(1, MIMI_FRAMES, -1)
    heard = stream(revealing_encoder(weights, placement, 1), frames)
    codes = heard[..., :8].long()
    sound = stream(mimi.MimiDecoder(weights, placement, 1), codes)
    with patch.object(mimi, "KvRing", partial(mimi.KvRing, in_8_bits=True)):
        heard_8 = stream(revealing_encoder(weights, placement, 1), frames)
        sound_8 = stream(mimi.MimiDecoder(weights, placement, 1), codes)
    same = (heard_8[..., :8] == codes).float()
    print(
        f"Mimi, float32, 8-bit ring: latents off by {error(heard_8[..., 8:], heard[..., 8:]):.2%}, "
        f"the first code the same in {same[..., 0].mean():.1%} and all codes in {same.mean():.1%}; "
        f"decoded sound off by {error(sound_8, sound):.2%}"
    )


if __name__ == "__main__":
    compare_moshi()
    compare_mimi()
