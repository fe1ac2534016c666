import numpy as np
import pytest

import teletensor as tt
from tests.support.arrays import assert_same

pytestmark = pytest.mark.usefixtures("cluster")


def test_close_values_do_not_cancel():
    x = tt.tensor([2281.5, 2281.25])
    assert x.var().item() == x.var(0).item() == x.view(2, 1).var(0).item() == 0.03125


def test_constant_columns_have_no_deviation():
    x = tt.tensor([100.0, -100.0]).expand(10**6, 2)
    assert x.std(0).tolist() == x.contiguous().std(0).tolist() == [0, 0]


def test_float16_is_accumulated_wide():
    x = tt.tensor([-300, 300, 0, 0], dtype=tt.float16)
    assert_same(x.var(correction=0), np.float16(45000))


def test_the_root_is_taken_before_rounding():
    assert tt.tensor([-3000, 3000], dtype=tt.float16).std(correction=0).item() == 3000


@pytest.mark.parametrize("dim", [None, 0, 1, 2, (0, 2)])
def test_a_large_mean_costs_no_accuracy(dim):
    data = np.random.default_rng(0).normal(1e4, 1, (300, 40, 50)).astype(np.float32)
    exact = data.astype(np.float64).var(dim, ddof=1)
    np.testing.assert_allclose(tt.tensor(data).var(dim).numpy(), exact, rtol=1e-6)


def test_one_element():
    x = tt.tensor([5.0])
    assert np.isnan(x.var().item())
    assert x.var(correction=0).item() == x.var(unbiased=False).item() == 0


def test_correction_and_unbiased_do_not_mix():
    assert tt.tensor([1.0, 2.0, 3.0]).std(unbiased=False).item() == pytest.approx(0.8164966)
    with pytest.raises(ValueError, match="not both"):
        tt.ones(3).var(unbiased=True, correction=0)


def test_a_repeated_dim_is_refused():
    with pytest.raises(ValueError, match=r"var: a dim is repeated .*\(2, 3\)"):
        tt.ones(2, 3).var((0, -2))


def test_out_is_resized():
    out = tt.empty(0)
    assert tt.var(tt.tensor([[1.0, 3.0], [2.0, 2.0]]), 1, keepdim=True, out=out) is out
    assert out.tolist() == [[2], [0]]


@pytest.mark.parametrize("repeats", [1, 3000])
@pytest.mark.parametrize("scale", [1e308, 1e200, 1e-200, 1e-305])
def test_no_intermediate_leaves_the_range(cluster, scale, repeats):
    units = np.tile([[1, 0.5, 0.5, 0, 1, 1], [1, -1, 1, -1, 1, 0.25]], repeats)
    x = tt.tensor(units * scale)
    std, mean = x.std_mean(1)
    np.testing.assert_allclose(std.numpy() / scale, units.std(1, ddof=1), 1e-12)
    for found in (mean, x.mean(1), x.T.contiguous().mean(0)):
        np.testing.assert_allclose(found.numpy() / scale, units.mean(1), 1e-12)
    np.testing.assert_allclose(x[0].std().item() / scale, units[0].std(ddof=1), 1e-12)
    assert x.var(1).tolist() == [np.inf if scale > 1 else 0] * 2
