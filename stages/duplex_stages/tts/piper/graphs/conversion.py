"""A voice is converted to three graphs, which are then checked against its own."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import structlog
from numpy.typing import NDArray

from duplex_stages.derived import contents
from duplex_stages.ort.builder import building
from duplex_stages.ort.int8 import Floats
from duplex_stages.ort.session import open_session
from duplex_stages.tts.piper.graphs.encoder import write_encoder
from duplex_stages.tts.piper.graphs.flow import write_flow
from duplex_stages.tts.piper.graphs.split import split
from duplex_stages.tts.piper.graphs.vocoder import write_vocoder
from duplex_stages.tts.piper.graphs.weights import Weights

# A part may differ from the voice's own by this share of its signal. In 32 bits we see about 1e-5.
_MAX_ERROR = 1e-3
_MAX_8_BIT_ERROR = 0.03  # the noise that a voice adds on purpose is over ten times as large
_TRIAL_IDS = np.array([1, 0, 20, 0, 18, 0, 24, 0, 27, 0, 3, 0, 31, 0, 14, 0, 25, 0, 2])


def convert(source: Path, folder: Path, speaker: int, *, for_cpu: bool) -> None:
    """Fill `folder`, with the voice's own graph if new ones would not sound as it does."""
    model = onnx.load(source)
    try:
        _rebuild(model, folder, speaker, for_cpu=for_cpu)
    except OSError:
        raise
    except Exception as error:  # an unknown layout can fail in any lookup, reshape or run
        for path in contents(folder):
            path.unlink()
        split(source, folder, speaker)
        structlog.get_logger().warning(
            "a voice keeps its own graph, which is slower", voice=source.stem, cause=repr(error)
        )


def _rebuild(model: onnx.ModelProto, folder: Path, speaker: int, *, for_cpu: bool) -> None:
    """A GPU gets plain products: it has none in 8 bits, and rounds too coarsely for Winograd's."""
    encoder, flow, vocoder = (folder / f"{name}.onnx" for name in ("encoder", "flow", "vocoder"))
    weights = Weights(model.graph, speaker)
    with building(encoder) as graph:
        write_encoder(graph, weights)
    with building(vocoder) as graph:
        write_vocoder(graph, weights, for_cpu=for_cpu)
    durations, latent, samples = _run_original(model, speaker)

    noise = np.zeros((len(_TRIAL_IDS), 2), np.float32)
    means, _, our_durations = _run(encoder, ids=_TRIAL_IDS, noise=noise)
    if not _is_close(our_durations, durations, _MAX_ERROR):
        raise ValueError("its durations are computed differently")
    [our_samples] = _run(vocoder, latent=latent, run=np.array([0, len(latent)]))
    if not _is_close(our_samples, samples, _MAX_ERROR):
        raise ValueError("its vocoder is different")
    drawn = means.repeat(np.ceil(durations.ravel()).astype(int), axis=0)
    for in_8_bits in (True, False) if for_cpu else (False,):
        with building(flow) as graph:
            write_flow(graph, weights, in_8_bits=in_8_bits)
        [our_latent] = _run(flow, drawn=drawn)
        if _is_close(our_latent, latent, _MAX_8_BIT_ERROR if in_8_bits else _MAX_ERROR):
            return
    raise ValueError("its flow is different")


def _run_original(model: onnx.ModelProto, speaker: int) -> tuple[Floats, Floats, Floats]:
    """Return the durations, latent frames and samples of the trial, with no noise."""
    graph = model.graph
    inputs_of = {name: node.input for node in graph.node for name in (node.op_type, *node.input)}
    inner = [inputs_of[name][0] for name in ("Ceil", "dec.conv_pre.bias")]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    inputs = {
        "input": _TRIAL_IDS[None],
        "input_lengths": np.array([len(_TRIAL_IDS)]),
        "scales": np.array([0, 1, 0], np.float32),
        "sid": np.array([speaker]),
    }
    session = open_session(model.SerializeToString(), "cpu", 1)
    durations, latent, samples = session.run(
        [*inner, graph.output[0].name],
        {each.name: inputs[each.name] for each in session.get_inputs()},
    )
    return durations[0].T, latent[0].T, samples.ravel()


def _run(path: Path, **inputs: NDArray[Any]) -> list[Floats]:
    return list(open_session(path, "cpu", 1).run(None, inputs))


def _is_close(ours: Floats, original: Floats, share: float) -> bool:
    if ours.shape != original.shape:
        return False
    return bool(np.linalg.norm(ours - original) <= share * np.linalg.norm(original))
