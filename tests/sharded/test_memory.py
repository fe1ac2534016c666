"""No op needs much more room on a worker than its share of the operands and results."""

import numpy as np
import pytest

import teletensor as tt
from teletensor._sharded import cuts
from teletensor.nn import functional as F
from teletensor_protocol.messages import OwnMemory, OwnUsage
from tests.support.arrays import assert_same
from tests.support.leaks import leaving_nothing

LIMIT = 32 << 20
FULL = LIMIT // 4  # So many float32 fill a worker.


@pytest.fixture(scope="module")
def limited(backend):
    with tt.local(3, backend=backend, memory_limit=LIMIT) as cluster:
        yield cluster


@pytest.fixture
def three(limited):
    with leaving_nothing(limited):
        yield limited


@pytest.mark.parametrize("dim", [0, 1])
def test_gathering_needs_room_for_the_result_alone(three, dim):
    array = np.arange(FULL * 5 // 8, dtype=np.float32).reshape(1024, -1)
    assert_same(tt.tensor(array, device=three.sharded(dim)).to(three.devices[1]), array)


def test_a_long_linspace_is_made_where_it_stays(three):
    count = FULL * 3 // 2
    x = tt.linspace(-1, 3, count, device=three.sharded())
    assert (x[0].item(), x[-1].item()) == (-1, 3)
    assert_same(x[::999], np.linspace(-1, 3, count)[::999].astype(np.float32), ulps=1)


def test_large_partial_results_are_merged_on_all_workers(three):
    assert tt.ones(3, FULL // 8, device=three.sharded()).sum(0).eq(3).all().item()
    array = (
        np.random.default_rng(0)
        .integers(0, 4, (5, 2, cuts.UNSHARDED_ELEMENTS // 4))
        .astype(np.float32)
    )
    x = tt.tensor(array, device=three.sharded())
    for rows in (array, np.tile(array, (5, 1, 1))):  # The first has so few that it is cut anew.
        found = tt.tensor(rows, device=three.sharded()).var(0)
        assert found.sharded_dim == 1
        assert_same(found, rows.var(0, np.float64, ddof=1).astype(np.float32), ulps=1)
    assert_same(x.argmax(0, keepdim=True), array.argmax(0, keepdims=True))


def test_adding_into_a_large_table_copies_it_to_no_worker(three):
    rows = 1020
    table, source = (tt.ones(rows, FULL // 2 // rows, device=three.sharded()) for _ in range(2))
    table.index_add_(0, tt.arange(rows, device=table.device).flip(0), source)
    assert table.eq(2).all().item()


def test_what_must_gather_is_limited_by_the_memory_that_is_free(three):
    x = tt.ones(FULL // 4, device=three.sharded())
    ballast = [tt.zeros(FULL // 2, device=device) for device in three.devices[:2]]
    assert tt.fft.fft(x).shards[0].device == three.devices[2]
    ballast.append(tt.zeros(FULL // 2, device=three.devices[2]))
    with pytest.raises(tt.OutOfMemoryError, match=r"^fft must gather .* 24 MiB .* free is 13.3"):
        tt.fft.fft(x)


SHARE = 1 << 18  # Elements on each worker.
ANALYSES = {
    "quantile": lambda x: [x.quantile([0.1, 0.5]), *x.view(-1, 8).nanmedian(0)],
    "median of a transpose": lambda x: [x.view(-1, 16).T.median()],
    "argsort": lambda x: [x.argsort(descending=True)],
    "unique": lambda x: x.unique(return_inverse=True, return_counts=True),
    "mode": lambda x: x.mode(),
    "topk": lambda x: x.topk(SHARE),
    "var of a few rows": lambda x: x.view(12, -1).var_mean(0),
    "cumsum": lambda x: [x.cumsum(0)],
    "histograms": lambda x: [x.histc(), x.histogram().hist, x.view(-1, 8).T.cov()],
    "isin": lambda x: [tt.isin(x, x[::2])],
    "lstsq": lambda x: tt.linalg.lstsq(x.view(-1, 16)[:, 1:], x.view(-1, 16)[:, 0]),
    "svd": lambda x: tt.linalg.svd(x.view(-1, 16), False),
    "pooling": lambda x: [tt.avg_pool2d(x.view(1, -1, 64), 4)],
    "adaptive pooling": lambda x: [F.adaptive_avg_pool1d(x[None], n) for n in (2, 7, 1001)],
    "adaptive maxima": lambda x: [F.adaptive_max_pool1d(x[None], n) for n in (1, 7, 1001)],
    "maxima of rows": lambda x: [F.adaptive_max_pool2d(x.view(1, -1, 8), (1001, None))],
    "fft": lambda x: [tt.fft.rfft(x.view(-1, 64), dim=0)],
}


OF_BYTES = {
    "unique": lambda x: x.unique(return_counts=True),
    "inverse": lambda x: x.view(-1, 7).T.unique(return_inverse=True),
}


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "analyses"), [(tt.float32, ANALYSES), (tt.int8, OF_BYTES)])
def test_no_worker_needs_more_than_three_times_its_share(backend, dtype, analyses):
    def peaks(reset):
        ask = OwnMemory(reset)
        return [d._ask(d._link.live_session(), ask, OwnUsage).peak for d in cluster.devices]

    with tt.local(6, backend=backend) as cluster:
        x = tt.randn(6 * SHARE if dtype == tt.float32 else 21 * SHARE, device=cluster.sharded())
        x = x.to(dtype)
        for name, analyse in analyses.items():
            peaks(reset=True)
            before = cluster.stats()
            nbytes = x.nbytes + sum(each.nbytes for each in analyse(x))
            assert max(peaks(reset=False)) <= 3 * nbytes / 6, name
            after = cluster.stats()
            assert after.bytes_sent - before.bytes_sent < 1 << 20, name
            assert after.bytes_received - before.bytes_received < 1 << 16, name


@pytest.mark.slow
def test_results_with_indices_fit_where_no_worker_could_hold_the_input(backend):
    with tt.local(6, backend=backend, memory_limit=SHARE * 4 * 21 // 4) as cluster:
        x = tt.randn(6 * SHARE, device=cluster.sharded())
        for each in (x, x.view(-1, 2), x.view(-1, 64)):
            for op in (tt.sort, tt.cummax, lambda x, dim: x.sort(dim, descending=True)):
                assert op(each, 0).indices.amax().item() < len(each)
        for pool, each in [(F.max_pool1d, x[None]), (F.max_pool2d, x.view(1, -1, 64))]:
            assert pool(each, 3, 1, 1, return_indices=True)[1].amax().item() < len(x)
        assert x.view(12, -1).cov().diagonal().amin().item() > 0.9


def test_running_out_is_blamed_on_the_call_at_any_of_its_steps(three):
    x = tt.ones(1, FULL * 69 // 100, device=three.sharded(1), dtype=tt.float16)
    ballast = [tt.empty(LIMIT * 22 // 100, dtype=tt.uint8, device=each) for each in three.devices]
    indices = F.max_pool1d(x, 1, return_indices=True)[1]
    for shard in indices.shards:
        with pytest.raises(tt.OutOfMemoryError, match=r"(?s)^max_pool1d failed .*test_memory.py"):
            shard[0, 0].item()
    del ballast
    assert x.all()


@pytest.mark.slow
def test_distinct_values_fit_with_their_counts_or_their_inverse(backend):
    array = np.random.default_rng(0).permutation(3 * SHARE).astype(np.float32).reshape(-1, 64)
    array[::9] = array[1::9]
    with tt.local(6, backend=backend, memory_limit=array.nbytes * 23 // 24) as cluster:
        x = tt.tensor(array, device=cluster.sharded())
        for wanted in ({"return_counts": True}, {"return_inverse": True}):
            for ours, theirs in zip(x.unique(**wanted), np.unique(array, **wanted), strict=True):
                assert_same(ours, theirs)
            del ours
