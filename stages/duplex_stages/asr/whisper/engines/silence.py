"""The silence that fills Whisper's window is encoded once, and not again for every clip.

Whisper was trained on windows of 30 s, and repeats itself in a shorter one. But what follows the
speech is much the same for every clip. So each attention layer is given the keys and values of a
silent window beside the clip's own. Similar frames are merged, and weigh as much as they did apart.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from duplex_stages.asr.whisper.engines.interface import Floats
from duplex_stages.ort.session import open_session

_LEVEL = -0.75  # a mel bin of the silence after speech of a usual loudness
_CLUSTERS = 96
_ROUNDS = 8


class Silence(NamedTuple):
    """`Silence` is what one attention layer sees of a silent window."""

    keys: Floats
    """[heads, head size, clusters]"""
    values: Floats
    """[heads, clusters, head size]"""
    members: NDArray[np.int16]
    """[frames, heads]: the cluster of each frame, numbered through all heads."""

    @classmethod
    def merge(cls, keys: Floats, values: Floats) -> "Silence":
        """Cluster each head's keys [heads, head size, frames] by k-means."""
        points = keys.swapaxes(1, 2)
        heads, frames, _ = points.shape
        centres = points[:, np.linspace(0, frames - 1, _CLUSTERS).astype(int)]
        for _ in range(_ROUNDS):
            closeness = 2 * points @ centres.swapaxes(1, 2) - np.square(centres).sum(2)[:, None]
            nearest = closeness.argmax(2)
            shares = (nearest[:, None] == np.arange(_CLUSTERS)[:, None]).astype(np.float32)
            shares /= np.maximum(shares.sum(2, keepdims=True), 1)
            centres = shares @ points
        members = nearest.T + _CLUSTERS * np.arange(heads)
        return cls(
            centres.swapaxes(1, 2).copy(), shares @ values, members.astype(np.int16, order="C")
        )

    def inputs(self, name: str, frames: int, *, is_heard: bool) -> dict[str, Floats]:
        """Return the graph's inputs for the attention `name`, after a clip of so many frames."""
        bias = self.bias(frames, is_heard=is_heard)
        parts = {"silent_k": self.keys, "silent_v": self.values, "bias": bias}
        return {f"{name}.{part}": tensor for part, tensor in parts.items()}

    def bias(self, frames: int, *, is_heard: bool) -> Floats:
        """Weigh each cluster by how many of its frames come after the clip's, in log space."""
        members = self.members[frames:] if is_heard else self.members[:0]
        heads, clusters, _ = self.values.shape
        counts = np.bincount(members.ravel(), minlength=heads * clusters).reshape(heads, clusters)
        bias = np.zeros((heads, 1, frames + clusters), np.float32)
        bias[:, 0, frames:] = np.log(np.maximum(counts, 1e-12))
        return bias


def attentions(shape: Mapping[str, Any], half: str) -> list[str]:
    """Name the attentions of the "encoder" or the "decoder" that look at the audio."""
    kind = "self_attn" if half == "encoder" else "encoder_attn"
    return [f"{half}.layers.{index}.{kind}" for index in range(shape[f"{half}_layers"])]


def write_silence(folder: Path, shape: Mapping[str, Any]) -> None:
    """Run the encoder that is in `folder` on a silent window, and save the result beside it."""
    frames = shape["max_source_positions"]
    inputs = {"features": np.full((1, shape["num_mel_bins"], 2 * frames), _LEVEL, np.float32)}
    names = []
    for half in ("encoder", "decoder"):
        heads = shape[f"{half}_attention_heads"]
        empty = np.zeros((heads, 0, shape["d_model"] // heads), np.float32)
        nothing = Silence(empty.swapaxes(1, 2), empty, np.zeros((0, heads), np.int16))
        for name in attentions(shape, half):
            names.append(name)
            inputs |= nothing.inputs(name, frames, is_heard=False)
    session = open_session(folder / "encoder.onnx", "cpu", 1)
    outputs = session.run([f"{name}.{part}" for name in names for part in "kv"], inputs)
    for name, keys, values in zip(names, outputs[::2], outputs[1::2], strict=True):
        np.savez(folder / f"{name}.npz", *Silence.merge(keys, values))


def read_silence(folder: Path, name: str) -> Silence:
    with np.load(folder / f"{name}.npz") as saved:
        return Silence(*saved.values())
