"""The GPU topk against a stable sort in NumPy. Indices and the bits of values must be the same."""

import math

import ml_dtypes
import numpy as np
import pytest

from teletensor_worker.backends.cuda import topk_plan as plans
from teletensor_worker.backends.cuda.topk import topk

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = [np.dtype(dtype) for dtype in (bool, *INTEGERS, *FLOATS)]
WIDTHS = [np.dtype(dtype) for dtype in (np.int8, np.float16, np.float32, np.float64)]

# (slices, length, k) that between them reach every kernel.
METHODS = {
    "tournament": (37, 203, 9),
    "block_then_counting": (5, 1501, 130),
    "shortlist": (5, 1501, 30),
    "block_then_one_tile": (3, 3001, 1200),
    "streaming_block": (2, 20011, 900),
    "pruned": (3, 30011, 130),
    "pruned_shortlist": (3, 30011, 20),
    "grid_then_tiles": (2, 40009, 17001),  # merged if elements are wide, else sorted by radix
    "sort_only": (2, 9001, 9001),
}
methods = pytest.mark.parametrize("method", METHODS)


def make_gpu(**options):
    from teletensor_worker.backends.cuda.gpu import Gpu

    gpu = Gpu(**options)
    gpu.empty = lambda count, dtype: poisoned((count,), dtype)
    return gpu


@pytest.fixture(scope="module")
def gpu():
    return make_gpu()


def poisoned(shape, dtype):
    array = cupy.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(0xA5)
    return array


def bits(array):
    return array.view(f"u{array.itemsize}")


