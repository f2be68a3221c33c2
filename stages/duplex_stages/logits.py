"""The recogniser and the language model both turn their scores into probabilities with numpy."""

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
"""`Logits` have one value for each token that could come next."""


def softmax(logits: Logits) -> NDArray[np.float32]:
    weights: NDArray[np.float32] = np.exp(logits - logits.max())
    weights /= weights.sum()
    return weights
