"""Silero's speech detector is converted once, for the `silero` stage and for the recognisers."""

from importlib.metadata import distribution
from pathlib import Path

from duplex_stages.derived import contents, derived
from duplex_stages.hub import ModelFiles

FRAME = 512
CONTEXT = 64  # each frame is read with the end of the one before
_FILE = "silero_vad_16k_op15.onnx"
_GRAPH = "silero.onnx"


class SileroSources:
    """`SileroSources` holds the lean graph, which is small enough to check at every start."""

    def __init__(self, model: str | None = None) -> None:
        # The makers' package is found and not imported, since importing it would load torch.
        packaged = distribution("silero-vad").locate_file("silero_vad/data")
        self._files = ModelFiles(model or str(packaged))
        self.source = self._files.get(_FILE)
        folder = derived(self._files, "silero-1", self._convert, repair=True)
        self.graph = folder / _GRAPH
        self.paths = contents(folder)

    def _convert(self, folder: Path) -> None:
        from duplex_stages.ort.silero_graph import convert  # it imports onnx

        with self._files.reading(_FILE) as source:
            convert(source, folder / _GRAPH)
