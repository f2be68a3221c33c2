"""The steady sampler has the usual chances, and keeps its draws when the logits are rounded."""

import pytest
import torch

from duplex_stages.nn.sampling import DRAW_BITS, SteadySampler, sample_each

STEADY = SteadySampler(2048, torch.device("cpu"))


def drawn(sample, logits, temperature=0.9, top_k=50, top_p=1.0):
    draws = torch.randint(2**DRAW_BITS, [len(logits)], generator=torch.Generator().manual_seed(0))
    temperatures, top_ks, top_ps = (
        torch.full([len(logits)], each) for each in (temperature, top_k, top_p)
    )
    return sample(logits, temperatures, top_ks, draws.float(), top_ps)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ((1.0, 50, 1.0), [1, 4, 0, 2, 3]),
        ((0.5, 3, 1.0), [0, 16, 0, 4, 9]),
        ((1.0, 50, 0.6), [0, 4, 0, 0, 3]),
        ((0.0, 50, 1.0), [0, 1, 0, 0, 0]),
    ],
)
def test_each_token_is_drawn_as_often_as_the_settings_say(settings, weights):
    logits = torch.tensor([1.0, 4, 0, 2, 3]).log().expand(20_000, -1)
    shares = drawn(STEADY, logits, *settings).bincount(minlength=5) / len(logits)
    assert shares.tolist() == pytest.approx([each / sum(weights) for each in weights], abs=0.012)
    assert (shares == 0).tolist() == [not each for each in weights]


def test_rounding_the_logits_to_16_bits_seldom_changes_a_draw():
    logits = torch.randn(1000, 2048, generator=torch.Generator().manual_seed(1)) * 2
    steady, plain = (
        (drawn(sample, logits) != drawn(sample, logits.bfloat16())).float().mean()
        for sample in (STEADY, sample_each)
    )
    assert steady < 0.03 < 0.15 < plain
