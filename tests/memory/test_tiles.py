"""An op that is short of scratch memory gives the results that it gives with plenty."""

from pathlib import Path

import numpy as np
import pytest

import teletensor as tt
from teletensor.nn import functional, grad
from teletensor_protocol.ops import TABLE, Family
from tests.ops import harness
from tests.ops.cases import CASES
from tests.ops.test_table import usual_dtype
from tests.sharded.test_across import values
from tests.support.arrays import Maker, assert_same, place
from tests.support.workers import Workers

ELEMENTWISE = {name for name, op in TABLE.items() if op.family is Family.ELEMENTWISE}
TILED = [case for case in CASES if case.row not in {None, *ELEMENTWISE} or case.name == "where"]


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, backend):
    with Workers(tmp_path_factory.mktemp("cramped")) as workers:
        launcher = [Path(__file__).with_name("cramped_worker.py")]
        with workers.start(backend=backend, launcher=launcher).connect() as cluster:
            yield cluster.devices[0]


@pytest.fixture
def compare(cramped, device):
    def compare(function, *arrays, **tolerance):
        found, wanted = (
            harness.as_tuple(function(*(tt.tensor(each, device=where) for each in arrays)))
            for where in (cramped, device)
        )
        for ours, theirs in zip(found, wanted, strict=True):
            assert_same(ours, theirs.numpy(), **tolerance)

    return compare


@pytest.mark.slow
@pytest.mark.parametrize("case", TILED, ids=str)
def test_samples(case, cramped):
    dtype = usual_dtype(case)
    for one in case.samples(Maker(dtype)):
        args = harness.map_arrays(lambda array: place(array, "sliced", cramped), one.args)
        results = case.function()(*args, **one.kwargs)
        harness.check(case, results, harness.expected(case, dtype, one))


@pytest.mark.parametrize(
    ("dtype", "kind"), [(np.float16, "special"), (np.float64, "spread"), (np.uint8, "ties")]
)
def test_a_line_too_long_to_rank_at_once(compare, dtype, kind):
    def rank(x):
        found = [*x.sort(0), *x.topk(70, 0), *x.nanmedian(0), *x.mode(0), *x.cummax(0)]
        return [*found, tt.searchsorted(found[0][:, 1], x), tt.isin(x, x[::3]), x.unique()]

    compare(rank, values((90, 2), dtype, kind))


def test_a_line_too_long_to_sum_at_once(compare):
    def totals(x):
        norms = [x.norm(p) for p in (0, 1, 3, -np.inf)]
        shares = [x.softmax(0), x.log_softmax(0), x.logsumexp(0)]
        return [*norms, *shares, x.cumsum(0), x.view(-1, 8).cumsum(0), x.half() @ x.half()]

    compare(totals, values((1000,)), ulps=4, scale=1)
    compare(lambda x: x.cumsum(0), np.r_[np.ones(70), np.inf, np.ones(70)].astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("batch", [(), (2, 1)])
def test_a_tall_matrix_in_blocks(compare, dtype, batch):
    def factorise(a):
        found = [*tt.linalg.qr(a), tt.linalg.qr(a, "r").R, *tt.linalg.lstsq(a, a * a)]
        for each in (a, a.mT):
            u, s, vh = tt.linalg.svd(each, False)
            found += [u.abs(), s, u * s.unsqueeze(-2) @ vh, tt.linalg.svdvals(each)]
            found += [tt.linalg.pinv(each), tt.linalg.pinv(each, atol=s[..., :2].mean(-1))]
        return found

    a = values((*batch, 50, 3), dtype)
    compare(factorise, a + 1j * a[..., ::-1, :] if a.dtype.kind == "c" else a, ulps=1000, scale=1)


def test_writes_keep_their_order_and_a_bad_index_writes_nothing(compare, cramped):
    def write(x, index):
        rows = x.index_put([index[:, 0]], x, accumulate=True)
        return [x.scatter(0, index, x), rows, x.masked_scatter(x > 1, x.T), x.gather(0, index)]

    index = np.random.default_rng(0).integers(0, 5, (40, 3))
    compare(write, values((40, 3), np.int16, "ties"), index)
    x = tt.zeros(40, device=cramped)
    x[tt.arange(41, device=cramped)] = 1
    with pytest.raises(IndexError):
        x.numpy()
    assert not x.any()


def test_an_input_that_overlaps_its_target(compare):
    def shift(x):
        x[1:] += x[:-1]
        x[:-3] = x[3:]
        x.T[0] = x.T[1]
        x -= x[::-1]
        return x

    compare(shift, values((200, 2), np.int64))


@pytest.mark.parametrize("shape", [(1, 90, 7), (2, 1, 6, 80)])
def test_a_plane_too_large_to_pool_at_once(compare, shape):
    def pool(x):
        best, where = tt.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)
        back = tt.max_pool2d_backward(best, where, x.shape, 3, 2, 1, ceil_mode=True)
        mean = tt.avg_pool2d(x, 2, 3)
        return [best, where, back, mean, tt.avg_pool2d_backward(mean, x.shape, 2, 3)]

    compare(pool, values(shape))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_convolution_of_a_few_windows_at_a_time(compare, dtype):
    def passes(x, weight):
        x = x.mT
        y = functional.conv2d(x, weight, stride=(1, 2), padding=1)
        to_input = grad.conv2d_input(x.shape, weight, y.mT.contiguous().mT, (1, 2), 1)
        return [y, to_input, grad.conv2d_weight(x, weight.shape, y, (1, 2), 1)]

    whole_numbers = np.random.default_rng(0).integers
    shapes = (3, 2, 30, 4), (2, 2, 2, 3)
    compare(passes, *(whole_numbers(-1, 2, shape).astype(dtype) for shape in shapes))
