import random
from collections import Counter

import numpy as np
import pytest

from duplex_stages.llm.local.sampling import penalise_, sample
from duplex_stages.options import TokenSampling

LOGITS = np.log(np.array([0.1, 0.5, 0.15, 0.25], np.float32))


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"top_k": 0}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"top_k": 2, "temperature": 0.5}, [0, 0.8, 0, 0.2]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_the_settings_make_them_likely(settings, shares):
    sampling, dice = TokenSampling(**{"temperature": 1, "top_p": 1} | settings), random.Random(0)
    counts = Counter(sample(LOGITS, dice, sampling) for _ in range(2000))
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(shares, abs=0.03)
    assert set(counts) == {token for token in range(4) if shares[token]}


def test_a_penalty_lowers_each_earlier_token_once_whatever_its_sign():
    logits = np.array([4, -4, 4], np.float32)
    penalise_(logits, [0, 1, 0], 2)
    assert logits.tolist() == [2, -8, 4]
