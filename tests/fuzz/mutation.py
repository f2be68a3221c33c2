"""Valid messages with a few things wrong, so that they get past the first check."""

import copy
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

NUMBERS = [0, 1, -1, 2, 99, 8000, 44101, 2**31, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, 1e-320, 1e308]
TEXTS = [
    "",
    " ",
    "root",
    "inf",
    "item_1",
    "resp_1",
    "\0",
    "é🙂",
    "a\r\nb",
    "`$.x`",
    "{}",
    "x" * 600,
]
ODD = [None, True, False, [], {}, [[]], [None], {"": {}}, *NUMBERS, *TEXTS]


def examples(count):
    """`FUZZ_SCALE=50` runs fifty times as many."""
    scale = float(os.environ.get("FUZZ_SCALE", 1))
    return settings(max_examples=round(count * scale), suppress_health_check=list(HealthCheck))


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


def _places(value):
    """Every (container, key) within it."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def mutated(valid, odd=(), most=2):
    """One of `valid`, with values replaced, dropped, repeated, or grafted from the others."""
    grafts = [(key, parent[key]) for each in valid for parent, key in _places(each)]
    odd = [*ODD, nested(50), *odd]

    @st.composite
    def mutants(draw):
        def pick(choices):
            return choices[draw(st.integers(0, len(choices) - 1))]

        message = copy.deepcopy(pick(valid))
        for _ in range(draw(st.integers(0, most))):
            if not (places := list(_places(message))):
                break
            parent, key = pick(places)
            match pick(["alike", "alike", "odd", "drop", "graft"]):
                case "alike":
                    alike = [each for each in odd if type(each) is type(parent[key])]
                    alike += [value for name, value in grafts if name == key][:20]
                    parent[key] = copy.deepcopy(pick(alike or odd))
                case "odd":
                    parent[key] = copy.deepcopy(pick(odd))
                case "drop":
                    del parent[key]
                case "graft" if isinstance(parent, list):
                    parent += copy.deepcopy(parent)
                case "graft":
                    name, value = pick(grafts)
                    parent[str(name)] = copy.deepcopy(value)
        return message

    return mutants()


@st.composite
def damaged(draw, whole):
    """Bytes from the strategy `whole`, with a stretch replaced or the end cut off."""
    data = draw(whole)
    at = draw(st.integers(0, len(data)))
    lost = draw(st.sampled_from([0, 1, 1, 4, 8, len(data)]))
    return data[:at] + draw(st.binary(max_size=8)) + data[at + lost :]


def mostly(usual, rare):
    return st.integers(0, 7).flatmap(lambda chance: rare if chance == 7 else usual)
