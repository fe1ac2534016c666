import numpy as np
import pytest

from teletensor_worker.backends.cpu import ranking
from teletensor_worker.backends.cpu import topk as module
from tests.cpu.samples import FLOATS, REALS, dirty, layouts, sample, scratch_bytes


def outputs(x, k, dim):
    shape = (*x.shape[:dim], k, *x.shape[dim + 1 :])
    return dirty(shape, x.dtype), dirty(shape, np.int64)


def topk(x, k, dim=0, largest=True):
    values, indices = outputs(x, k, dim)
    module.topk(x, values, indices, k=k, dim=dim, largest=largest)
    return values, indices


def check(x, ks, dim):
    """Compare with a stable sort of the ranks. `np.unique` puts NaN last and merges the zeros."""
    plain = x.astype(np.float64) if x.dtype in FLOATS else x
    ranks = np.unique(plain, return_inverse=True)[1].reshape(x.shape)
    for largest in (True, False):
        order = np.argsort(-ranks if largest else ranks, axis=dim, kind="stable")
        for k in ks:
            values, indices = topk(x, k, dim, largest)
            expected = order.take(range(k), axis=dim)
            np.testing.assert_array_equal(indices, expected)
            assert values.tobytes() == np.take_along_axis(x, expected, dim).tobytes()


def test_nan_is_the_largest():
    x = np.array([-1, np.nan, 2, 1], np.float32)
    values, indices = topk(x, 1)
    assert np.isnan(values[0]) and indices.tolist() == [1]
    assert [a.tolist() for a in topk(x, 1, largest=False)] == [[-1], [0]]


def test_the_lowest_index_wins_a_tie():
    assert topk(np.array([3, 2, 3, 2, 1, 1]), 3)[1].tolist() == [0, 2, 1]
    assert topk(np.array([-0.0, 0.0, -0.0]), 3)[1].tolist() == [0, 1, 2]


def test_indices_beyond_int32():
    x = np.zeros((1 << 31) + 1000, np.uint8)  # untouched pages take no memory
    x[[5, -900, -1]] = [1, 3, 2]
    assert topk(x, 4)[1].tolist() == [x.size - 900, x.size - 1, 5, 0]


def test_smallest_per_row():
    x = np.array([[1, 4, 2, 5, 3], [7, 1, 8, 0, 2]])
    assert topk(x, 3, 1, largest=False)[1].tolist() == [[0, 2, 4], [3, 1, 4]]


@pytest.mark.parametrize("shape", [(5, 3, 4), (7, 6, 9, 5), (0, 3), (2, *[1] * 29, 70, 3)])
def test_every_dim_and_layout(shape):
    for x in layouts(sample(shape, np.float32, special=True)):
        for dim in {0, 1, x.ndim - 2, x.ndim - 1}:
            check(x, {0, shape[dim] // 2, shape[dim]}, dim)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_every_dtype_on_every_path(dtype, special, monkeypatch):
    monkeypatch.setattr(module, "BLOCK", 512)
    monkeypatch.setattr(module, "MIN_CHUNKED_SIZE", 0)
    x = sample((2, 1543, 2), dtype, special=special)
    check(x, [1, 5, 100, 700, 1542, 1543], 1)
    check(x.transpose(0, 2, 1).copy(), [1, 5, 100, 1543], 2)


@pytest.mark.parametrize("dim", [0, 1])
def test_chunks_in_every_layout(dim):
    for x in layouts(np.moveaxis(sample((1031, 40), np.float32), 0, dim).copy()):
        check(x, [1, 3], dim)


@pytest.mark.parametrize(
    "size", [ranking.FEW_KEYS, module.MAX_SORTED_SIZE, module.MIN_CHUNKED_SIZE, module.BLOCK]
)
@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_both_sides_of_each_size_threshold(size, offset):
    n = size + offset
    check(sample(n, np.float32).round(1), [1, 2, n // 3, n], 0)


@pytest.mark.parametrize("n", [module.MAX_SORTED_LENGTH, module.MAX_SORTED_LENGTH + 1])
def test_both_sides_of_the_longest_sorted_row(n):
    for x in layouts(sample((10, 10, n), np.float32, special=True)):
        check(x, [1, 2, n - 1], 2)


@pytest.mark.parametrize("order", ["C", "F"])
def test_both_sides_of_the_shortest_chunk(order):
    x = sample((8, 4096), np.float32).round(2).copy(order)
    first = next(k for k in range(1, 4096) if module._chunk_length(x, k) == 1)
    assert first > 1
    check(x, [first - 1, first], 1)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_sorted_and_constant_rows(dtype):
    ramp = np.arange(20_011, dtype=dtype)
    check(np.stack([ramp, -ramp, 0 * ramp, ramp // 1000]), [1, 17, 5000], 1)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
@pytest.mark.parametrize(
    ("shape", "k", "dim"),
    [((1 << 24,), 100, 0), ((1 << 24,), 1 << 18, 0), ((4096, 4096), 10, 0), ((1 << 17, 128), 1, 1)],
)
def test_scratch_is_small(shape, k, dim, dtype):
    x = np.zeros(shape, dtype)
    values, indices = outputs(x, k, dim)
    used = scratch_bytes(lambda: module.topk(x, values, indices, k=k, dim=dim, largest=False))
    assert used < x.nbytes / 4 + (8 << 20) + 6 * (values.nbytes + indices.nbytes)
