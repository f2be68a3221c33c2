"""An ONNX model is opened so that it shares the machine with other stages."""

import weakref
from contextlib import suppress
from pathlib import Path
from threading import Event, Semaphore

import numpy as np
import onnxruntime

from duplex.stage.contract import StageError
from duplex_stages.options import ModelConfig, device_index
from duplex_stages.sleep.parts import Sleeper
from duplex_stages.threads import step_threads


def open_session(model: Path | bytes, device: str, threads: int) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # By default idle threads spin on after a run, on cores that the next stage is waiting for.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # planned per input shape, and ours are all different
    providers: list[object] = ["CPUExecutionProvider"]
    if device != "cpu":
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise StageError(f'device is "{device}": replace onnxruntime with onnxruntime-gpu')
        cuda = {"device_id": device_index(device), "cudnn_conv_algo_search": "HEURISTIC"}
        providers.insert(0, ("CUDAExecutionProvider", cuda))
        return _CudaSession(model, options, providers)
    return _CpuSession(model, options, providers=providers)


class _CpuSession(onnxruntime.InferenceSession, Sleeper):  # type: ignore[misc]
    """A `_CpuSession` sleeps by shrinking its arena, which has kept the room of its largest run."""

    def sleep(self) -> None:
        """Only a run can shrink the arena, and one that is stopped at once needs no input."""
        options, binding = onnxruntime.RunOptions(), self.io_binding()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        options.terminate = True
        binding.bind_output(self.get_outputs()[0].name)
        with suppress(RuntimeError):  # which says that it was stopped
            self.run_with_iobinding(binding, options)


class _CudaSession(onnxruntime.InferenceSession, Sleeper):  # type: ignore[misc]
    """A `_CudaSession` sleeps by opening its model anew, on the CPU."""

    def __init__(
        self, model: Path | bytes, options: onnxruntime.SessionOptions, providers: list[object]
    ) -> None:
        super().__init__(model, options, providers=providers)
        self._awake_providers = providers

    def sleep(self) -> None:
        self.set_providers(["CPUExecutionProvider"])

    def wake(self) -> None:
        self.set_providers(self._awake_providers)


class ElasticSession(Sleeper):
    """An `ElasticSession` runs on all of its stage's threads, or on one lane's share of them.

    ONNX Runtime fixes a session's threads as it opens it, and a second session would hold a second
    copy of the weights. So the spare threads are parked instead: each is given a callback that
    waits, and a run does without any thread of its pool that is busy.
    """

    sleep_order = -1

    def __init__(self, model: Path | bytes, config: ModelConfig) -> None:
        threads = step_threads(config, alone=True)
        self.session = open_session(model, config.device, threads)
        self._spare = threads - step_threads(config, alone=False)
        self._unpark: weakref.finalize[..., ElasticSession] | None = None

    def sleep(self) -> None:
        """A session cannot be closed while its threads are parked."""
        self.use_threads(alone=True)

    def use_threads(self, *, alone: bool) -> None:
        if alone and self._unpark:
            self._unpark()
            self._unpark = None
        elif not (alone or self._unpark):
            released, left = Event(), Semaphore(0)
            # No model of ours takes this type, so these runs go straight to their callbacks.
            refused = {each.name: np.empty(0, np.uint16) for each in self.session.get_inputs()}
            for _ in range(self._spare):
                self.session.run_async(None, refused, _wait, (released, left))
            self._unpark = weakref.finalize(self, _release, released, left, self._spare)


def _wait(_outputs: object, signals: tuple[Event, Semaphore], _error: str) -> None:
    released, left = signals
    released.wait()
    left.release()


def _release(released: Event, left: Semaphore, threads: int) -> None:
    """This also runs at exit, when a thread that was still parked would abort the process."""
    released.set()
    for _ in range(threads):
        left.acquire()
