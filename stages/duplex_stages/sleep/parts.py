"""A model is put to sleep part by part. Its parts are found by following its references."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import FrameType, FunctionType, ModuleType
from typing import Any

_SHARED = ModuleType, type, FrameType


class Sleeper:
    """A `Sleeper` is a part of a model that has more to do than have its torch tensors moved."""

    sleep_order = 0
    """A part with a lower number sleeps sooner, and wakes later."""

    def sleep(self) -> None:
        """Let go of whatever `wake` can make again. No job is open, and tensors are still there."""

    def wake(self) -> None:
        """Undo `sleep`. The tensors are back, at new addresses."""


def put_to_sleep(model: object) -> ExitStack:
    """Put to sleep all that `model` refers to. Closing the result wakes it."""
    waking, parts = ExitStack(), []
    for each in _reachable(model):
        if issubclass(type(each), Sleeper):
            parts.append(each)
        elif type(each) is ThreadPoolExecutor:
            each.submit(lambda: None).result()  # an ended job may have left a voice to clone
    for part in sorted(parts, key=lambda part: part.sleep_order):
        part.sleep()
        waking.callback(part.wake)
    if "torch" in sys.modules:  # the default cascade never loads it
        from duplex_stages.sleep.tensors import offload

        # The parts have let go of tensors and the threads have made some, so we look again.
        waking.callback(offload(_reachable(model)))
    return waking


def _reachable(root: object) -> list[Any]:
    """Weights are also held by closures. Modules and classes belong to everyone, and are left."""
    found, waiting = {id(root): root}, [root]
    while waiting:
        each = waiting.pop()
        if type(each) is FunctionType:
            referents = [each.__closure__, each.__defaults__, each.__kwdefaults__]
        else:
            referents = gc.get_referents(each)
        for other in referents:
            if id(other) not in found and not issubclass(type(other), _SHARED):
                found[id(other)] = other
                waiting.append(other)
    return list(found.values())
