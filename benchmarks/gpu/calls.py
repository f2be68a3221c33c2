"""How many calls a model's stages keep up with, when they take turns on one device.

The stages get the jobs of `duplex check`, with no gateway, rings or scheduler. Every caller's input
is there at once, so a figure is the most that the device can do, with nothing to spare.
"""

import asyncio
import sys
from functools import cache

import torch
from msgspec.structs import replace

from duplex.check.trials.rows import run_rows
from duplex.check.trials.samples import from_session

IS_TINY = "--tiny" in sys.argv
_SPARE_BYTES = 4e9  # for the graphs' own memory, and for what the allocator cannot reuse
_STALL_S = 60


def random_config(kind, dtype=None, **keys):
    """A stage's config with random weights: at the published size on the GPU, or tiny."""
    if IS_TINY:
        keys |= {"threads": 1}
    else:
        keys |= {"random_size": "full", "device": "cuda"} | ({"dtype": dtype} if dtype else {})
    return kind.Config(kind=kind.__name__, random_weights_seed=0, **keys)


def callers_in_memory(configs):
    if IS_TINY:
        return 2
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    footprints = [config.footprint() for config in configs]
    room = torch.cuda.mem_get_info()[0] - _SPARE_BYTES - sum(f.weights_bytes for f in footprints)
    return int(room // sum(footprint.caller_bytes for footprint in footprints))


def measure(what, configs, most):
    """`configs` has each stage's config by its class. No more than `most` calls are tried."""
    room = callers_in_memory(configs.values())
    if room < 1:
        sys.exit(f"the GPU has no room for {what}")
    rows = min(most, room)
    device = "the CPU, at a tiny size" if IS_TINY else torch.cuda.get_device_name()
    print(f"| {what}, with random weights on {device}. By estimate, memory holds {room} calls.")
    configs = {kind: replace(config, batch_size=rows) for kind, config in configs.items()}
    stages = {}
    for kind, config in configs.items():
        stages[kind(config)] = config
        torch.cuda.empty_cache()  # of what loading used for a moment
    if not IS_TINY:
        _shares(stages, 1)  # the first use of a shape is slow

    def keeps_up(calls):
        shares = _shares(stages, calls)
        each = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
        print(f"| {calls} calls take {sum(shares.values()):.0%} of real time: {each}")
        return sum(shares.values()) <= 1

    fitting = most_that(keeps_up, rows)
    limit = "time" if fitting < rows else "memory" if rows == room else "this measurement"
    print(f"| **{fitting} calls run in real time**, and {limit} is the limit.")
    if not IS_TINY:
        print(f"| The peak of memory was {torch.cuda.max_memory_reserved() / 1e9:.1f} GB.")


def most_that(fits, most):
    """The most that fit, within a sixteenth. Each try takes seconds, so there are few."""
    low, high, tried = 0, most + 1, min(16, most)
    while high - low > max(1, low // 16):
        low, high = (tried, high) if fits(tried) else (low, tried)
        tried = min(2 * low, most) if high > most else (low + high) // 2
    return low


@cache
def _sample(kind, config, row):
    sample = kind.sample(config, row) or from_session(kind, "Be brief.", row)
    if IS_TINY:
        return sample._replace(
            payloads=sample.payloads[:2], call_s=sample.call_s * 2 / len(sample.payloads)
        )
    return sample


def _shares(stages, calls):
    shares = {}
    for stage, config in stages.items():
        samples = {row: _sample(type(stage), config, row) for row in range(calls)}
        _, timing = asyncio.run(run_rows(stage, samples, _STALL_S))
        shares[type(stage).__name__.removesuffix("Stage")] = timing.share
    return shares
