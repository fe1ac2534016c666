import functools
import itertools
from dataclasses import dataclass

import numpy as np
import pytest

from teletensor_worker.backends.cpu import pooling, pooling_backward
from tests.cpu.samples import FLOATS, assert_same, dirty, layouts, sample, scratch_bytes


@dataclass
class Pool:
    """One geometry, with the functions under test and the definition of a window."""

    size: tuple
    kernel: tuple
    stride: tuple
    padding: tuple = (0, 0)
    dilation: tuple = (1, 1)
    ceil: bool = True

    def starts(self, axis):
        size, stride, padding = self.size[axis], self.stride[axis], self.padding[axis]
        slack = size + 2 * padding - (self.kernel[axis] - 1) * self.dilation[axis] - 1
        count = (slack + self.ceil * (stride - 1)) // stride + 1
        return range(-padding, min(size, count * stride - padding), stride)

    def cells(self, place, margin=(0, 0)):
        """The window's (row, column) pairs in row-major order, up to `margin` outside the input."""
        along = []
        for axis, window in enumerate(place):
            start = self.starts(axis)[window]
            taps = (start + i * self.dilation[axis] for i in range(self.kernel[axis]))
            along.append([t for t in taps if -margin[axis] <= t < self.size[axis] + margin[axis]])
        return list(itertools.product(*along))

    def pooled(self, x):
        return (*x.shape[:2], len(self.starts(0)), len(self.starts(1)))

    def windows(self, x):
        for place in np.ndindex(self.pooled(x)):
            cells = self.cells(place[2:])
            yield place, [h * self.size[1] + w for h, w in cells], [x[place[:2] + c] for c in cells]

    def geometry(self, *names):
        return {name: getattr(self, name) for name in ("kernel", "stride", *names)}

    def max(self, x, with_indices=True):
        out = dirty(self.pooled(x), x.dtype)
        indices = dirty(out.shape, np.int64) if with_indices else None
        pooling.max_forward(x, out, indices, **self.geometry("padding", "dilation"))
        return out, indices

    def avg(self, x, include=True):
        out = dirty(self.pooled(x), x.dtype)
        pooling.avg_forward(x, out, count_include_pad=include, **self.geometry("padding"))
        return out

    def stochastic(self, x, uniform, with_indices=True):
        out = dirty(self.pooled(x), x.dtype)
        indices = dirty(out.shape, np.int64) if with_indices else None
        pooling.stochastic_forward(
            x, np.broadcast_to(uniform, out.shape), out, indices, **self.geometry()
        )
        return out, indices

    def stochastic_mean(self, x):
        out = dirty(self.pooled(x), x.dtype)
        pooling.stochastic_mean(x, out, **self.geometry())
        return out

    def max_backward(self, grad, indices):
        out = dirty((*grad.shape[:2], *self.size), grad.dtype)
        pooling.max_backward(grad, indices, out, **self.geometry("padding", "dilation"))
        return out

    def avg_backward(self, grad, include=True):
        out = dirty((*grad.shape[:2], *self.size), grad.dtype)
        pooling.avg_backward(grad, out, count_include_pad=include, **self.geometry("padding"))
        return out


PLAIN = [
    Pool((6, 5), (3, 3), (2, 2)),
    Pool((6, 7), (1, 1), (2, 2)),
    Pool((7, 9), (2, 3), (2, 1), ceil=False),
    Pool((9, 11), (9, 11), (1 << 40, 1)),
    Pool((2, 301), (3, 290), (2, 7)),
]
PADDED = [
    *PLAIN,
    Pool((6, 5), (3, 3), (2, 2), (1, 1)),
    Pool((4, 9), (7, 4), (1, 3), (3, 2)),
]
DILATED = [
    *PADDED,
    Pool((9, 10), (3, 2), (2, 1), (1, 1), (2, 3)),
    Pool((5, 8), (2, 4), (1, 2), (0, 2), (4, 2), ceil=False),
]


