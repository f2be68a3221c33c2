import torch

from duplex_stages.nn.layers.linear import place


def test_a_matrix_laid_out_in_blocks_gives_the_same_product_for_any_number_of_rows():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(1100, 1000, generator=generator) / 32
    linear = place("cpu", "float32", blocked=True).linear(weight, weight[:, 0])
    for rows in 1, 8, 50:
        x = torch.randn(rows, 2000, generator=generator)[:, :1000]
        torch.testing.assert_close(linear(x), x @ weight.T + weight[:, 0], atol=1e-4, rtol=0)


def test_a_gpu_without_a_number_is_the_first_whichever_another_stage_makes_current(monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    devices = [place(name, "float32").device for name in ("cuda", "cuda:1")]
    assert devices == current == [torch.device("cuda:0"), torch.device("cuda:1")]


def test_an_8_bit_product_is_close_despite_outliers_and_keeps_its_rows_apart():
    torch.manual_seed(0)
    weight, bias, x = torch.randn(1024, 1024), torch.randn(1024), torch.randn(4, 1024)
    x[0, 5], x[1], x[2], x[3] = 100, x[1] / 1000, 0, torch.nan
    found = place("cpu", "float32", "int8").linear(weight, bias)(x) - bias
    exact = x @ weight.T
    for row in 0, 1:
        assert 0.001 < (found[row] - exact[row]).norm() / exact[row].norm() < 0.025
    assert not found[2].any()
    assert found[3].isnan().all()
