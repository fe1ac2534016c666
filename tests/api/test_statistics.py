"""Reductions, scans and order at the edges: overflow, infinities, NaN and conversions."""

from math import inf, log, nan

import ml_dtypes
import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import dtypes
from tests.support.arrays import Maker, assert_same, wide

each_float = pytest.mark.parametrize("dtype", dtypes.FLOATING, ids=str)


def assert_near(actual, values, ulps=2):
    assert_same(actual, np.array(values, np.float64).astype(actual.dtype), ulps=ulps)


@each_float
def test_a_norm_that_fits_is_found(dtype, cluster):
    limits = ml_dtypes.finfo(dtype)
    for unit in (2.0 ** (limits.maxexp - 5), float(limits.smallest_normal)):
        x = tt.tensor(np.array([5, -12]) * unit, dtype)
        assert_near(x.norm(), 13 * unit, ulps=0)
        assert_near(x.norm(3), 1853 ** (1 / 3) * unit)
        assert_near(x.norm(-3), (5**-3 + 12**-3) ** (-1 / 3) * unit)
        assert_near(x.norm(1000), 12 * unit)
        assert_near(x.normalize(dim=0, eps=0), [5 / 13, -12 / 13])


@each_float
def test_norms_of_zeros_infinities_and_nan(dtype, cluster):
    x = tt.tensor([[0, 0], [-inf, 1], [inf, -inf], [inf, nan], [1, nan]], dtype)
    for p in (0.5, 1, 2, 3, 100, inf):
        assert_near(x.norm(p, dim=1), [0, inf, inf, nan, nan])
    for p in (-0.5, -2, -100, -inf):
        assert_near(x.norm(p, dim=1), [0, 1, inf, nan, nan])


def test_each_row_of_doubles_is_measured_at_its_own_scale(cluster):
    rows = np.random.default_rng(0).integers(-999, 999, (7, 3001)).astype(np.float64)
    units = 2.0 ** np.array([-1000, -540, -480, 0, 490, 510, 1000])
    x, wanted = tt.tensor(rows * units[:, None]), np.linalg.norm(rows, axis=1) * units
    assert_near(x.norm(dim=1), wanted, ulps=0)
    assert_near(x.T.contiguous().norm(dim=0), wanted, ulps=0)


def test_a_norm_to_divide_by_need_not_fit_half_precision(cluster):
    x = tt.tensor([[60000] * 4, [0] * 4], tt.float16)
    assert x.normalize().tolist() == [[0.5] * 4, [0] * 4]
    assert x.renorm(2, 0, 2).tolist() == [[1] * 4, [0] * 4]


@each_float
def test_exponentials_of_extremes(dtype, cluster):
    big = float(ml_dtypes.finfo(dtype).max)
    rows = [[big, big], [-big, -big], [0, -inf], [-inf, -inf], [inf, 0], [inf, -inf], [nan, 0]]
    x = tt.tensor(rows, dtype)
    assert_near(x.logsumexp(1), [big, -big, 0, -inf, inf, inf, nan])
    assert_near(x.softmax(1), [[0.5, 0.5]] * 2 + [[1, 0]] + [[nan, nan]] * 4)
    assert_near(x.log_softmax(1), [[-log(2)] * 2] * 2 + [[0, -inf]] + [[nan, nan]] * 4)


def test_long_sums_do_not_stall_in_half_precision(cluster):
    ones = tt.ones(70000, dtype=tt.float16)
    assert_near(ones.logsumexp(0), 1 + log(70000))
    assert_near(ones.log_softmax(0)[0], -log(70000))
    assert_near(ones.bfloat16().cumsum(0), np.arange(1, 70001), ulps=0)


def test_scans_convert_first_and_keep_integers_exact(cluster):
    assert_same(tt.tensor([1.5, 2.5]).cumsum(0, dtype=tt.int8), np.int8([1, 3]))
    assert_same(tt.tensor([1, 2]).cumprod(0, dtype=tt.complex64), np.complex64([1, 2]))
    assert tt.tensor([2**60, 1]).cumsum(0).tolist() == [2**60, 2**60 + 1]
    with pytest.raises(TypeError, match="in place"):
        tt.ones(3).cumsum_(0, dtype=tt.float64)


