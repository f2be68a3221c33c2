"""Code2Wav's files in the published layout, with seeded random weights."""

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from onnx import numpy_helper, parser

from duplex.audio.files import write_wav
from duplex_stages.minicpmo.code2wav import stand_ins
from duplex_stages.minicpmo.code2wav.config import (
    RATE_HZ,
    DitShape,
    FlowEncoderShape,
    FlowShape,
    HiftShape,
    SolverShape,
)
from duplex_stages.minicpmo.code2wav.features import FBANK_BINS, TOKENIZER_BINS
from duplex_stages.minicpmo.code2wav.hift import Hift
from duplex_stages.minicpmo.code2wav.vocoder import Vocoder
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import place

TINY = (
    FlowShape(
        input_size=32,
        vocab_size=6561,
        spk_embed_dim=192,
        encoder=FlowEncoderShape(
            output_size=32, attention_heads=2, linear_units=48, num_blocks=2, num_up_blocks=2
        ),
        decoder=SolverShape(estimator=DitShape(hidden_size=32, depth=2, num_heads=2, head_dim=8)),
    ),
    HiftShape(width=16, pitch_width=24),
)


def published(dit_layers=16, encoder_layers=6, up_layers=4, hift_width=512):
    """The published widths. HiFT's depth is fixed, so only its width can make it cheaper."""
    encoder = FlowEncoderShape(
        output_size=512,
        attention_heads=8,
        linear_units=2048,
        num_blocks=encoder_layers,
        num_up_blocks=up_layers,
    )
    dit = DitShape(hidden_size=512, depth=dit_layers, num_heads=8, head_dim=64)
    flow = replace(TINY[0], input_size=512, encoder=encoder, decoder=SolverShape(estimator=dit))
    return flow, HiftShape(hift_width, hift_width)


class Kept(stand_ins.TameWeights):
    def __init__(self, seed):
        super().__init__(seed)
        self.tensors = {}

    def take(self, name, *shape):
        self.tensors[name] = super().take(name, *shape)
        return self.tensors[name]


def write_token2wav(folder, shapes=TINY, seed=0):
    """Write assets/token2wav and the default voice. The two ONNX graphs are small stand-ins."""
    shape, hift_shape = shapes
    flow, hift, placement = Kept(seed), Kept(seed), place("cpu", "float32")
    Vocoder(Layers(flow, placement), shape, Hift(Layers(hift, placement), hift_shape), 1)
    # A pitch around the threshold, so that some frames are voiced and some are not.
    pitch = hift.tensors["f0_predictor.classifier.weight"]
    pitch.sub_(1).mul_(1000 / hift_shape.pitch_width**0.5)

    assets = folder / "assets" / "token2wav"
    assets.mkdir(parents=True, exist_ok=True)
    (assets / "flow.yaml").write_text(_flow_yaml(shape))
    torch.save(flow.tensors, assets / "flow.pt")
    torch.save(dict(_weight_normed(hift.tensors)), assets / "hift.pt")
    (assets / "speech_tokenizer_v2_25hz.onnx").write_bytes(_tokenizer(seed, shape))
    (assets / "campplus.onnx").write_bytes(_campplus(seed, shape))
    write_wav(folder / "assets" / "HT_ref_audio.wav", stand_ins.clip(seed), RATE_HZ)
    return folder


def _tokenizer(seed, shape):
    return _graph(
        f"""(float[1, {TOKENIZER_BINS}, T] mel, int32[1] length) => (int64[1, N] codes) {{
            scores = Conv<strides = [4]>(mel, weight)
            codes = ArgMax<axis = 1, keepdims = 0>(scores)
        }}""",
        seed,
        (min(shape.vocab_size, 256), TOKENIZER_BINS, 4),
    )


def _campplus(seed, shape):
    return _graph(
        f"""(float[1, T, {FBANK_BINS}] fbank) => (float[1, {shape.spk_embed_dim}] speaker) {{
            mixed = MatMul(fbank, weight)
            speaker = ReduceMax<axes = [1], keepdims = 0>(mixed)
        }}""",
        seed,
        (FBANK_BINS, shape.spk_embed_dim),
    )


def _graph(text, seed, weight_shape):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> stand_in {text}')
    weight = np.random.default_rng(seed).standard_normal(weight_shape, np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "weight"))
    return model.SerializeToString()


def _weight_normed(tensors):
    for name, tensor in tensors.items():
        if tensor.ndim == 3 and not name.startswith("source_downs"):
            at = f"generator.{name.removesuffix('weight')}parametrizations.weight"
            yield f"{at}.original0", tensor.norm(dim=(1, 2), keepdim=True)
            yield f"{at}.original1", 3 * tensor
        else:
            yield f"generator.{name}", tensor


def _flow_yaml(shape):
    def lines(struct, indent):
        pairs = msgspec.structs.asdict(struct).items()
        return "\n".join(f"{' ' * indent}{key}: {value}" for key, value in pairs)

    return f"""\
flow: !new:cosyvoice2.flow.flow.CausalMaskedDiffWithXvec
    input_size: {shape.input_size}
    output_size: 80
    spk_embed_dim: {shape.spk_embed_dim}
    output_type: 'mel'
    vocab_size: {shape.vocab_size}
    encoder: !new:cosyvoice2.transformer.upsample_encoder_v2.UpsampleConformerEncoderV2
        input_size: {shape.input_size}
{lines(shape.encoder, 8)}
    decoder: !new:cosyvoice2.flow.flow_matching.CausalConditionalCFM
        inference_cfg_rate: {shape.decoder.inference_cfg_rate}
        estimator: !new:cosyvoice2.flow.decoder_dit.DiT
            in_channels: 320
            out_channels: 80
{lines(shape.decoder.estimator, 12)}
"""
