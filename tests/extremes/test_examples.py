"""Single steps that could overflow or underflow, where the sweep does not reach them."""

import numpy as np
import pytest

import teletensor as tt

BIG = 3e38


def close(actual, expected):
    np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-6, atol=2e-45)


@pytest.mark.parametrize(
    ("values", "decimals", "expected"),
    [
        (
            [1e36, 16777215.0, -np.inf, np.nan, 0.123456],
            5,
            [1e36, 16777215, -np.inf, np.nan, 0.12346],
        ),
        ([1.26e-39, 1.5, 0], 40, [1.3e-39, 1.5, 0]),
        ([1e-45, BIG], 1000, [1e-45, BIG]),
        ([BIG, 1234567.0], -3, [BIG, 1235000]),
        ([BIG, 1], -39, [0, 0]),
        ([BIG, np.inf], -1000, [0, np.inf]),
    ],
)
def test_rounding_to_places(cluster, values, decimals, expected):
    result = tt.tensor(values).round(decimals=decimals).numpy()
    np.testing.assert_array_equal(result, np.array(expected, np.float32))


def test_rounding_doubles_to_more_places_than_a_double_can_scale(cluster):
    x = tt.tensor([1.26e-310, 1e300], dtype=tt.float64)
    assert x.round(decimals=311).tolist() == [1.3e-310, 1e300]


def test_terms_that_overflow_in_a_sum_that_does_not(cluster):
    big, two = tt.tensor([BIG, 1.0]), tt.tensor([2.0, 2.0])
    close(tt.lerp(-big, big, 0.75), [BIG / 2, 0.5])
    close(tt.add(-big, big, alpha=2), [BIG, 1])
    close(tt.addcmul(-big, big, two), [BIG, 1])
    close(tt.addcdiv(-big, big, 1 / two), [BIG, 1])


def test_factors_that_leave_the_range_in_a_product_that_does_not(cluster):
    zero, huge, tiny = (tt.tensor([x]) for x in (0.0, 1e30, 1e-30))
    close(tt.addcmul(zero, huge, tiny, value=1e20), [1e20])
    close(tt.addcmul(zero, tiny, huge, value=1e-20), [1e-20])
    close(tt.addcdiv(zero, huge, huge, value=1e20), [1e20])
    close(tt.addcdiv(zero, tiny, tiny, value=1e-20), [1e-20])


def test_sigmoid_keeps_tiny_results(cluster):
    close(tt.tensor([-90.0, -100.0, 100.0]).sigmoid(), [np.exp(-90), np.exp(-100), 1])
    close(tt.tensor([-80 + 1j, -200 + 1j]).sigmoid(), [np.exp(-80 + 1j), 0])


def test_the_direction_of_a_complex_number_whose_magnitude_overflows(cluster):
    close(tt.tensor([BIG + BIG * 1j, 0j]).sgn(), [(1 + 1j) / 2**0.5, 0])


@pytest.mark.parametrize("p", [2, 3, 64, 1000, -2])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float32", 1e37), ("float32", 1e-30), ("float64", 1e300), ("float64", 1e-300)],
)
def test_norms(cluster, p, dtype, size):
    x = tt.tensor([3 * size, -4 * size], dtype=getattr(tt, dtype))
    np.testing.assert_allclose(x.norm(p=p).item(), 4 * size * (1 + 0.75**p) ** (1 / p), 1e-6)


def test_a_mean_of_halves_whose_sum_overflows_in_a_scatter(cluster):
    x, index = tt.tensor([4e4, 6e4, 5e4], dtype=tt.float16), tt.tensor([0, 0, 1])
    assert x[:2].index_reduce(0, index, x, "mean", include_self=False).tolist() == [49984, 49984]


def test_functions_whose_parameters_are_large(cluster):
    close(tt.kaiser_window(3, periodic=False, beta=800.0), [0, 1, 0])
    close(tt.tensor([BIG, -BIG]).sinc(), [0, 0])
    close(tt.matrix_exp(tt.tensor([[-BIG, 0], [BIG, -BIG]])), np.zeros((2, 2)))
    close(tt.special.zeta(tt.tensor([2, 1e100], dtype=tt.float64), 1e200) * 1e200, [1, 0])


def test_a_row_that_is_huge_leaves_the_others_their_digits(cluster):
    x = tt.tensor([[1e30, -1e30, 0], [1e-15, 0, -1e-15]])
    close(tt.cov(x), [[np.inf, 5e14], [5e14, 1e-30]])
    close(tt.cov(tt.tensor([1, 3, 1e30]), aweights=tt.tensor([1.0, 1, 0])), 2)
    close(
        tt.nn.functional.lp_pool1d(tt.tensor([[3e30, 4e30, 3e-30, 4e-30]]), 2, 2), [[5e30, 5e-30]]
    )


@pytest.mark.parametrize("size", [BIG, 1e-30])
def test_column_sums_that_are_fused_with_a_kernel_over_the_rows(cluster, size):
    """A GPU fuses them only over many rows. Each half's sum overflows, and the two cancel."""
    x = tt.full((2**15 + 1, 64), size)
    x[: 2**14].neg_()
    shares, sums = tt.compile(lambda x: (x / x.amax(1, keepdim=True), x.sum(0)))(x)
    close(shares.amin(), 1)
    np.testing.assert_allclose(sums.numpy(), size, 1e-2)


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_complex_matrices_whose_pivots_have_no_square(cluster, scale):
    rng = np.random.default_rng(0)
    plain = rng.normal(size=(3, 4, 4)) + 1j * rng.normal(size=(3, 4, 4)) + 4 * np.eye(4)
    for scales in (scale, [scale, 1, 1, 1 / scale], [[scale], [1], [1], [1 / scale]]):
        a = (plain * scales).astype(np.complex64)
        x, exact = tt.tensor(a), a.astype(np.complex128)
        for got, expected in zip(tt.linalg.slogdet(x), np.linalg.slogdet(exact), strict=True):
            np.testing.assert_allclose(got.numpy(), expected, rtol=1e-4)
        np.testing.assert_allclose(tt.linalg.inv(x).numpy(), np.linalg.inv(exact), rtol=1e-3)
    np.testing.assert_allclose(tt.linalg.det(x).numpy(), np.linalg.det(exact), rtol=1e-4)