def sample(shape, dtype):
    """Any bits at all, with many ties, and with every awkward value of the dtype among them."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    unsigned = np.dtype(f"u{dtype.itemsize}")
    top = 1 << 8 * dtype.itemsize - 1
    awkward = [0, 1, top - 1]
    if dtype in FLOATS:
        infinity = int(bits(np.array(np.inf, dtype)))
        awkward += [infinity - 1, infinity, infinity + 1]
    awkward = np.array(awkward + [top + each for each in awkward], unsigned)
    data = rng.integers(0, 2 * top, shape, unsigned)
    return np.where(rng.random(shape) < 0.002, rng.choice(awkward, shape), data).view(dtype)


def normal(shape, dtype=np.float32):
    return (20 * np.random.default_rng(0).standard_normal(shape)).astype(dtype)


def expected_indices(x, k, dim, largest):
    with np.errstate(invalid="ignore"):
        x = x.astype(np.float64) if x.dtype in FLOATS else x
    if largest:  # Sorting the mirror image and reading it backwards keeps ties in order.
        order = x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim, stable=True), dim)
    else:
        order = np.argsort(x, dim, stable=True)
    return order.take(np.arange(k), dim)


def run(gpu, x, k, dim=0, largest=True):
    shape = (*x.shape[:dim], k, *x.shape[dim + 1 :])
    values, indices = poisoned(shape, x.dtype), poisoned(shape, np.int64)
    topk(gpu, x, values, indices, k=k, dim=dim, largest=largest)
    return values.get(), indices.get()


def check(gpu, base, k, dim=1, view=lambda x, xp: x):
    x, on_gpu = view(base, np), view(cupy.asarray(base), cupy)
    for largest in (True, False):
        values, indices = run(gpu, on_gpu, k, dim, largest)
        expected = expected_indices(x, k, dim, largest)
        np.testing.assert_array_equal(indices, expected, strict=True)
        np.testing.assert_array_equal(bits(values), bits(np.take_along_axis(x, expected, dim)))


@pytest.mark.parametrize(
    ("data", "k", "largest", "expected"),
    [
        ([-1, np.nan, 2, 1], 1, True, [1]),
        ([-1, np.nan, 2, 1], 1, False, [0]),
        ([3, 2, 3, 2, 1, 1], 3, True, [0, 2, 1]),
        ([np.inf, -np.nan, np.nan], 3, True, [1, 2, 0]),
        ([-0.0, 0.0, -0.0, 1e-45, -1e-45], 5, True, [3, 0, 1, 2, 4]),
        ([0.0, -0.0, 0.0, 1e-45, -1e-45], 5, False, [4, 0, 1, 2, 3]),
    ],
)
def test_rules(gpu, data, k, largest, expected):
    x = np.array(data, np.float32)
    values, indices = run(gpu, cupy.asarray(x), k, largest=largest)
    assert indices.tolist() == expected
    assert values.tobytes() == x[expected].tobytes()


@pytest.mark.parametrize(("shape", "k"), [((3, 4), 0), ((0, 4), 2), ((3, 0), 0)])
def test_empty_results_launch_nothing(shape, k):
    gpu = make_gpu()
    gpu.launch = lambda *args, **options: pytest.fail("launched a kernel")
    values, _ = run(gpu, cupy.empty(shape, np.float32), k, dim=1)
    assert values.shape == (shape[0], k)


@methods
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(gpu, dtype, method):
    slices, length, k = METHODS[method]
    check(gpu, sample((slices, length), dtype), k)
    check(gpu, normal((length, slices), dtype), k, dim=0)


PATTERNS = {
    "ascending": lambda x: np.sort(x),
    "descending": lambda x: np.sort(x)[:, ::-1].copy(),
    "equal": lambda x: np.full_like(x, 3),
    "few_values": lambda x: np.round(x / 30),
    "shared_leading_bits": lambda x: (bits(np.ones_like(x)) + bits(x) % 200).view(x.dtype),
    "signed_zeros": lambda x: x * 0,
    # The worst values are the ones that slices are padded with.
    "minus_infinity": lambda x: np.where(x > 70, x, -np.inf),
    "nan": lambda x: np.where(x > 70, x, np.copysign(np.nan, x)),
}


@methods
@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns(gpu, pattern, method):
    slices, length, k = METHODS[method]
    check(gpu, PATTERNS[pattern](normal((slices, length))), k)


VIEWS = {
    "offset": lambda x, xp: x[:, 3 : x.shape[1] // 2 + 3],
    "every_other": lambda x, xp: x[:, ::2],
    "reversed": lambda x, xp: x[::-1, ::-2],
    "same_slices": lambda x, xp: xp.broadcast_to(x[:1, ::2], x[:, ::2].shape),
    "same_elements": lambda x, xp: xp.broadcast_to(x[:, :1], x[:, ::2].shape),
}


@methods
@pytest.mark.parametrize("view", VIEWS)
def test_views(gpu, view, method):
    slices, length, k = METHODS[method]
    check(gpu, normal((slices, 2 * length), np.float16), k, view=VIEWS[view])


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
@pytest.mark.parametrize(("length", "k"), [(64, 5), (1024, 100), (32768, 5)])
def test_neighbours_of_a_misaligned_slice_never_win(gpu, dtype, length, k):
    for offset in range(plans.RUN + 1):
        base = np.full((1, length + 2 * plans.RUN), 100, dtype)
        inside = np.s_[:, offset : offset + length]
        base[inside] = normal(length, dtype) // 4
        base[0, [offset, offset + length - 1]] = 90
        check(gpu, base, k, view=lambda x, xp, inside=inside: x[inside])


@pytest.mark.parametrize("shape", [(5, 3, 4), (4, 6, 1, 5), (3, 600, 4), (2, 3, 17000, 2)])
def test_every_dim(gpu, shape):
    views = [
        lambda x, xp: x,
        lambda x, xp: x.T,
        lambda x, xp: x.swapaxes(0, 1),
        lambda x, xp: x[1:, ::2, ..., 1:],
    ]
    base = np.round(normal(shape))
    for view in views:
        for dim, size in enumerate(view(base, np).shape):
            check(gpu, base, min(size, 3), dim, view)


def test_rank_32(gpu):
    base = normal((3,) * 8 + (1,) * 24)
    check(gpu, base, 2, dim=28, view=lambda x, xp: x[::2, :, ::-1, 1:, :, ::2].T)


@pytest.mark.parametrize("beyond", [0, 1])
@pytest.mark.parametrize("dtype", WIDTHS[2:], ids=str)
def test_thresholds(gpu, dtype, beyond):
    tile, sort_tile = plans.select_tile(dtype.itemsize), plans.MAX_THREADS * plans.SORT_ITEMS
    many = plans.TOURNAMENT_SLICES
    cases = [
        *((3, team * plans.TOURNAMENT_ITEMS + beyond, 16) for team in (1, 2, 4, 8, 16, 32)),
        (3, 300, plans.TOURNAMENT_ROUNDS + beyond),
        (many - beyond, 300, 50),
        (many, 512, plans.TOURNAMENT_WORK // 512 + beyond),
        (many, 700, math.isqrt(plans.TOURNAMENT_WORK) + beyond),
        (3, 700, 699 + beyond),
        (3, 700, plans.THREADS + beyond),
        (many, 700, plans.COUNTING_LENGTH + beyond),
        (gpu.multiprocessors + beyond, 40_000, 50),
        (2, 40_000, plans.SHORTLIST_GROUPS // 2 + beyond),
        (2, plans.MAX_THREADS * plans.SHORTLIST_ITEMS + beyond, 5),
        (2, tile + beyond, 5),
        (2, tile + beyond, 1000),
        (2, 1000 * plans.PRUNE_CHUNKS * plans.RUN - beyond, 1000),
        (plans.PRUNE_ELEMENTS // 4096 - beyond, 4096, 5),
        (plans.PRUNE_ELEMENTS // 2000, plans.PRUNE_ROW_LENGTH + beyond, 5),
        (2, plans.BLOCK_LENGTH + beyond, 2000),
        (2 * gpu.multiprocessors - beyond, plans.BLOCK_LENGTH + 1, 2000),
        (2, 10_000, sort_tile + beyond),
        (70, 41_000, sort_tile * (1 + dtype.itemsize // 4) + beyond),
        (plans.MERGE_SEARCHES // (7 * 8 * sort_tile) + beyond, 70_000, 8 * sort_tile),
    ]
    for slices, length, k in cases:
        rows = normal((min(slices, 3), length), dtype)
        picks = np.arange(slices) % len(rows)  # Few different rows keep the oracle quick.
        _, indices = run(gpu, cupy.asarray(rows[picks]), k, dim=1)
        np.testing.assert_array_equal(indices, expected_indices(rows, k, 1, True)[picks])


@pytest.mark.parametrize(
    ("shape", "k", "dim"),
    [((1_000_003,), 3, 0), ((1_000_003,), 5000, 0), ((300_007,), 200_000, 0), ((400_001, 3), 7, 0)],
)
def test_long_slices(gpu, shape, k, dim):
    check(gpu, normal(shape), k, dim)


@pytest.fixture
def set_limit(monkeypatch):
    """Moves a threshold, so that small inputs take the path of large ones."""

    def set_limit(name, value):
        monkeypatch.setattr(plans, name, value)
        plans.plan_topk.cache_clear()

    yield set_limit
    plans.plan_topk.cache_clear()


@pytest.mark.parametrize("dtype", DTYPES[-5:], ids=str)
def test_radix_sort_across_the_grid(gpu, set_limit, dtype):
    set_limit("MERGE_SEARCHES", 0)
    check(gpu, sample((2, 50021), dtype), 41001)
    check(gpu, normal((41001, 2), dtype), 41001, dim=0)
    check(gpu, np.round(normal((1, 50021)) / 30).astype(dtype), 41001)


@pytest.mark.parametrize("varying", [0, 0xFF, 0xFF00, 0xFF00FF, 0xFF0000FF00FF00, 0xFF << 56])
def test_digits_that_never_vary_are_skipped(gpu, set_limit, varying):
    set_limit("MERGE_SEARCHES", 0)
    x = (
        sample((3, 41001), np.uint64) & np.uint64(varying)
        | np.arange(3, dtype=np.uint64)[:, None] << 32
    )
    check(gpu, x, 41001)
    check(gpu, x.T.copy(), 40000, dim=0)


@pytest.mark.parametrize("period", [32, 64, 128, 256])
def test_a_shortlist_ends_even_if_the_best_share_their_groups(gpu, period):
    for length in (8000, 100_000):
        check(gpu, (np.arange(length) % period).astype(np.float32)[None], period // 2)


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
@pytest.mark.parametrize("slices", [1, 3, 11])
def test_strided_slices_are_copied_in_batches_or_not_at_all(gpu, set_limit, slices, dtype):
    set_limit("COPY_SPARE_BYTES", 0)
    check(gpu, sample((40009, 2 * slices), dtype), 3000, dim=0, view=lambda x, xp: x[:, ::2])


@methods
def test_64_bit_indices(gpu, set_limit, method):
    set_limit("WIDE_LENGTH", 0)
    slices, length, k = METHODS[method]
    check(gpu, sample((slices, length), np.float64), k)
    check(gpu, normal((length, slices), np.float16), k, dim=0)


@methods
@pytest.mark.parametrize("max_blocks", [1, 3])
def test_tiny_grid(max_blocks, method):
    slices, length, k = METHODS[method]
    gpu = make_gpu(max_blocks=max_blocks)
    gpu.multiprocessors = 2  # Parts then hold several tiles.
    check(gpu, sample((slices, length), np.float32), k)
    check(gpu, normal((length, slices), np.float16), k, dim=0)


@pytest.mark.parametrize("k", [4352, 4353, 9000])
def test_least_shared_memory(k):
    gpu = make_gpu()
    gpu.max_shared_bytes = 64 * 1024
    check(gpu, normal((2, 9000), np.float64), k)


@pytest.mark.parametrize("k", [1, 100, 2**15, 2**15 + 1, 2**19])
@pytest.mark.parametrize("dim", [0, 1])
def test_scratch_is_bounded(gpu, dim, k):
    x = cupy.zeros((2**20, 128) if dim == 0 else (128, 2**20), np.float32)
    shape = (k, 128) if dim == 0 else (128, k)
    values, indices = cupy.empty(shape, np.float32), cupy.empty(shape, np.int64)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        topk(gpu, x, values, indices, k=k, dim=dim, largest=True)
    cupy.cuda.Device().synchronize()
    assert 0 < pool.total_bytes() <= x.nbytes // 4 + 3 * (values.nbytes + indices.nbytes)


def test_one_slice_huge(gpu):
    """More than 2^32 elements, with winners on both sides of each 32-bit limit."""
    x = cupy.zeros(2**32 + 1001, np.uint8)
    places = [2**32 + 1000, 2**31 + 1, 5, 2**32 - 1, 2**32]
    for place, value in zip(places, [9, 8, 7, 7, 7], strict=True):
        x[place : place + 1] = cupy.asarray(np.array([value], np.uint8))
    for k in (5, 1000, 20_000):
        values, indices = run(gpu, x, k)
        assert indices.tolist() == places + [i for i in range(k) if i != 5][: k - 5]
        assert values.tolist() == [9, 8, 7, 7, 7] + [0] * (k - 5)


@pytest.mark.parametrize(("length", "k"), [(256, 1), (1000, 2), (2**16, 2)])
def test_many_slices_huge(gpu, length, k):
    x = cupy.zeros((2**31 // length + 3, length), np.uint8)
    last = sample((3, length), np.uint8)
    x[-3:] = cupy.asarray(last)
    _, indices = run(gpu, x, k, dim=1)
    np.testing.assert_array_equal(indices[-3:], expected_indices(last, k, 1, True))
    assert (indices[:-3] == np.arange(k)).all()
