"""The pooling kernels against an oracle that writes out every window."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from teletensor_worker.backends.cuda import pooling

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

from teletensor_worker.backends.cuda.gpu import Gpu  # noqa: E402

DTYPES = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]


class Case(NamedTuple):
    shape: tuple
    kernel: tuple
    stride: tuple
    padding: tuple = (0, 0)
    dilation: tuple = (1, 1)
    ceil_mode: bool = True

    def options(self, *names):
        return {name: getattr(self, name) for name in ("kernel", "stride", *names)}

    def lines(self, axis):
        """The rows or the columns of each window, which may lie outside the input."""
        size = self.shape[2 + axis]
        kernel, stride, padding, dilation = (pair[axis] for pair in self[1:5])
        room = size + 2 * padding - (kernel - 1) * dilation - 1
        starts = np.arange(0, room + (stride if self.ceil_mode else 1), stride) - padding
        return starts[starts < size, None] + np.arange(kernel) * dilation

    def cells(self, margin=(0, 0)):
        """Each window's cell indices in row-major order, and which are within `margin` of x."""
        (height, width), (top, left) = self.shape[2:], margin
        h, w = self.lines(0)[:, None, :, None], self.lines(1)[None, :, None, :]
        inside = (h >= -top) & (h < height + top) & (w >= -left) & (w < width + left)
        flat = (*inside.shape[:2], -1)
        return (h * width + w).reshape(flat), inside.reshape(flat)

    @property
    def pooled(self):
        return *self.shape[:2], len(self.lines(0)), len(self.lines(1))

    def windows(self, x, outside):
        cells, inside = self.cells()
        planes = x.astype(np.float64).reshape(*self.shape[:2], -1)
        return np.where(inside, planes[:, :, cells * inside], outside)

    def index_of(self, choice):
        cells, _ = self.cells()
        return np.take_along_axis(cells[None, None], choice[..., None], -1)[..., 0]

    def areas(self, count_include_pad):
        return self.cells(self.padding if count_include_pad else (0, 0))[1].sum(-1)

    def scatter(self, shares):
        """Adds up what each window sends to each of its cells."""
        cells, inside = self.cells()
        planes = np.zeros((*self.shape[:2], math.prod(self.shape[2:])))
        np.add.at(planes, (..., cells * inside), np.where(inside, shares, 0))
        return planes.reshape(self.shape)


SMALL = Case((2, 9, 21, 38), (3, 3), (2, 2), (1, 1))
LARGE = Case((2, 9, 29, 40), (11, 12), (9, 3), (2, 5))
CASES = {
    "2x2": Case((2, 3, 19, 70), (2, 2), (2, 2)),
    "overlapping": Case((2, 3, 17, 33), (3, 3), (1, 1), (1, 1)),
    "edges left over": Case((2, 3, 20, 22), (3, 3), (2, 2), ceil_mode=False),
    "gaps": Case((2, 3, 23, 31), (2, 1), (3, 5)),
    "dilated": Case((2, 3, 23, 31), (3, 2), (2, 3), (1, 1), (2, 3)),
    "tiny planes": Case((50, 13, 2, 1), (3, 3), (2, 2), (1, 1)),
    "one row": Case((2, 11, 1, 97), (1, 3), (1, 2), (0, 1)),
    "one row, large window": Case((2, 11, 1, 397), (1, 120), (1, 50), (0, 7)),
    "81 cells": Case((1, 2, 20, 21), (9, 9), (4, 4), (4, 4)),
    "82 cells": Case((1, 2, 9, 70), (2, 41), (1, 1), (1, 20)),
    "two rows to a strip": Case((1, 2, 43, 29), (7, 7), (3, 3), (2, 3)),
    "stride 5": Case((1, 2, 43, 29), (6, 6), (5, 5)),
    "stride 6": Case((1, 2, 43, 29), (6, 6), (6, 6)),
    "stride 8": Case((1, 2, 43, 29), (2, 2), (8, 8)),
    "stride 9": Case((1, 2, 43, 29), (2, 2), (9, 9)),
    "dilation 9": Case((1, 2, 43, 49), (3, 4), (2, 1), (1, 2), (9, 10)),
    "100 windows over a strip": Case((1, 2, 19, 23), (3, 10), (1, 1), (1, 5)),
    "110 windows over a strip": Case((1, 2, 19, 23), (4, 10), (1, 1), (2, 5)),
    "plane of 30": Case((9, 11, 5, 6), (5, 6), (5, 6)),
    "plane of 49": Case((9, 11, 7, 7), (7, 7), (7, 7)),
    "plane for a few warps": Case((1, 3, 23, 29), (23, 29), (1, 1)),
    "plane for a block": Case((1, 2, 131, 127), (131, 127), (131, 127)),
    "larger than the plane": Case((2, 3, 40, 50), (70, 60), (9, 9), (20, 9)),
    "whole columns": Case((1, 2, 300, 37), (300, 1), (1, 1)),
}


