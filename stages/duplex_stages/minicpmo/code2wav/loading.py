"""Code2Wav is built from stand-ins, or from a checkpoint's assets, which are read only as data."""

import msgspec
import torch
import yaml
from torch import Tensor

from duplex.audio.formats import Samples
from duplex.stage.contract import StageError
from duplex_stages.hub import ModelFiles
from duplex_stages.minicpmo.checkpoint import CODE2WAV, Asset, CheckpointPart, default_clip
from duplex_stages.minicpmo.code2wav import stand_ins
from duplex_stages.minicpmo.code2wav.config import SILENCE, Code2WavConfig, FlowShape, HiftShape
from duplex_stages.minicpmo.code2wav.features import Analyser, FeatureExtractor
from duplex_stages.minicpmo.code2wav.hift import Hift
from duplex_stages.minicpmo.code2wav.vocoder import Vocoder
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import Placement, place
from duplex_stages.nn.tensor_files import StrictWeights

# How torch names the gain and direction of a normed weight, and how it used to.
_NORMED = (
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ("weight_g", "weight_v"),
)


class _PlainLoader(yaml.SafeLoader):
    """A `_PlainLoader` reads a `!new:` tag as a table of arguments, and builds no object."""


_PlainLoader.add_multi_constructor("!new:", lambda own, _, node: own.construct_mapping(node, True))


class _FlowFile(msgspec.Struct):
    """A `_FlowFile` is the top level of flow.yaml."""

    flow: FlowShape


def read_flow_shape(files: ModelFiles) -> FlowShape:
    with files.reading(Asset.FLOW_SHAPE) as path:
        tables = yaml.load(path.read_bytes(), _PlainLoader)
    try:
        return msgspec.convert(tables, _FlowFile).flow
    except msgspec.ValidationError as error:
        raise StageError(f'cannot run the flow.yaml of "{files.name}": {error}') from None


class TorchFile(StrictWeights[Tensor]):
    """A `TorchFile` reads a .pt file, and multiplies out its normed weights."""

    def __init__(self, files: ModelFiles, asset: Asset) -> None:
        with files.reading(asset) as path:
            stored = torch.load(path, map_location="cpu", weights_only=True)
            tensors = {name.removeprefix("generator."): t.float() for name, t in stored.items()}
            for gain, direction in _NORMED:
                for at in [name.removesuffix(gain) for name in tensors if name.endswith(gain)]:
                    weight = tensors.pop(at + direction)
                    lengths = torch.linalg.vector_norm(weight, dim=(1, 2), keepdim=True)
                    tensors[f"{at}weight"] = weight * (tensors.pop(at + gain) / lengths)
        self._tensors: dict[str, Tensor] = tensors
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        super().__init__(f'{path.name} of "{files.name}"', shapes)

    def _read(self, name: str) -> Tensor:
        return self._tensors.pop(name)


def load(config: Code2WavConfig) -> tuple[Vocoder, FeatureExtractor, Samples]:
    """Return the models, and the default voice's clip."""
    placement = place(config.device, "float32", blocked=True)
    if placement.device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # or convolutions keep only 10 bits
    part = CheckpointPart(config, CODE2WAV)
    if files := part.files:
        vocoder = read_vocoder(files, placement, config.solver_steps)
        assets = Asset.SPEECH_TOKENIZER, Asset.SPEAKER_ENCODER
        analysers = [_read_analyser(files, asset, config.voice_threads) for asset in assets]
        shape, clip = vocoder.shape, default_clip(files)
    else:
        seed, (shape, widths) = config.random_weights_seed or 0, stand_ins.SIZES[config.random_size]
        layers, clip = Layers(stand_ins.TameWeights(seed), placement), stand_ins.clip(seed)
        vocoder = Vocoder(layers, shape, Hift(layers, widths), config.solver_steps)
        analysers = [stand_ins.tokenizer(seed, shape), stand_ins.campplus(seed, shape)]
    if shape.code_rate_hz != part.codec_rate_hz:
        raise StageError(
            f"codec_rate_hz is {part.codec_rate_hz}, but the flow takes {shape.code_rate_hz:g} "
            "codes a second"
        )
    if shape.vocab_size <= SILENCE:
        raise StageError(f"the flow has {shape.vocab_size} codes, and so not {SILENCE} for silence")
    return vocoder, FeatureExtractor(shape, *analysers), clip


def _read_analyser(files: ModelFiles, asset: Asset, threads: int) -> Analyser:
    from duplex_stages.ort.session import open_session  # `make gpu` has no room for its wheel

    with files.reading(asset) as path:
        session = open_session(path, "cpu", threads)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def read_vocoder(files: ModelFiles, placement: Placement, solver_steps: int) -> Vocoder:
    shape = read_flow_shape(files)
    flow, hift = TorchFile(files, Asset.FLOW), TorchFile(files, Asset.HIFT)
    widths = HiftShape(hift.shape("conv_pre.bias")[0], hift.shape("f0_predictor.condnet.0.bias")[0])
    vocoder = Vocoder(
        Layers(flow, placement), shape, Hift(Layers(hift, placement), widths), solver_steps
    )
    flow.finish()
    hift.finish()
    return vocoder
