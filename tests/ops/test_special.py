"""Special functions keep their digits in float32, over wider ranges than the table's cases."""

import numpy as np
import pytest
import scipy.special

import teletensor as tt
from tests.support.arrays import assert_same


def between(low, high, seed=0):
    return np.random.default_rng(seed).uniform(low, high, 3000)


def powers(low, high, seed=0):
    return 10 ** between(low, high, seed)


def check(name, reference, *args, ulps, scale=1e-37):
    args = [x.astype("f4") for x in args]
    expected = reference(*(x.astype("f8") for x in args))
    with np.errstate(over="ignore"):
        expected = expected.astype("f4")
    actual = getattr(tt.special, name)(*map(tt.tensor, args))
    assert_same(actual, expected, ulps=ulps, scale=scale)


def test_digamma(cluster):
    x = np.r_[powers(-30, 38), between(-50, 9)]
    check("digamma", scipy.special.digamma, x, ulps=16, scale=1)


def test_zeta(cluster):
    s = np.r_[1 + powers(-5, 1.6), 1 + powers(-5, 0.6), powers(1, 4), 2 * between(1, 6).round()]
    q = np.r_[powers(-3, 2, 1), powers(-30, 30, 1), between(0.9, 1.1, 1), between(-20, 0, 1)]
    check("zeta", scipy.special.zeta, s, q, ulps=16)


@pytest.mark.parametrize("s", [2, 3, 4])
def test_zeta_just_below_zero(cluster, s):
    q = np.float32([-(2.0**-30)])
    assert_same(tt.special.zeta(s, tt.tensor(q)), q**-s, ulps=4)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_trigamma_on_both_sides_of_zero(cluster, dtype):
    x = np.r_[between(-20, 20), powers(-15, 4), 0, -1, np.inf].astype(dtype)
    expected = np.r_[scipy.special.zeta(2, x[:-1].astype("f8")), 0].astype(dtype)
    assert_same(tt.polygamma(1, tt.tensor(x)), expected, ulps=16)


@pytest.mark.parametrize("name", ["gammainc", "gammaincc"])
def test_a_small_part_of_the_gamma_integral_keeps_its_digits(cluster, name):
    large = powers(2, 5)
    a = np.r_[powers(-6, 0), between(0, 10), between(0, 10), between(10, 30), large]
    x = np.r_[powers(-9, 2, 1), between(0, 15, 1), powers(-5, 2.3, 1), between(10, 40, 1)]
    x = np.r_[x, large + between(-4, 4, 1) * large**0.5]
    check(name, getattr(scipy.special, name), a, x, ulps=64)


def test_the_gamma_integral_beyond_a_tiny_shape_keeps_its_digits_in_float64(cluster):
    a, x = np.meshgrid(np.geomspace(1e-40, 0.999, 60), np.geomspace(1e-40, 3, 60))
    found = tt.igammac(tt.tensor(a), tt.tensor(x)).numpy()
    np.testing.assert_allclose(found, scipy.special.gammaincc(a, x), rtol=2e-13)


def test_half_of_the_gamma_integral_lies_below_a_huge_shape(cluster):
    a = tt.tensor([1e20, 1e30, 3e38])
    assert_same(tt.igamma(a, a), np.float32([0.5] * 3), ulps=8)


@pytest.mark.parametrize("name", ["j0", "j1", "y0", "y1"])
def test_bessel_functions(cluster, name):
    x = np.r_[between(0, 30), powers(-30, 4)]
    check(f"bessel_{name}", getattr(scipy.special, name), x, ulps=8, scale=1)


@pytest.mark.parametrize("n", [1, 3, 4, 30])
def test_polygamma_does_not_underflow_before_its_result(cluster, n):
    x = powers(0, 40 / n if n > 1 else 38).astype("f4")
    expected = scipy.special.polygamma(n, x.astype("f8")).astype("f4")
    assert_same(tt.polygamma(n, tt.tensor(x)), expected, ulps=16, scale=1e-38)


def test_branches_give_the_same_bits_compiled(cluster):
    def chain(a, x):
        return tt.digamma(x - 9) + a, tt.polygamma(1, x - 9) + a, tt.igammac(a, x) + a

    a, x = (tt.tensor(between(0, 20, seed).astype("f4")) for seed in (0, 1))
    for compiled, plain in zip(tt.compile(chain)(a, x), chain(a, x), strict=True):
        assert_same(compiled, plain.numpy())
