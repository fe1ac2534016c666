import itertools
import math

import numpy as np
import pytest

from teletensor_worker.backends.cpu import reduce as module
from teletensor_worker.backends.cpu import tiling
from tests.cpu.samples import (
    FLOATS,
    INTEGERS,
    REALS,
    assert_same,
    dirty,
    layouts,
    sample,
    scratch_bytes,
)


def output(x, dims, dtype):
    return dirty([n for axis, n in enumerate(x.shape) if axis not in dims], dtype)


def reduce(x, op, dims, dtype=None):
    out = output(x, dims, dtype or x.dtype)
    module.reduce(x, out, op=op, dims=dims)
    return out


def arg_reduce(x, dims, largest):
    values, indices = output(x, dims, x.dtype), output(x, dims, np.int64)
    module.arg_reduce(x, values, indices, largest=largest, dims=dims)
    return values, indices


def moments(x, dims, correction=1, root=False, dtype=None):
    var, mean = output(x, dims, dtype or x.dtype), output(x, dims, dtype or x.dtype)
    module.moments(x, var, mean, dims=dims, correction=correction, root=root)
    return var, mean


def every_dims(rank):
    return [dims for n in range(rank + 1) for dims in itertools.combinations(range(rank), n)]


def check_moments(x, dims):
    var, mean = moments(x, dims, correction=0, dtype=np.float64)
    np.testing.assert_allclose(var, x.astype(np.float64).var(dims), rtol=1e-12)
    np.testing.assert_allclose(mean, x.astype(np.float64).mean(dims), atol=1e-14)


def check_extremes(x, dims):
    plain = x.astype(np.float64) if x.dtype in FLOATS else x
    groups = np.moveaxis(plain, dims, range(x.ndim - len(dims), x.ndim))
    groups = groups.reshape(*groups.shape[: x.ndim - len(dims)], -1)
    for name in ("min", "max"):
        values, indices = arg_reduce(x, dims, largest=name == "max")
        assert_same(indices, getattr(groups, "arg" + name)(-1))
        assert_same(values, getattr(groups, name)(-1))
        assert_same(reduce(x, "a" + name, dims), values)


@pytest.mark.parametrize("shape", [(), (101,), (5, 7, 9), (3, 1, 17, 4)])
def test_every_dims_and_layout(shape, small_tiles):
    for dims in every_dims(len(shape)):
        for x in layouts(sample(shape, np.float32).round(1)):
            check_moments(x, dims)
            check_extremes(x, dims)
        for x in layouts(sample(shape, np.int16)):
            assert_same(reduce(x, "sum", dims, np.int64), x.sum(dims))


