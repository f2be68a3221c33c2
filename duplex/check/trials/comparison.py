"""Two runs of the same jobs are compared by their tokens, and by their sounds and other numbers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from duplex.audio.formats import from_pcm16
from duplex.check.findings import Status
from duplex.stage.payloads import Usage, Voice

# Below about 30 steps of 16-bit sound, an error is measured against this and not the signal.
_MIN_LEVEL = 1e-3


@dataclass
class Answer:
    """An `Answer` is all that a job gave, however it was cut into payloads."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    numbers: dict[str, list[NDArray[Any]]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of(cls, outputs: Iterable[object]) -> "Answer":
        answer = cls()
        for output in outputs:
            answer._add(output, "")
        return answer

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(each).all() for arrays in self.numbers.values() for each in arrays)

    def _add(self, value: object, name: str) -> None:
        match value:
            case Usage() | Voice():
                pass
            case msgspec.Struct():
                for key in value.__struct_fields__:
                    if not key.endswith("_ms"):
                        self._add(getattr(value, key), key)
            case str():
                self.text += value
            case bytes() if name == "pcm":
                self.numbers[name].append(from_pcm16(value))
            case np.ndarray() if value.dtype.kind in "iu":
                self.tokens += value.ravel().tolist()
            case float() | np.ndarray():
                self.numbers[name].append(np.ravel(value).astype(np.float64))
            case list() | tuple():
                for each in value:
                    if type(each) is int:
                        self.tokens.append(each)
                    else:
                        self._add(each, name)


class Difference(NamedTuple):
    """A `Difference` says how far apart two runs are."""

    rows: int
    tokens: int
    """How many were compared. After the first that differs, a row's others say nothing."""
    parted: int
    """The rows in which a token differed."""
    error: float | None
    """The largest relative error in the other rows, or None if they have no numbers."""

    @property
    def is_none(self) -> bool:
        return not self.parted and not self.error

    def verdict(self, tolerance: float) -> tuple[Status, str]:
        if not self.tokens and self.error is None:
            return Status.SKIPPED, "the stage gave no text, tokens or numbers to compare"
        parts = []
        if self.parted:
            parts.append(
                f"{self.parted} of {self.rows} rows went another way, in {self.tokens} tokens"
            )
        elif self.tokens:
            parts.append(f"all {self.tokens} tokens are the same")
        if self.error == math.inf:
            parts.append("the outputs differ in length")
        elif self.error is not None:
            parts.append(f"the relative error is {self.error:.2g}")
        worst = max(self.parted / max(1, self.tokens), self.error or 0)
        allowed = f"; {tolerance:g} is allowed" if worst else ""
        return Status.PASSED if worst <= tolerance else Status.FAILED, ", ".join(parts) + allowed


def difference(expected: Sequence[Answer], found: Sequence[Answer]) -> Difference:
    """Compare the rows that both runs have."""
    tokens, parted, errors = 0, 0, list[float]()
    for one, other in zip(expected, found, strict=False):
        tokens += _common(one.text.split(), other.text.split()) + _common(one.tokens, other.tokens)
        if (one.text.split(), one.tokens) != (other.text.split(), other.tokens):
            tokens, parted = tokens + 1, parted + 1
            continue
        for name in {*one.numbers, *other.numbers}:
            ours, theirs = (np.concatenate([[], *each.numbers[name]]) for each in (one, other))
            if len(ours) or len(theirs):
                errors.append(_relative_error(ours, theirs))
    return Difference(min(len(expected), len(found)), tokens, parted, max(errors, default=None))


def _common(one: Sequence[object], other: Sequence[object]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _relative_error(expected: NDArray[Any], found: NDArray[Any]) -> float:
    if len(expected) != len(found):
        return math.inf
    level = max(_MIN_LEVEL, math.sqrt(np.mean(np.square(expected))))
    return math.sqrt(np.mean(np.square(found - expected))) / level
