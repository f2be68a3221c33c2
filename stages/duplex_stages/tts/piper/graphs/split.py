"""A voice that cannot be rebuilt keeps its own graph, cut in two so that it can speak in slices."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.utils import Extractor

from duplex.stage.contract import StageError


def split(source: Path, folder: Path, speaker: int) -> None:
    """Write a planner, which gives latent frames and durations, and the vocoder for its frames."""
    model = onnx.load(source)
    graph = model.graph
    latents = [node.input[0] for node in graph.node if "dec.conv_pre.weight" in node.input]
    durations = [node.output[0] for node in graph.node if node.op_type == "Ceil"]
    if len(latents) != 1 or len(durations) != 1:
        raise StageError(f"{source.name} is not a VITS model as Piper exports them")
    graph.value_info.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 3)
        for name in latents + durations
    )
    _feed_noise(graph)
    for value in [value for value in graph.input if value.name == "sid"]:
        graph.input.remove(value)
        graph.initializer.append(numpy_helper.from_array(np.array([speaker]), "sid"))
    extractor = Extractor(model)
    planner = extractor.extract_model([value.name for value in graph.input], latents + durations)
    onnx.save(planner, folder / "planner.onnx")
    onnx.save(extractor.extract_model(latents, [graph.output[0].name]), folder / "vocoder.onnx")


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
