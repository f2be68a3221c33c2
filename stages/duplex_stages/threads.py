"""A step takes all of its stage's threads if it runs alone, and otherwise one lane's share."""

import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from duplex.stage.cores import usable_cores
from duplex_stages.options import ModelConfig

_BACKGROUND_NICE = 12  # on a core that is busy with steps, it gets a fifteenth of the time


def use_torch_threads(config: ModelConfig, *, alone: bool = True) -> None:
    import torch  # not before: the server imports every stage's module

    torch.set_num_threads(step_threads(config, alone=alone))


def background_thread() -> ThreadPoolExecutor:
    """A thread that the system pushes aside for any step, as it does the threads that it starts."""

    def give_way() -> None:
        if sys.platform == "linux":  # elsewhere this would slow the whole process
            os.nice(_BACKGROUND_NICE)

    return ThreadPoolExecutor(1, initializer=give_way)


def step_threads(config: ModelConfig, *, alone: bool) -> int:
    """Threads beyond the cores would only spin as they wait for each other."""
    threads = min(config.threads, math.ceil(usable_cores()))
    return threads if alone else max(1, threads // config.lanes)