@pytest.mark.parametrize("shape", [(3, 2000), (2000, 3), (2, 2**23 + 1)], ids=str)
def test_scans_of_long_rows_and_of_many(shape, cluster):
    totals = tt.ones(1, dtype=tt.int32).expand(shape).cumsum(1, dtype=tt.int32)
    assert (totals == tt.arange(1, shape[1] + 1, dtype=tt.int32)).all()


@pytest.mark.parametrize("dtype", [tt.bfloat16, tt.float32], ids=str)
def test_totals_in_another_kind(dtype, cluster):
    array = Maker(dtype)(4, 5)
    x, values = tt.tensor(array), wide(array)
    for name in ("sum", "prod"):
        ours, theirs = getattr(x, name), getattr(np, name)
        assert_same(ours(1, dtype=tt.int32), theirs(values.astype(int), 1).astype(np.int32))
        assert_same(ours(1, dtype=tt.complex64), theirs(values, 1).astype(np.complex64), ulps=1)
    x = tt.tensor([[0.5, -0.5], [0, 0.5], [0, 0]], dtype)
    assert x.sum(1, dtype=tt.bool).tolist() == [True, True, False]
    assert x.prod(1, dtype=tt.bool).tolist() == [True, False, False]


def test_a_large_total_is_converted_in_parts(cluster):
    x = tt.tensor([[1.5], [-1.5], [-1.5]], tt.bfloat16).expand(3, 2**21 + 1)
    assert x.sum(1, dtype=tt.int64).tolist() == [2**21 + 1, -(2**21) - 1, -(2**21) - 1]
    assert x.prod(1, dtype=tt.int8).tolist() == [1, -1, -1]
    assert (x.sum(0, dtype=tt.int8) == -1).all()


@each_float
def test_nan_ranks_highest(dtype, cluster):
    x = tt.tensor([2, nan, -0.0, inf, 0.0, -nan, 2], dtype)
    assert x.argsort().tolist() == [2, 4, 0, 6, 3, 1, 5]
    assert x.argsort(descending=True).tolist() == [1, 5, 3, 0, 6, 2, 4]
    assert x.kthvalue(6).indices.item() == 1
    assert x.median(0).indices.item() == 1
    assert_near(x.median(), nan)
    assert_near(x[:0].median(), nan)
    assert [each.item() for each in tt.tensor([nan, nan, 3], dtype).mode()] == [3, 2]
    for shape in [(7,), (2, 7)]:
        sequence, values = x.sort().values.expand(shape), x.expand(shape)
        assert (tt.searchsorted(sequence, values) == [2, 5, 0, 4, 0, 5, 2]).all()
        assert (tt.searchsorted(sequence, values, right=True) == [4, 7, 2, 5, 2, 7, 4]).all()


def test_searchsorted_takes_a_sorter_and_values_of_any_dtype(cluster):
    x = tt.tensor([30, 10, 20], tt.int8)
    found = [tt.searchsorted(x, each, sorter=x.argsort()) for each in (10.5, 1000, [20, -500])]
    assert [each.tolist() for each in found] == [1, 3, [1, 0]]


def test_take_along_dim_counts_from_the_end(cluster):
    x = tt.arange(6).reshape(2, 3)
    assert x.take_along_dim(tt.tensor([[-1], [-3]]), 1).tolist() == [[2], [3]]


def test_histc_at_the_edges(cluster):
    x = tt.tensor([0.7, 0, 1, -0.1, 1.1, nan, inf])
    assert x.histc(10, 0, 1).tolist() == [1, 0, 0, 0, 0, 0, 0, 1, 0, 1]
    assert tt.tensor([-3e38, 1e38, 3e38]).histc(2).tolist() == [1, 2]
    assert tt.tensor([1e30, 1e30]).histc(3).tolist() == [0, 2, 0]
    with pytest.raises(ValueError, match="not finite"):
        x.histc().numpy()


def test_bincount_refuses_what_no_bins_can_count(cluster):
    with pytest.raises(ValueError, match="negative"):
        tt.tensor([1, -1]).bincount()
    with pytest.raises(ValueError, match="bins"):
        tt.tensor([2**63 - 1]).bincount()
    with pytest.raises(tt.OutOfMemoryError):
        tt.tensor([2**50]).bincount()
    assert_same(tt.tensor([1, 1]).bincount(tt.tensor([2, 3])), np.float64([0, 5]))