@pytest.fixture(params=["one block", "many blocks"])
def blocking(request, monkeypatch):
    if request.param == "many blocks":
        request.getfixturevalue("small_tiles")
        monkeypatch.setattr(pooling_backward, "BLOCK", 5)


def inputs(shape, special=False):
    """Every dtype, and float32 in every layout."""
    return [
        *(sample(shape, dtype, special=special) for dtype in FLOATS),
        *layouts(sample(shape, np.float32, special=special, seed=1))[1:],
    ]


def assert_close(actual, expected):
    eps = float(np.spacing(actual.dtype.type(1)))
    accumulated = 16 * min(eps, 2.0**-23)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=eps, atol=accumulated)


def plane(rows):
    return np.array(rows, np.float32)[None, None]


def test_the_geometry_of_the_oracle():
    x = plane([[0]])
    assert Pool((6, 5), (3, 3), (2, 2)).pooled(x)[2:] == (3, 2)
    assert Pool((6, 5), (3, 3), (2, 2), (1, 1)).pooled(x)[2:] == (4, 3)
    assert Pool((6, 7), (1, 1), (2, 2)).pooled(x)[2:] == (3, 4)


def test_padding_counts_towards_an_average():
    out = Pool((3, 3), (3, 3), (1, 1), (1, 1)).avg(plane([[2] * 3] * 3))
    assert_same(out, plane([[8 / 9, 4 / 3, 8 / 9], [4 / 3, 2, 4 / 3], [8 / 9, 4 / 3, 8 / 9]]))


def test_overhang_does_not_count_towards_an_average():
    assert_same(Pool((1, 7), (1, 2), (1, 3)).avg(plane([range(7)])), plane([[0.5, 3.5, 6]]))


def test_maximum_of_minus_infinity():
    out, indices = Pool((2, 2), (2, 2), (2, 2)).max(plane([[-np.inf] * 2] * 2))
    assert (out.item(), indices.item()) == (-np.inf, 0)


def test_a_dilated_window_may_have_no_cells():
    pool = Pool((2, 2), (2, 1), (1, 1), (1, 0), (3, 1))
    out, indices = pool.max(plane([[1, 2], [3, 4]]))
    assert_same(out, plane([[-np.inf, -np.inf]]))
    assert indices.ravel().tolist() == [4, 5]
    assert not pool.max_backward(np.ones_like(out), indices).any()


