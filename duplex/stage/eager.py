"""One variable of the environment turns off every stage's captured graphs."""

import os

EAGER_VARIABLE = "DUPLEX_EAGER"


def is_eager() -> bool:
    """Whether stages must run each step as it is written, and capture no graph of it."""
    return os.environ.get(EAGER_VARIABLE) == "1"