@pytest.mark.parametrize("size", [tiling.MIN_RUN, tiling.MIN_LENGTH, tiling.TILE])
@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_both_sides_of_each_threshold(size, offset):
    x = sample((size + offset, 2 + 2 * tiling.TILE // size), np.float32)
    for view, dims in itertools.product([x, x.T.copy()], [(0,), (1,)]):
        check_moments(view, dims)
        check_extremes(view, dims)


@pytest.mark.parametrize("size", [module.SMALL_GROUP, module.SMALL_GROUP + 1])
def test_both_sides_of_a_small_group(size):
    for dtype in FLOATS:
        check_moments(sample(size, dtype), (0,))
    assert moments(np.full(size, 0.1), (0,)) == (0, 0.1)


def test_rank_32_with_kept_dims_of_one():
    x = sample((3, *[1] * 29, 4, 5), np.float64)
    out = dirty((1, *x.shape[1:-1], 1), np.float64)
    module.reduce(x, out, op="sum", dims=(0, 31))
    np.testing.assert_allclose(out, x.sum((0, 31), keepdims=True))


@pytest.mark.parametrize("dtype", REALS, ids=str)
@pytest.mark.parametrize("special", [False, True])
def test_extremes_and_counts_of_every_dtype(dtype, special, small_tiles):
    for shape in [(), (60, 3)]:
        x = sample(shape, dtype, special=special)
        truth = x.astype(np.float64) != 0
        for dims in every_dims(x.ndim):
            check_extremes(x, dims)
            assert_same(reduce(x, "count_nonzero", dims, np.int64), truth.sum(dims))
            assert_same(reduce(x, "any", dims, bool), truth.any(dims))
            assert_same(reduce(x, "all", dims, bool), truth.all(dims))


def test_positions_beyond_int32():
    x = np.zeros((1 << 31) + 2, np.uint8)  # untouched pages take no memory
    x[-1] = 7
    assert arg_reduce(x, (0,), largest=True) == (7, (1 << 31) + 1)


def test_positions_without_values():
    indices = dirty((), np.int64)
    module.arg_reduce(np.array([[1, 7], [7, 0]]), None, indices, largest=True, dims=(0, 1))
    assert indices == 1


@pytest.mark.parametrize("source", [np.dtype(bool), *INTEGERS], ids=str)
def test_integer_sums_and_products_wrap(source, small_tiles):
    x = sample((70, 3), source) | source.type(1)
    for target in INTEGERS:
        assert_same(reduce(x, "sum", (0,), target), x.astype(target).sum(0, target))
        assert_same(reduce(x, "prod", (0,), target), x.astype(target).prod(0, target))


@pytest.mark.parametrize("source", REALS, ids=str)
def test_floating_results_are_rounded_once(source):
    x = sample((2, 3), source)
    for op, target in itertools.product(["sum", "mean", "prod"], [*FLOATS, np.complex64]):
        expected = getattr(x.astype(np.float64), op)(0).astype(target)
        assert_same(reduce(x, op, (0,), target), expected)


def test_complex_input():
    x = np.array([[1j, 0], [2 + 1j, 3]], np.complex64)
    assert reduce(x, "sum", (0,)).tolist() == [2 + 2j, 3]
    assert reduce(x, "mean", (0,)).tolist() == [1 + 1j, 1.5]
    assert reduce(x, "prod", (0,)).tolist() == [-1 + 2j, 0]
    assert reduce(x, "count_nonzero", (0,), np.int64).tolist() == [2, 1]
    assert reduce(x, "all", (0,), bool).tolist() == [True, False]


@pytest.mark.parametrize("columns", [2, 40])
def test_sums_are_accurate_on_an_outer_dim(columns):
    x = np.full((200_000, columns), 0.1, np.float32)
    assert_same(reduce(x, "mean", (0,)), x[0])


def test_empty_groups_and_no_groups():
    x = np.zeros((0, 2), np.float32)
    for op, identity in {"sum": 0, "prod": 1, "mean": np.nan, "count_nonzero": 0}.items():
        assert_same(reduce(x, op, (0,)), [identity] * 2)
    assert not reduce(x, "any", (0,), bool).any()
    assert reduce(x, "all", (0,), bool).all()
    assert np.isnan(moments(x, (0,))).all()
    assert reduce(x, "amax", (1,)).shape == arg_reduce(x, (1,), True)[1].shape == (0,)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_moments_of_every_dtype(dtype, small_tiles):
    for shape in [(), (70, 9)]:
        for dims in every_dims(len(shape)):
            check_moments(sample(shape, dtype), dims)


@pytest.mark.parametrize(("shape", "dims"), [((2,), (0,)), ((2, 1), (0,)), ((2, 1), (0, 1))])
def test_variance_does_not_cancel(shape, dims):
    x = np.array([2281.5, 2281.25], np.float32).reshape(shape)
    assert moments(x, dims)[0].item() == 0.03125


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row", [[100, -100], [0.1, 1e30 / 3]])
def test_constant_columns_have_no_deviation(row, dtype):
    x = np.tile(np.array(row, dtype), (10**6, 1))
    std, mean = moments(x, (0,), root=True)
    assert std.tolist() == [0, 0]
    assert_same(mean, x[0])


def test_float16_is_rounded_last():
    x = np.array([-300, 300, 0, 0], np.float16)
    assert moments(x, (0,), correction=0)[0] == np.float16(45000)
    assert moments(x * 2, (0,), correction=0, root=True)[0] == np.float16(math.sqrt(180000))


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1e14)])
@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)])
def test_a_large_mean_costs_no_accuracy(dtype, offset, dims):
    x = sample((700, 300), dtype) + offset
    expected = (x.astype(np.float64) - offset).var(dims, ddof=1)
    np.testing.assert_allclose(
        moments(x, dims)[0], expected, rtol=4096 * np.finfo(float).eps + 1e-7
    )


def test_corrections():
    one, three = np.array([5.0]), np.array([1.0, 2.0, 3.0])
    assert np.isnan(moments(one, (0,), correction=1)[0])
    assert moments(one, (0,), correction=0)[0] == 0
    assert moments(three, (0,), correction=0, root=True)[0] == pytest.approx(0.8164966)
    assert moments(three, (0,), correction=0.5)[0] == 0.8
    assert moments(three, (0,), correction=4)[0] == np.inf


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("position", [0, 99])
def test_an_infinity_gives_an_infinite_mean_and_no_variance(dtype, position, small_tiles):
    for groups in (1, 2):
        x = np.ones((100, groups), dtype)
        x[position] = np.inf
        var, mean = moments(x, (0,))
        assert np.isnan(var).all() and (mean == np.inf).all()


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)])
def test_scratch_is_small(dims):
    x = np.zeros((2048, 4096), np.float16)
    for call in (
        lambda: moments(x, dims),
        lambda: reduce(x, "sum", dims, np.float64),
        lambda: arg_reduce(x, dims, True),
    ):
        assert scratch_bytes(call) < x.nbytes / 4
