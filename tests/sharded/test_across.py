"""Ops along the sharded dimension give one worker's answer, whatever the cuts, and never gather."""

import numpy as np
import pytest

import teletensor as tt
from teletensor._sharded import across_order, cuts, gathering, shortlists
from teletensor.nn import functional
from teletensor_protocol import dtypes
from tests.ops.harness import as_tuple
from tests.support.arrays import assert_same

SHARES = (0.3, 0, 0.02, 0.68)  # With an empty shard and a thin one.


@pytest.fixture(autouse=True)
def no_gathering(monkeypatch):
    """Tensors of any size take the ways that are meant for large ones."""

    def home(inputs, results, devices):
        assert all(x.sharded_dim is None or x.size < 200 for x in inputs), "it was gathered"
        return devices[0]

    monkeypatch.setattr(cuts, "GATHERED_ELEMENTS", 199)
    monkeypatch.setattr(gathering, "home_with_room", home)


def uneven(workers, array, dim):
    bounds = np.round(np.cumsum([0, *SHARES]) * array.shape[dim]).astype(int)
    return tt.tensor(array, device=workers.sharded(dim, np.diff(bounds)))


@pytest.fixture
def compare(group):
    def compare(function, *arrays, dim=0, **tolerance):
        workers = group(len(SHARES))
        wanted = function(*(tt.tensor(each, device=workers.devices[0]) for each in arrays))
        found = function(*(uneven(workers, each, min(dim, each.ndim - 1)) for each in arrays))
        for ours, theirs in zip(as_tuple(found), as_tuple(wanted), strict=True):
            assert_same(ours, theirs.numpy(), **tolerance)
        return found

    return compare


def values(shape, dtype=np.float32, kind="spread"):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype in dtypes.EXACT and kind == "spread":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    if kind == "spread":
        return rng.normal(size=shape).astype(dtype)
    specials = [np.nan, -np.nan, np.inf, -np.inf, -0.0] if kind == "special" else []
    return rng.choice([0, 1, 1, 1, 2, 3, *specials], shape).astype(dtype)


LINES = [
    ((6000,), np.float32, "special"),
    ((30, 8), np.float32, "special"),
    *(
        pytest.param(*line, marks=pytest.mark.slow)
        for line in [
            ((6000,), np.float64, "spread"),
            ((9000, 2), dtypes.bfloat16, "special"),
            ((6000,), np.uint64, "spread"),
            ((9000,), np.int8, "ties"),
            ((9000,), np.bool_, "ties"),
            ((70, 3), np.int64, "spread"),
        ]
    ),
]
on_lines = pytest.mark.parametrize(("shape", "dtype", "kind"), LINES)


