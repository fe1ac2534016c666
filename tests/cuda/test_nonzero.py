"""The nonzero kernels against NumPy."""

import ml_dtypes
import numpy as np
import pytest

from teletensor_worker.backends.cuda.nonzero import SCAN_THREADS, TILE, masked_select, nonzero

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

from teletensor_worker.backends.cuda.gpu import Gpu  # noqa: E402

FLOATS = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
ONE_OF_EACH_WIDTH = ["bool", "float16", "float32", "int64"]

# name: (shape, view)
LAYOUTS = {
    "contiguous": ((37, 1009), lambda a: a),
    "every other": ((40_001,), lambda a: a[::2]),
    "reversed": ((20_011,), lambda a: a[::-1]),
    "inner columns": ((211, 103), lambda a: a[:, 1:-1]),
    "flipped": ((13, 41, 67), lambda a: a[::-1, :, ::-2]),
    "transposed": ((203, 97), lambda a: a.T),
    "transposed and flipped": ((70, 301), lambda a: a[::-1, ::-1].T),
    "rows of 15": ((15, 2000), lambda a: a.T),
    "rows of 16": ((16, 2000), lambda a: a.T),
    "3 neighbours": ((7001, 3), lambda a: a.T),
    "4 neighbours": ((7001, 4), lambda a: a.T),
    "channels last": ((3, 19, 23, 17), lambda a: a.transpose(0, 3, 1, 2)),
    "fortran": ((33, 5, 7, 19), lambda a: a.T),
    "rank 32": ((2,) * 12 + (1,) * 20, lambda a: a.T),
}


@pytest.fixture(scope="module")
def gpu():
    return Gpu()


def sparse(shape, dtype="float32", density=0.3):
    return (np.random.default_rng(0).random(shape) < density).astype(dtype)


def run(gpu, x):
    outputs = []

    def allocate(rows):
        outputs.append(cupy.full((rows, x.ndim), -1, np.int64))
        return outputs[0]

    nonzero(gpu, x, allocate)
    (out,) = outputs
    return out.get()


def check(gpu, host, view=lambda a: a):
    found = run(gpu, view(cupy.asarray(host)))
    np.testing.assert_array_equal(found, np.argwhere(view(host)), strict=True)


def test_rows_are_in_row_major_order(gpu):
    assert run(gpu, cupy.asarray([[1, 0], [1, 1]])).tolist() == [[0, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize("shape", [(2, 2), (0, 2), (3, 0, 4), ()])
def test_no_rows(gpu, shape):
    assert run(gpu, cupy.zeros(shape, np.float32)).shape == (0, len(shape))


def test_a_nonzero_scalar_has_one_row_of_no_columns(gpu):
    assert run(gpu, cupy.ones((), np.float32)).shape == (1, 0)


def test_positions_are_exact_where_floats_run_out(gpu):
    host = np.zeros(8_388_609, np.float32)
    host[-2:] = 1
    assert run(gpu, cupy.asarray(host)).tolist() == [[8_388_607], [8_388_608]]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_only_the_two_zeros_are_zero(gpu, dtype):
    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    host = np.array([0, -0.0, np.nan, tiny, -tiny, -np.inf], dtype)
    assert run(gpu, cupy.asarray(host)).tolist() == [[2], [3], [4], [5]]


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_every_bit_counts_except_a_floats_sign(gpu, dtype):
    bits = 8 * dtype.itemsize
    host = np.array([1 << bit for bit in range(bits)], f"u{dtype.itemsize}").view(dtype)
    assert run(gpu, cupy.asarray(host))[:, 0].tolist() == list(range(bits - (dtype in FLOATS)))


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(gpu, layout, dtype):
    shape, view = LAYOUTS[layout]
    check(gpu, sparse(shape, dtype), view)


@pytest.mark.parametrize("shape", [(1, 1), (1, 150), (170, 1)])
def test_expanded(gpu, shape):
    host = sparse(shape, density=0.7)
    found = run(gpu, cupy.broadcast_to(cupy.asarray(host), (170, 150)))
    np.testing.assert_array_equal(found, np.argwhere(np.broadcast_to(host, (170, 150))))


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize("size", [1, 3, TILE - 1, TILE, TILE + 1, 3 * TILE - 1])
def test_neighbours_of_a_misaligned_view_are_not_seen(gpu, dtype, size):
    for start in (0, 1, 7, 15):
        check(gpu, np.ones(size + 32, dtype), lambda a, start=start: a[start : start + size])


@pytest.mark.parametrize("density", [1e-4, 0.5, 1])
@pytest.mark.parametrize("shape", [(70_001,), (251, 257), (31, 37, 41), (3, 5, 7, 1, 11, 13, 4)])
def test_ranks_and_densities(gpu, shape, density):
    check(gpu, sparse(shape, density=density))


@pytest.mark.parametrize("tiles", [4 * SCAN_THREADS - 1, 4 * SCAN_THREADS, 4 * SCAN_THREADS + 1])
def test_the_scan_carries_between_its_rounds(gpu, tiles):
    x = cupy.zeros(tiles * TILE, bool)
    x[::9973] = True
    np.testing.assert_array_equal(run(gpu, x)[:, 0], np.arange(0, x.size, 9973))


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[:, 1:], lambda a: a.T])
def test_tiny_grid(blocks, view):
    check(Gpu(max_blocks=blocks), sparse((301, 307)), view)


def test_scratch_is_about_a_bit_per_element(gpu):
    x, pool, used = cupy.zeros(2**22, bool), cupy.get_default_memory_pool(), []
    before = pool.used_bytes()
    nonzero(gpu, x, lambda rows: used.append(pool.used_bytes() - before))
    assert used[0] < x.size / 7


def test_a_failed_allocation_reaches_the_caller(gpu):
    def refuse(rows):
        raise MemoryError(rows)

    with pytest.raises(MemoryError, match="5"):
        nonzero(gpu, cupy.ones(5), refuse)


def test_huge(gpu):
    x = cupy.zeros((65_539, 65_543), bool)
    cells = [[0, 1], [32_768, 5], [40_000, 65_542], [65_538, 1], [65_538, 65_542]]
    for row, column in cells:
        x[row, column] = True
    assert run(gpu, x).tolist() == cells
    assert run(gpu, x[:, 1:]).tolist() == [[row, column - 1] for row, column in cells]
    assert run(gpu, x.T).tolist() == sorted(cell[::-1] for cell in cells)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_masked_select(gpu, name, dtype):
    shape, view = LAYOUTS[name]
    x, mask = np.arange(np.prod(shape)).astype(dtype).reshape(shape), sparse(shape, "bool")
    for pick in (view, lambda a: view(a)[-1:]):
        outputs = []

        def allocate(count, outputs=outputs):
            outputs.append(cupy.empty(count, dtype))
            return outputs[0]

        masked_select(gpu, view(cupy.asarray(x)), pick(cupy.asarray(mask)), allocate)
        wanted = view(x)[np.broadcast_to(pick(mask), view(x).shape)]
        np.testing.assert_array_equal(outputs[0].get(), wanted)
