"""A reply's next token is drawn with its own generator, so its neighbours cannot change it."""

import random
from collections.abc import Sequence

import numpy as np

from duplex_stages.logits import Logits, softmax
from duplex_stages.options import TokenSampling


def penalise_(logits: Logits, earlier: Sequence[int], penalty: float) -> None:
    """Make the `earlier` tokens less likely."""
    logits[earlier] = np.minimum(logits[earlier] / penalty, logits[earlier] * penalty)


def sample(logits: Logits, generator: random.Random, settings: TokenSampling) -> int:
    """Temperature 0 is greedy, and top_k 0 keeps all."""
    if settings.temperature == 0:
        return int(logits.argmax())
    count = min(settings.top_k or len(logits), len(logits))
    tokens = np.argpartition(logits, -count)[-count:]
    tokens = tokens[np.argsort(-logits[tokens])]
    cumulative = softmax(logits[tokens] / settings.temperature).cumsum()
    # The nucleus ends with the token that takes the running total to top_p.
    last = min(int(cumulative.searchsorted(settings.top_p)), count - 1)
    return int(tokens[cumulative.searchsorted(generator.random() * cumulative[last])])
