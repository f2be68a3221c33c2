"""Taking a Piper voice's ONNX graph apart, so that a clause can be voiced a slice at a time."""

from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper
from onnx.utils import Extractor


class Halves(NamedTuple):
    planner: bytes  # phonemes and noise -> latent frames, and how many of them each phoneme has
    vocoder: bytes  # latent frames -> samples
    latent: str


def split_voice(path: Path) -> Halves:
    model = onnx.load(path)
    graph = model.graph
    [first_conv] = [node for node in graph.node if "dec.conv_pre.weight" in node.input]
    [rounding] = [node for node in graph.node if node.op_type == "Ceil"]
    latent, durations = first_conv.input[0], rounding.output[0]
    graph.value_info.extend(_floats(name) for name in (latent, durations))
    _feed_noise(graph)

    inputs = [value.name for value in graph.input]
    speaker = [name for name in inputs if name == "sid"]
    extractor = Extractor(model)
    planner = extractor.extract_model(inputs, [latent, durations])
    vocoder = extractor.extract_model([latent, *speaker], [graph.output[0].name])
    return Halves(planner.SerializeToString(), vocoder.SerializeToString(), latent)


def _floats(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 3)


def _feed_noise(graph: onnx.GraphProto) -> None:
    """Replace the graph's own random numbers, which all sessions would share, with an input.

    Each draw becomes the start of the flat input "noise", repeated as often as its shape needs.
    """
    graph.input.append(helper.make_tensor_value_info("noise", TensorProto.FLOAT, [None]))
    graph.initializer.extend(
        helper.make_tensor(f"noise/{number}", TensorProto.INT64, [], [number]) for number in (0, 1)
    )
    nodes = []
    for node in graph.node:
        if node.op_type != "RandomNormalLike":
            nodes.append(node)
            continue
        [like], [out] = node.input, node.output
        nodes += [
            helper.make_node(op, inputs, [output])
            for op, inputs, output in (
                ("Shape", [like], f"{out}/shape"),
                ("Size", [like], f"{out}/size"),
                ("Size", ["noise"], f"{out}/period"),
                ("Range", ["noise/0", f"{out}/size", "noise/1"], f"{out}/count"),
                ("Mod", [f"{out}/count", f"{out}/period"], f"{out}/index"),
                ("Gather", ["noise", f"{out}/index"], f"{out}/flat"),
                ("Reshape", [f"{out}/flat", f"{out}/shape"], out),
            )
        ]
    replaced = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(replaced.node)