@on_lines
def test_selections(compare, shape, dtype, kind):
    def select(x):
        ends = [*x.kthvalue(1, 0), *x.kthvalue(len(x), 0)]
        return [*x.median(0), *x.nanmedian(0), *x.kthvalue(len(x) // 3, 0), *ends, *x.mode(0)]

    compare(select, values(shape, dtype, kind))


@pytest.mark.parametrize("kind", ["spread", "special"])
def test_quantiles(compare, kind):
    x = values((6000, 2), kind=kind)
    compare(lambda x: [x.quantile([0, 0.3, 1], 0), x.nanquantile(0.61, 0), x.nanquantile(0.5)], x)
    compare(lambda x: x.nanquantile(np.linspace(0, 1, 500), 0, interpolation="nearest"), x)


@pytest.mark.parametrize("dtype", [np.float16, np.int32])
def test_shortlists_serve_unless_the_data_defeats_them(compare, dtype, backend, monkeypatch):
    def select(x):
        ends = [*x.kthvalue(2, 0), *x.kthvalue(len(x), 0)]
        return [*x.median(0), *ends, x.double().quantile([0.2, 0.9], 0)]

    def spy(x, ranks):
        served.append((found := shortlists.shortlists(x, ranks)) is not None)
        return found

    monkeypatch.setattr(across_order, "shortlists", spy)
    x = values((150_000, 2), dtype)
    for data, serves in [(x, backend == "numpy"), (values((150_000,), dtype, "ties"), False)]:
        served = []
        compare(select, data)
        assert served == [serves] * 4


def test_the_mode_of_values_that_all_differ(compare):
    compare(lambda x: x.mode(0), np.full(400, np.nan))
    compare(lambda x: x.mode(0), np.r_[np.full(300, np.nan), np.arange(100.0)[::-1]])


@on_lines
@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_is_stable_and_balanced(compare, shape, dtype, kind, descending):
    def rank(x):
        return [*x.sort(0, descending), *x.topk(len(x) * 2 // 3, 0, descending)]

    for result in compare(rank, values(shape, dtype, kind)):
        lengths = [shard.shape[result.sharded_dim] for shard in result.shards]
        assert len(lengths) == len(SHARES)
        assert max(lengths) - min(lengths) <= 1


@pytest.mark.parametrize("kind", ["spread", "ties", "special"])
def test_sets(compare, kind):
    def sets(x):
        everything = x.unique(return_inverse=True, return_counts=True)
        runs = x.unique_consecutive(return_counts=True)
        return [x.unique(), *x.unique(return_counts=True), *everything, *runs, tt.isin(x, x[::7])]

    compare(sets, values((2000,), kind=kind))


def test_searches_and_histograms(compare):
    x = values((3000,))
    for right in (False, True):
        compare(lambda s, x, r=right: tt.searchsorted(s, x, right=r), np.sort(x[:900]), x)
        compare(lambda s, x, r=right: tt.searchsorted(s, x, right=r), np.sort(x), x[:5])
    for dtype in (np.float16, np.float32, np.int16):
        compare(lambda x: [x.histc(7), x.histc(3, -1, 2)], (x * 3).astype(dtype))
    compare(lambda x: x.histogram(9, weight=x * x), x, ulps=2)


def test_a_histc_with_no_finite_range_fails_as_on_one_worker(group):
    counts = uneven(group(4), values((300,), kind="special"), 0).histc()
    with pytest.raises(ValueError, match="not finite"):
        counts.numpy()


@pytest.mark.parametrize("shape", [(900,), (3, 300, 2)])
def test_scans(compare, shape):
    dim, x = len(shape) // 2, values(shape)
    found = compare(lambda x: [x.cumsum(dim), x.logcumsumexp(dim)], x, dim=dim, ulps=4, scale=4)
    assert [shard.shape[dim] for shard in found[0].shards][1] == 0
    compare(
        lambda x: [x.softmax(dim), x.log_softmax(dim), x.half().softmax(dim)], x, dim=dim, ulps=4
    )
    compare(lambda x: [x.cumsum(dim), x.cumprod(dim)], values(shape, np.int16), dim=dim)
    compare(lambda x: x.cumsum(dim, dtype=tt.int32), x * 9, dim=dim)
    for kind in ("ties", "special"):
        compare(lambda x: [*x.cummax(dim), *x.cummin(dim)], values(shape, kind=kind), dim=dim)


def test_a_running_product_does_not_see_a_shards_own_overflow(compare, backend):
    if backend == "cupy":
        pytest.skip("a GPU multiplies in a tree, on one worker too")
    compare(lambda x: x.cumprod(0), np.r_[0, np.full(399, 1e10)])


@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_tall_factorisations(compare, dtype):
    a = values((400, 6), dtype)
    a = a + 1j * a[::-1] if a.dtype.kind == "c" else a

    def factorise(a, b):
        solved, (u, s, vh) = tt.linalg.lstsq(a, b), tt.linalg.svd(a, False)
        spectra = [tt.linalg.svdvals(a), tt.linalg.svdvals(a.T), tt.linalg.qr(a, "r").R]
        inverses = [tt.linalg.pinv(a), tt.linalg.pinv(a.T)]
        return [*tt.linalg.qr(a), u.abs(), u * s @ vh, *solved, *spectra, *inverses]

    compare(factorise, a, a[:, :2] ** 2, ulps=300, scale=1)
    u, s, vh = tt.linalg.svd(compare(lambda a: a.T.clone(), a), False)
    assert_same(u * s @ vh, a.T, ulps=300, scale=1)


def test_a_factorisation_that_failed_stays_spoiled(group):
    a = values((400, 6))
    a[-1, 0] = np.nan
    first = tt.linalg.qr(uneven(group(4), a, 0)).Q.shards[0]
    for _ in range(2):
        with pytest.raises(ValueError, match="NaN"):
            first.numpy()


def test_least_squares_does_not_square_the_condition(group):
    a = np.vander(np.linspace(0, 1, 500), 12)
    solution = tt.linalg.lstsq(uneven(group(4), a, 0), uneven(group(4), a.sum(1), 0)).solution
    np.testing.assert_allclose(solution, np.ones(12), rtol=1e-6)


def test_stencils(compare):
    def stencils(x):
        y = x.clone()
        y[1:] += y[:-1]
        y[:-2] = y[2:]
        padded = functional.pad(x, (0, 0, 2, 3))
        return [x[2:] - 2 * x[1:-1] + x[:-2], x.diff(2, 0), x.roll(3, 0), x.roll(-2, 0), y, padded]

    for result in compare(stencils, values((900, 2))):
        assert len(result.shards) <= len(SHARES)


def test_a_stencil_that_failed_stays_spoiled(group):
    x = uneven(group(4), np.r_[np.ones(900, int), 0], 0)
    result = x[:-1] // x[1:]
    for _ in range(2):
        with pytest.raises(ValueError, match="zero"):
            result.numpy()


def test_windows_that_span_a_cut_are_a_read_only_copy(compare, group):
    windows = compare(lambda x: [x.unfold(0, 9, 2), x.unfold(0, 2, 7)], values((100, 2)))
    with pytest.raises(ValueError, match="read-only"):
        windows[0][:, 0, 0] = 1
    x = tt.zeros(8, device=group(2).sharded())
    x.unfold(0, 2, 2)[:, 1] = 1
    assert x.tolist() == [0, 1] * 4


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 2, 1), (2, 3, 0), (5, 1, 2)])
def test_pooling_and_convolution(compare, dim, kernel, stride, padding):
    def layers(x):
        sizes, results = (kernel, stride, padding), []
        for ceil in (False, True):
            best, where = tt.max_pool2d(x, *sizes, 2, ceil, return_indices=True)
            mean = tt.avg_pool2d(x, *sizes, ceil, count_include_pad=ceil)
            results += [best, where, tt.max_pool2d_backward(best, where, x.shape, *sizes, 2, ceil)]
            results += [mean, tt.avg_pool2d_backward(mean, x.shape, *sizes, ceil, ceil)]
        weight = np.arange(4.0 * kernel**2).reshape(2, 2, kernel, kernel)
        weight = tt.tensor(weight, device=x.shards[0].device)
        results.append(functional.conv2d(x, weight, None, stride, 3 * padding + 2))
        results.append(functional.conv_transpose2d(x, weight, None, stride, padding))
        return [*results, tt.stochastic_pool2d(x, kernel, stride, True, training=False)]

    compare(layers, values((1, 2, 47, 50), np.float64), dim=dim, ulps=64, scale=100)


def test_what_needs_whole_lines_is_cut_along_another_dimension(compare):
    (found,) = compare(lambda x: [tt.fft.rfft(x, dim=0)], values((64, 9)), ulps=16, scale=10)
    assert found.sharded_dim == 1
    compare(tt.linalg.inv, values((9, 5, 5), np.float64), dim=1, ulps=16)


@pytest.mark.parametrize("shape", [(600,), (300, 2), (60, 9)])
def test_gather_and_scatter(compare, shape):
    def shuffle(x, index):
        placed = x.clone().scatter_(0, index, x)
        return [x.gather(0, index), x.gather(0, index[:2]), placed, x.scatter_add(0, index[:3], x)]

    x = values(shape, kind="ties")
    compare(shuffle, x, np.random.default_rng(1).integers(0, len(x), shape))


def test_any_number_of_shards(group, five):
    x = tt.cat([tt.ones(2, device=group(2).sharded())] * 513)
    assert len(x.shards) > 1024
    assert (x.sum().item(), x.topk(2).indices.tolist()) == (1026, [0, 1])
    assert x.to(five.devices[0]).sum().item() == 1026


def test_commands_grow_linearly_with_the_shards(five):
    def cost(count):
        parts = [tt.zeros(2, dtype=tt.int64, device=five.devices[n % 2]) for n in range(count)]
        x, before = tt.from_shards(parts), five.stats().bytes_sent
        assert not x[x].any()
        return five.stats().bytes_sent - before

    assert cost(40) < 6 * cost(10)


@pytest.mark.parametrize("scale", [1e308, 1e-200])
def test_moments_stay_in_range(group, scale):
    units = np.array([1, 0, 0, 1, 1, -0.25])
    x = tt.tensor(units * scale, device=group(2).sharded(sizes=[2, 4]))
    found = [each.item() / scale for each in (*x.std_mean(), x.mean())]
    np.testing.assert_allclose(found, [units.std(ddof=1), units.mean(), units.mean()], 1e-14)
    assert x.var().item() == (np.inf if scale > 1 else 0)
