import numpy as np
import pytest

from teletensor_worker.backends.cpu import nonzero as module
from tests.cpu.samples import REALS, assert_same, dirty, layouts, sample, scratch_bytes


def nonzero(x):
    allocated = []

    def allocate(rows):
        assert type(rows) is int
        allocated.append(dirty((rows, x.ndim), np.int64))
        return allocated[-1]

    module.nonzero(x, allocate)
    (out,) = allocated
    return out


def test_rows_come_in_row_major_order():
    assert nonzero(np.array([[1, 0], [1, 1]])).tolist() == [[0, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize("shape", [(2, 2), (0, 2)])
def test_no_rows(shape):
    assert nonzero(np.zeros(shape)).shape == (0, 2)


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_rank_zero(dtype):
    assert nonzero(np.ones((), dtype)).shape == (1, 0)
    assert nonzero(np.zeros((), dtype)).shape == (0, 0)


def test_nan_and_subnormals_are_nonzero():
    assert nonzero(np.array([0, -0.0, np.nan, 1e-45], np.float32)).tolist() == [[2], [3]]


def test_indices_beyond_float32():
    x = np.zeros(8_388_609, np.float32)
    x[-2:] = 1
    assert nonzero(x).tolist() == [[8388607], [8388608]]


def test_indices_beyond_int32():
    x = np.zeros((1 << 31) + 2, bool)  # untouched pages take no memory
    x[[5, -1]] = True
    assert nonzero(x).tolist() == [[5], [(1 << 31) + 1]]


@pytest.mark.parametrize("dtype", REALS, ids=str)
@pytest.mark.parametrize("shape", [(203,), (3, 130), (4, 1, 9, 11), (3, *[1] * 29, 5, 7)])
def test_every_dtype_and_layout(shape, dtype, monkeypatch):
    monkeypatch.setattr(module, "BLOCK", 50)
    for x in layouts(sample(shape, dtype, special=True)):
        assert_same(nonzero(x), np.argwhere(x.astype(np.float64) != 0))


@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize("density", [0.001, 0.05, 0.5, 1])
def test_both_sides_of_a_block(offset, density):
    x = np.random.default_rng(0).random((2, module.BLOCK + offset)) < density
    assert_same(nonzero(x), np.argwhere(x))


def test_a_failed_allocation_propagates():
    def allocate(rows):
        raise MemoryError(rows)

    with pytest.raises(MemoryError, match="3"):
        module.nonzero(np.ones(3), allocate)


def test_scratch_is_small():
    x = np.zeros((8192, 8192), bool)
    x[:, ::64] = True
    out = np.empty((8192 * 128, 2), np.int64)
    assert scratch_bytes(lambda: module.nonzero(x, lambda rows: out)) < x.nbytes / 4