def contiguous(host):
    return cupy.asarray(host)


def permuted(*order):
    return lambda host: cupy.asarray(host.transpose(order).copy()).transpose(*np.argsort(order))


def flipped(host):
    return cupy.asarray(host[::-1, ::-1, ::-1, ::-1].copy())[::-1, ::-1, ::-1, ::-1]


def sliced(host):
    n, c, h, w = host.shape
    larger = np.full((n, c + 1, h + 2, 2 * w + 1), 99, host.dtype)
    larger[:, 1:, 1:-1, 1::2] = host
    return cupy.asarray(larger)[:, 1:, 1:-1, 1::2]


LAYOUTS = {
    "channels last": permuted(0, 2, 3, 1),
    "transposed": permuted(0, 1, 3, 2),
    "flipped": flipped,
    "sliced": sliced,
}


@pytest.fixture(scope="module")
def gpu():
    return Gpu()


def poisoned(shape, dtype):
    return cupy.asarray(np.full(shape, -77, dtype))


def sample(shape, dtype, specials=()):
    """Quarters, so that there are ties and that sums are exact, and a few special values."""
    rng = np.random.default_rng(0)
    x = rng.integers(-8, 20, shape) / 4
    for special in specials:
        x.flat[rng.integers(0, x.size, 2 + x.size // 500)] = special
    return x.astype(dtype)


def assert_same(found, expected, ulps=0):
    """Compares after rounding `expected`. `ulps` are of the largest finite value expected."""
    expected = expected.astype(found.dtype).astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    tolerance = ulps * float(ml_dtypes.finfo(found.dtype).eps) * scale
    np.testing.assert_allclose(found.get().astype(np.float64), expected, 0, tolerance)


def check_picks(pool, case, x, choice):
    """`pool(out, indices)` picks cell number `choice` of each window, with or without indices."""
    values = np.take_along_axis(case.windows(x, np.nan), choice[..., None], -1)[..., 0]
    for indices in (None, poisoned(case.pooled, np.int64)):
        out = poisoned(case.pooled, x.dtype)
        pool(out, indices)
        assert_same(out, values)
        assert (np.signbit(out.get().astype(float)) == np.signbit(values))[values == 0].all()
    np.testing.assert_array_equal(indices.get(), case.index_of(choice))


def check_max(gpu, case, dtype, upload):
    x = sample(case.shape, dtype, [np.inf, -np.inf, np.nan])
    x[0, 0] = -np.inf
    x[0, 1] = np.copysign(0, sample(case.shape[2:], float) - 2)
    windows, (_, inside) = case.windows(x, -np.inf), case.cells()
    first_maximum = ((windows == windows.max(-1, keepdims=True)) & inside).argmax(-1)
    last_nan = windows.shape[-1] - 1 - np.isnan(windows)[..., ::-1].argmax(-1)
    choice = np.where(np.isnan(windows).any(-1), last_nan, first_maximum)
    options = case.options("padding", "dilation")
    check_picks(
        lambda *outs: pooling.max_forward(gpu, upload(x), *outs, **options), case, x, choice
    )


def check_max_backward(gpu, case, dtype, upload):
    rng = np.random.default_rng(1)
    grad, out = sample(case.pooled, dtype, [np.inf, np.nan]), poisoned(case.shape, dtype)
    indices = case.index_of(rng.integers(0, math.prod(case.kernel), case.pooled))
    # Some indices stray: to a neighbour, far outside, or to a cell that shares the low 32 bits.
    indices += rng.choice([0] * 12 + [1, -1, 10**6, 2**32, -(2**62)], case.pooled)
    options = case.options("padding", "dilation")
    pooling.max_backward(gpu, upload(grad), upload(indices), out, **options)
    named = case.cells()[0] == indices[..., None]
    assert_same(out, case.scatter(np.where(named, grad.astype(float)[..., None], 0)))


def check_average(gpu, case, dtype, upload):
    case = case._replace(dilation=(1, 1))
    x = sample(case.shape, dtype)
    x[0, 0, 0, 0], x[0, 0, -1, -1] = np.inf, np.nan
    for count in (False, True):
        out, options = poisoned(case.pooled, dtype), case.options("padding")
        pooling.avg_forward(gpu, upload(x), out, count_include_pad=count, **options)
        assert_same(out, case.windows(x, 0).sum(-1) / case.areas(count))


def check_average_backward(gpu, case, dtype, upload):
    case = case._replace(dilation=(1, 1))
    grad = sample(case.pooled, dtype)
    grad[0, 0, -1, -1] = np.inf
    for count in (False, True):
        out, options = poisoned(case.shape, dtype), case.options("padding")
        pooling.avg_backward(gpu, upload(grad), out, count_include_pad=count, **options)
        shares = grad.astype(float) / case.areas(count)
        # The 16-bit types round only once. The others round at each window.
        assert_same(out, case.scatter(shares[..., None]), ulps=1 if dtype.itemsize == 2 else 4)


def check_stochastic(gpu, case, dtype, upload):
    case, rng = case._replace(padding=(0, 0), dilation=(1, 1)), np.random.default_rng(2)
    x = (sample(case.shape, float, [np.nan]) * rng.random(case.shape)).astype(dtype)
    x[0, 0] = 0
    wide = np.float64 if dtype == np.float64 else np.float32
    running = np.fmax(case.windows(x, 0), 0).astype(wide).cumsum(-1)
    # Aim at the very edge of a cell, where any other order of summation would pick differently.
    aim = rng.integers(0, running.shape[-1], (*case.pooled, 1))
    edge = np.take_along_axis(running, aim, -1) / np.maximum(running[..., -1:], 1e-9)
    for uniform in (edge.astype(np.float32), edge.astype(np.float64) % 1):
        choice = (running >= uniform.astype(wide) * running[..., -1:]).argmax(-1)
        inputs = gpu, upload(x), upload(uniform[..., 0])

        def pool(*outs, inputs=inputs):
            pooling.stochastic_forward(*inputs, *outs, **case.options())

        check_picks(pool, case, x, choice)


def check_stochastic_mean(gpu, case, dtype, upload):
    case = case._replace(padding=(0, 0), dilation=(1, 1))
    x, out = sample(case.shape, dtype, [np.nan]), poisoned(case.pooled, dtype)
    x[0, 0] = -1
    pooling.stochastic_mean(gpu, upload(x), out, **case.options())
    weights = np.fmax(case.windows(x, 0), 0)
    assert_same(out, (weights**2).sum(-1) / np.maximum(weights.sum(-1), 1e-9))


def for_each_op(test):
    forward = [check_max, check_average, check_stochastic, check_stochastic_mean]
    test = pytest.mark.parametrize("check", [*forward, check_max_backward, check_average_backward])(
        test
    )
    return pytest.mark.filterwarnings("ignore:invalid value")(test)


@for_each_op
@pytest.mark.parametrize("name", CASES)
def test_windows(gpu, check, name):
    case = CASES[name]
    if check in (check_stochastic, check_stochastic_mean):  # These have no padding to fit into.
        case = case._replace(kernel=tuple(map(min, case.kernel, case.shape[2:])))
    check(gpu, case, np.dtype("float32"), contiguous)


@for_each_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(gpu, check, dtype):
    for case in (SMALL, LARGE, CASES["plane for a few warps"]):
        check(gpu, case, dtype, contiguous)


@for_each_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(gpu, check, layout):
    for case in (SMALL, LARGE, CASES["plane of 49"], CASES["one row, large window"]):
        check(gpu, case, np.dtype("float32"), LAYOUTS[layout])


@for_each_op
@pytest.mark.parametrize("blocks", [1, 3])
def test_tiny_grid(check, blocks):
    gpu = Gpu(max_blocks=blocks)
    for case in (SMALL, LARGE, CASES["plane for a few warps"]):
        check(gpu, case, np.dtype("float32"), contiguous)


@for_each_op
def test_a_stride_too_large_for_32_bits(gpu, check):
    check(gpu, Case((2, 3, 9, 11), (3, 2), (2**40, 2)), np.dtype("float32"), contiguous)


def plane(rows, dtype=np.float32):
    return cupy.asarray(np.array(rows, dtype)[None, None])


def test_average_counts_the_padding(gpu):
    out, options = poisoned((1, 1, 3, 3), np.float32), {"kernel": (3, 3), "stride": (1, 1)}
    twos = cupy.broadcast_to(plane([[2]]), (1, 1, 3, 3))
    pooling.avg_forward(gpu, twos, out, padding=(1, 1), count_include_pad=True, **options)
    corner, edge = 8 / 9, 4 / 3
    assert_same(
        out[0, 0], np.array([[corner, edge, corner], [edge, 2, edge], [corner, edge, corner]])
    )


def test_average_of_a_window_that_hangs_over_the_edge(gpu):
    out, options = poisoned((1, 1, 1, 3), np.float32), {"kernel": (1, 2), "stride": (1, 3)}
    pooling.avg_forward(
        gpu, plane([range(7)]), out, padding=(0, 0), count_include_pad=True, **options
    )
    assert out.get().ravel().tolist() == [0.5, 3.5, 6]


@pytest.mark.parametrize(("u", "cell"), [(0, 0), (0.25, 1), (0.65, 3), (2, 0), (np.nan, 0)])
def test_stochastic_picks_by_running_sum(gpu, u, cell):
    out, indices = poisoned((1, 1, 1, 1), np.float32), poisoned((1, 1, 1, 1), np.int64)
    x = plane([[1, 2], [3, 4]])
    pooling.stochastic_forward(gpu, x, plane([[u]]), out, indices, kernel=(2, 2), stride=(2, 2))
    assert (out.item(), indices.item()) == (cell + 1, cell)


@pytest.mark.parametrize("scale", [1, 2.0**100, 2.0**-149])
def test_stochastic_mean_weighs_cells_by_themselves(gpu, scale):
    x, out = plane(np.array([[1, 2], [3, 4]]) * scale), poisoned((1, 1, 1, 1), np.float32)
    pooling.stochastic_mean(gpu, x, out, kernel=(2, 2), stride=(2, 2))
    assert out.item() == 3 * scale


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
@pytest.mark.parametrize("name", ["2x2", "82 cells", "plane of 49", "plane for a block"])
def test_sums_that_overflow_beside_sums_that_do_not(gpu, name, dtype):
    """Neighbouring planes share a warp or a block, and only every other one is summed again."""
    case, limits = CASES[name]._replace(padding=(0, 0)), np.finfo(dtype)
    units, out = sample(case.shape, float), poisoned(case.pooled, dtype)
    scales = np.resize([2.0 ** (limits.maxexp - 3), 2.0 ** (limits.minexp + 20)], case.shape[1])
    scales = scales[:, None, None]
    x, windows = contiguous((units * scales).astype(dtype)), case.windows(units, 0)

    pooling.avg_forward(gpu, x, out, count_include_pad=False, **case.options("padding"))
    np.testing.assert_allclose(out.get() / scales, windows.sum(-1) / case.areas(False), 1e-6)

    weights = np.fmax(windows, 0)
    pooling.stochastic_mean(gpu, x, out, **case.options())
    expected = (weights**2).sum(-1) / np.maximum(weights.sum(-1), 1e-9)
    np.testing.assert_allclose(out.get() / scales, expected, 1e-6)

    running, indices = weights.cumsum(-1), poisoned(case.pooled, np.int64)
    halves = contiguous(np.full(case.pooled, 0.5, dtype))
    pooling.stochastic_forward(gpu, x, halves, out, indices, **case.options())
    choice = (running >= running[..., -1:] / 2).argmax(-1)
    np.testing.assert_array_equal(indices.get(), case.index_of(choice))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_subnormals_survive(gpu, dtype):
    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    x, out = plane(np.arange(9).reshape(3, 3) * tiny, dtype), poisoned((1, 1, 1, 1), dtype)
    options = {"kernel": (3, 3), "stride": (2, 2), "padding": (0, 0)}
    pooling.max_forward(gpu, x, out, None, dilation=(1, 1), **options)
    assert float(out.get().item()) == 8 * tiny
    pooling.avg_forward(gpu, x, out, count_include_pad=True, **options)
    assert float(out.get().item()) == 4 * tiny


@pytest.mark.parametrize("size", [2, 16])
def test_huge(gpu, size):
    """One plane of more than 2^31 cells, so that the indices themselves need 64 bits."""
    side, options = 46_352, {"kernel": (size, size), "stride": (size, size), "padding": (0, 0)}
    x = cupy.zeros((1, 1, side, side), np.float16)
    x[0, 0, -1, -1] = size * size
    out = cupy.full((1, 1, side // size, side // size), -1, np.float16)
    indices = cupy.full(out.shape, -1, np.int64)

    def holds_only(array, value, count):
        return int(cupy.count_nonzero(array)) == count and float(array[0, 0, -1, -1]) == value

    pooling.max_forward(gpu, x, out, indices, dilation=(1, 1), **options)
    assert holds_only(out, size * size, 1)
    assert int(indices[0, 0, -1, -1]) == side * side - 1
    x.fill(-1)
    pooling.max_backward(gpu, out, indices, x, dilation=(1, 1), **options)
    assert holds_only(x, size * size, 1)
    pooling.avg_backward(gpu, out, x, count_include_pad=True, **options)
    assert holds_only(x, 1, size * size)
    pooling.avg_forward(gpu, x, out, count_include_pad=True, **options)
    assert holds_only(out, 1, 1)
