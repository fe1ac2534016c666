"""A few long rows, sharded by rows: the lines across the shards are short, and there are many."""

import numpy as np
import pytest

import teletensor as tt
from teletensor.nn import functional as F
from teletensor_protocol.messages import OwnMemory, OwnUsage
from tests.ops.harness import as_tuple
from tests.support.arrays import assert_same

pytestmark = pytest.mark.slow

WORKERS = 6
ELEMENTS = WORKERS << 18

PICKING = {
    "median": lambda x: x.median(0),
    "nanmedian": lambda x: x.nanmedian(0, keepdim=True),
    "quantile": lambda x: x.quantile([0.1, 0.5, 0.9], 0),
    "nanquantile": lambda x: x.nanquantile([0.1, 0.5, 0.9], 0),
    "nearest": lambda x: x.unflatten(1, (2, -1)).nanquantile(0.3, 0, interpolation="nearest"),
    "max": lambda x: x.max(0),
    "argmin": lambda x: x.argmin(0),
    "adaptive maxima": lambda x: F.adaptive_max_pool2d(x[None], (4, 5), return_indices=True),
    "max_pool2d": lambda x: tt.max_pool2d(x[None], 3, 1, 1, return_indices=True),
}
SUMMING = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "count_nonzero": lambda x: x.count_nonzero(0),
    "cov": lambda x: x.cov(),
    "corrcoef": lambda x: x.corrcoef(),
    "product": lambda x: x[:, :-1] @ x[:, 1:].T,
    "adaptive means": lambda x: F.adaptive_avg_pool2d(x[None], (4, 5)),
    "conv2d": lambda x: F.conv2d(x[None], tt.ones(1, 1, 3, 3, dtype=x.dtype), padding=1),
    "transposed": lambda x: F.conv_transpose2d(x[None], tt.ones(1, 1, 3, 2, dtype=x.dtype)),
    "pooling of planes": lambda x: tt.avg_pool2d(x.unflatten(1, (-1, 4)).movedim(0, 1), 3, 1, 1),
}
CUTS = {"a row each": [1] * 6, "two rows each": [2] * 6, "uneven": [3, 0, 2, 1, 3, 0]}


@pytest.fixture(scope="module")
def six(backend):
    with tt.local(WORKERS, backend=backend) as cluster:
        yield cluster


def rows(sizes, dtype):
    """Small whole numbers, which tie, and whose sums are exact."""
    shape = sum(sizes), ELEMENTS // sum(sizes) // 4 * 4
    return np.random.default_rng(0).integers(-4, 5, shape).astype(dtype)


def check(cluster, functions, array, sizes, **tolerance):
    def usages(reset):
        ask = OwnMemory(reset)
        return [d._ask(d._link.live_session(), ask, OwnUsage) for d in cluster.devices]

    for name, function in functions.items():
        wanted = [x.numpy() for x in as_tuple(function(tt.tensor(array)))]
        before = usages(reset=True)
        x = tt.tensor(array, device=cluster.sharded(0, sizes))
        found = as_tuple(function(x))
        share = sum(each.nbytes for each in (x, *found)) * max(sizes) / sum(sizes)
        peak = max(new.peak - old.allocated for old, new in zip(before, usages(False), strict=True))
        assert peak <= 3 * share, name
        for ours, theirs in zip(found, wanted, strict=True):
            assert_same(ours, theirs, **tolerance)
        del x, found, ours


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("sizes", CUTS.values(), ids=CUTS)
def test_three_shares_give_the_answer_of_one_worker(six, sizes, dtype):
    array = rows(sizes, dtype)
    check(six, SUMMING, array / 16, sizes, ulps=64 if dtype == np.float32 else 1, scale=1)
    array[array == 4] = np.nan
    array[:, 5] = np.nan
    check(six, PICKING, array, sizes)


def test_least_squares_and_searches(six):
    def fit(x):
        solution, residuals, _, _ = tt.linalg.lstsq(x.T[:, 1:], x.T[:, :1])
        return solution, residuals / x.shape[1]

    functions = {"lstsq": fit, "searchsorted": lambda x: tt.searchsorted(x.T, x.T[:, 2:3])}
    array = np.sort(rows([1] * WORKERS, np.float64), 0)
    check(six, functions, array, [1] * WORKERS, ulps=1000, scale=1)


def test_weighted_rows_whose_scale_changes_along_them(six):
    array, sizes = rows([2] * WORKERS, np.float32), [2] * WORKERS
    array[:, : array.shape[1] // 2] /= 1024
    array[3] = 0
    functions = {"cov": lambda x: x.cov(aweights=x[0].abs())}
    check(six, functions, array, sizes, ulps=64, scale=4)


def test_the_covariance_of_bytes(six):
    array, sizes = rows([2] * WORKERS, np.int8), [2] * WORKERS
    check(six, {"cov": tt.cov}, array, sizes, ulps=400, scale=8)
    assert_same(tt.tensor(array).cov(), np.cov(array).astype(np.float32), ulps=400, scale=8)


def test_short_lines_that_are_whole_already(six):
    sizes = [ELEMENTS // 16, 0] * 3
    functions = {"nanquantile": lambda x: x.nanquantile([0.1, 0.9], 1)}
    array = np.random.default_rng(0).random((sum(sizes), 4), np.float32)
    check(six, functions, array, sizes)
