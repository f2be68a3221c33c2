"""Every engine turns log-mel frames into tokens through the same few calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Encoded = Any
"""The encoder's output for a batch of clips is in a form that only its engine reads."""


class Generated(NamedTuple):
    """`Generated` holds the tokens of one clip, without the prompt and the end token."""

    tokens: list[int]
    score: float
    """This is the log probability of the tokens and of their end, divided by their number."""
    no_speech: float
    first_logits: Floats | None = None
    """These are what `next_logits` would return, if the engine had them at no cost."""


class Engine(Protocol):
    """An `Engine` is one loaded network."""

    def use_threads(self, *, alone: bool) -> None: ...

    def encode(self, features: Floats, *, fill: bool) -> Encoded:
        """Encode [clips, mel bins, frames]. With `fill`, imitate silence up to 30 s if able."""

    def next_logits(self, encoded: Encoded, prompts: Sequence[list[int]]) -> Floats:
        """Return [clips, vocabulary] for the token after each prompt, with none suppressed."""

    def detect_language(self, encoded: Encoded) -> list[dict[str, float]]:
        """Return each clip's probabilities, by tokens such as "<|de|>"."""

    def generate(
        self, encoded: Encoded, prompts: Sequence[list[int]], limit: int, beams: int
    ) -> list[Generated]:
        """Write at most `limit` tokens after each prompt, which may end with the text's start."""
