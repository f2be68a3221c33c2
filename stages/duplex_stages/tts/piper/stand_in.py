"""`duplex check --random` writes voices of Piper's "medium" size, with random weights."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP
from piper.train.vits.models import SynthesizerTrn
from torch import Tensor

_SIZES: dict[str, Any] = {
    "n_vocab": 256,
    "spec_channels": 513,
    "segment_size": 32,
    "inter_channels": 192,
    "hidden_channels": 192,
    "filter_channels": 768,
    "n_heads": 2,
    "n_layers": 6,
    "kernel_size": 3,
    "p_dropout": 0,
    "resblock": "2",
    "resblock_kernel_sizes": (3, 5, 7),
    "resblock_dilation_sizes": ((1, 2), (2, 6), (3, 12)),
    "upsample_rates": (8, 8, 4),
    "upsample_initial_channel": 256,
    "upsample_kernel_sizes": (16, 16, 8),
}
_SETTINGS = {
    "num_symbols": _SIZES["n_vocab"],
    "num_speakers": 1,
    "audio": {"sample_rate": 22_050},
    "espeak": {"voice": "en-us"},
    "phoneme_id_map": DEFAULT_PHONEME_ID_MAP,
    # An untrained voice gives a phoneme too few frames, and the frames are most of the cost.
    "inference": {"length_scale": 1.8, "noise_w": 0.3},
}


def write_random(names: Iterable[str], folder: Path) -> None:
    _export(graph := folder / "random")
    for name in names:
        (folder / f"{name}.onnx").hardlink_to(graph)
        (folder / f"{name}.onnx.json").write_text(json.dumps(_SETTINGS))


def _export(path: Path) -> None:
    torch.manual_seed(0)
    vits: Any = SynthesizerTrn(**_SIZES).eval()
    vits.dec.remove_weight_norm()
    for weight in vits.parameters():  # the exporter would merge those that start out equal
        weight.data += 0.005 * torch.randn_like(weight)

    def speak(ids: Tensor, lengths: Tensor, scales: Tensor) -> Any:
        return vits.infer(ids, lengths, None, scales[0], scales[1], scales[2])[0]

    vits.forward = speak
    example = torch.arange(20)[None], torch.tensor([20]), torch.ones(3)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            vits,
            example,
            path,
            input_names=["input", "input_lengths", "scales"],
            dynamic_axes={"input": {1: "phonemes"}},
            opset_version=15,
            dynamo=False,
        )