def test_stochastic_picks():
    pool, x = Pool((2, 2), (2, 2), (2, 2)), plane([[1, 2], [3, 4]])
    assert pool.stochastic(x, 0.25)[0].item() == 2
    assert pool.stochastic(x, 0.65)[0].item() == 4
    assert pool.stochastic_mean(x).item() == 3
    assert pool.stochastic(0 * x, 0.9)[1].item() == 0
    assert pool.stochastic_mean(-x).item() == 0
    for out_of_range in (-1.0, 2.0, np.nan):
        assert pool.stochastic(x, out_of_range)[1].item() == 0


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("pool", DILATED, ids=str)
def test_max_forward(pool, special, blocking):
    for x in inputs((2, 2, *pool.size), special):
        out, indices = pool.max(x)
        assert_same(pool.max(x, with_indices=False)[0], out)
        for place, cells, values in pool.windows(x.astype(np.float64)):
            nans = np.flatnonzero(np.isnan(values))
            pick = nans[-1] if nans.size else np.argmax(values)
            assert indices[place] == cells[pick]
            assert repr(float(out[place])) == repr(float(values[pick]))


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize("pool", PADDED, ids=str)
def test_average_both_ways(pool, include, blocking):
    shape = (2, 2, *pool.size)
    pooled = pool.pooled(np.empty(shape))
    weights = np.zeros((*pooled[2:], *pool.size))
    for place in np.ndindex(pooled[2:]):
        area = len(pool.cells(place, pool.padding if include else (0, 0)))
        for cell in pool.cells(place):
            weights[place + cell] = 1 / area
    for x in inputs(shape):
        assert_close(pool.avg(x, include), np.tensordot(x.astype(float), weights, [(2, 3)] * 2))
    for grad in inputs(pooled):
        assert_close(pool.avg_backward(grad, include), np.tensordot(grad.astype(float), weights))


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("pool", PLAIN, ids=str)
def test_stochastic_forward(pool, special, blocking):
    rng = np.random.default_rng(0)
    for x, u_dtype in zip(inputs((2, 2, *pool.size), special), itertools.cycle("fdd")):
        wide = np.float64 if x.dtype == np.float64 else np.float32
        uniform = rng.random(pool.pooled(x), np.dtype(u_dtype))
        out, indices = pool.stochastic(x, uniform)
        assert_same(pool.stochastic(x, uniform, with_indices=False)[0], out)
        means = np.empty(out.shape)
        for place, cells, values in pool.windows(x.astype(wide)):
            weights = np.where(np.array(values) > 0, values, wide(0))
            running = weights.cumsum()
            pick = np.argmax(running >= wide(uniform[place]) * running[-1])
            assert indices[place] == cells[pick]
            assert repr(float(out[place])) == repr(float(values[pick]))
            weights = weights.astype(np.float64)
            means[place] = (weights**2).sum() / weights.sum() if weights.any() else 0
        assert_close(pool.stochastic_mean(x), means)


@pytest.mark.parametrize("hostile", [False, True])
@pytest.mark.parametrize("pool", DILATED, ids=str)
def test_max_backward_ignores_indices_outside_their_window(pool, hostile, blocking):
    x = sample((2, 2, *pool.size), np.float32)
    indices = pool.max(x)[1]
    if hostile:
        width = pool.size[1]
        errors = [0, 0, 0, 1, -1, 2, width, -width, x[0, 0].size, 1 << 16, 1 << 32, -(1 << 63)]
        indices += np.random.default_rng(0).choice(errors, indices.shape)
    sent = [place for place, cells, _ in pool.windows(x) if indices[place] in cells]
    for grad in inputs(indices.shape):
        expected = np.zeros((2, 2, x[0, 0].size))
        for place in sent:
            expected[place[:2]][indices[place]] += float(grad[place])
        assert_close(pool.max_backward(grad, np.asfortranarray(indices)), expected.reshape(x.shape))


def test_no_planes():
    pool, x = Pool((4, 4), (2, 2), (2, 2)), np.empty((0, 3, 4, 4), np.float32)
    out, indices = pool.max(x)
    for pooled in (out, pool.avg(x), pool.stochastic(x, 0.5)[0], pool.stochastic_mean(x)):
        assert pooled.shape == (0, 3, 2, 2)
    assert pool.max_backward(out, indices).shape == pool.avg_backward(out).shape == x.shape


@pytest.mark.parametrize("kernel", [8, 2048])
def test_forward_scratch_is_small(kernel):
    pool = Pool((2048, 2048), (kernel, kernel), (kernel, kernel))
    x = np.ones((1, 1, 2048, 2048), np.float32)
    stochastic = functools.partial(pool.stochastic, uniform=0.5)
    for forward in (pool.max, pool.avg, stochastic, pool.stochastic_mean):
        assert scratch_bytes(functools.partial(forward, x)) < x.nbytes / 4


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_backward_scratch_is_a_few_times_the_output(dtype):
    pool = Pool((2048, 2048), (2, 2), (1, 1))
    x = np.ones((1, 1, 2048, 2048), dtype)
    grad, indices = pool.max(x)
    assert scratch_bytes(lambda: pool.max_backward(grad, indices)) < 5 * x.nbytes
    assert scratch_bytes(lambda: pool.avg_backward(grad)) < 5 * x.nbytes
