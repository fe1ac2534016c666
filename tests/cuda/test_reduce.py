"""The reduction kernel against NumPy. Tests are split by dtype to compile side by side."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from teletensor_worker.backends.cuda import reduce

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("f2"), BFLOAT16, np.dtype("f4"), np.dtype("f8")]
INTEGERS = [np.dtype(name) for name in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")]
NAN, INF = math.nan, math.inf


def make_gpu(**options):
    from teletensor_worker.backends.cuda.gpu import Gpu

    return Gpu(**options)


@pytest.fixture(scope="module")
def gpu():
    return make_gpu()


def whole(x):
    return x


def poisoned(count, dtype):
    return cupy.full(count * np.dtype(dtype).itemsize, 0xA5, np.uint8).view(dtype)


class Case:
    """One view of the same data on both sides. `rows` has a row for each group."""

    def __init__(self, gpu, host, dims, view=whole):
        self.gpu, self.dims, self.x = gpu, dims, view(cupy.asarray(host))
        host = view(host)
        kept = [d for d in range(host.ndim) if d not in dims]
        self.groups = math.prod(host.shape[d] for d in kept)
        n = math.prod(host.shape[d] for d in dims)
        self.rows = host.transpose(*kept, *dims).reshape(self.groups, n)
        self.label = f"shape {host.shape}, strides {host.strides}, dims {dims}"

    def moments(self, dtype="f8", correction=1, root=False):
        var, mean = poisoned(self.groups, dtype), poisoned(self.groups, dtype)
        reduce.moments(
            self.gpu, self.x, var, mean, dims=self.dims, correction=correction, root=root
        )
        return var.get(), mean.get()

    def reduce(self, op, dtype):
        out = poisoned(self.groups, dtype)
        reduce.reduce(self.gpu, self.x, out, op=op, dims=self.dims)
        return out.get()

    def same(self, actual, expected):
        if actual.dtype == BFLOAT16:
            actual, expected = actual.astype("f4"), expected.astype("f4")
        np.testing.assert_array_equal(actual, expected, self.label, strict=True)

    def close(self, actual, expected, rtol=1e-11, atol=0.0):
        np.testing.assert_allclose(actual.astype("f8"), expected, rtol, atol, err_msg=self.label)

    def check_moments(self, rtol=1e-11):
        var, mean = self.moments(correction=0)
        rows = self.rows.astype("f8")
        self.close(var, rows.var(1), rtol)
        self.close(mean, rows.mean(1), atol=1e-13 * np.abs(rows).max())

    def check_arg_extremes(self):
        rows = self.rows.astype("f4") if self.rows.dtype == BFLOAT16 else self.rows
        for largest in (True, False):
            values, indices = poisoned(self.groups, self.x.dtype), poisoned(self.groups, "i8")
            reduce.arg_reduce(self.gpu, self.x, values, indices, largest=largest, dims=self.dims)
            expected = rows.argmax(1) if largest else rows.argmin(1)
            self.same(indices.get(), expected)
            self.same(values.get(), self.rows[np.arange(self.groups), expected])

    def check_extremes(self):
        rows = self.rows.astype("f4") if self.rows.dtype == BFLOAT16 else self.rows
        self.same(self.reduce("amax", self.x.dtype), rows.max(1))
        self.same(self.reduce("amin", self.x.dtype), rows.min(1))

    def check_counts(self):
        truth = self.rows.astype("f8") != 0
        self.same(self.reduce("count_nonzero", "i8"), truth.sum(1))
        self.same(self.reduce("any", "?"), truth.any(1))
        self.same(self.reduce("all", "?"), truth.all(1))


def sample(shape, dtype, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype in FLOATS:
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


# Vector loads along lines (ragged, in several parts) and across groups, single loads by rows and by
# columns, and short groups.
PATHS = [
    ((2, 40009), (1,)),
    ((40, 64), (1,)),
    ((3000, 24), (0,)),
    ((70, 21), (1,)),
    ((90, 7), (0,)),
    ((1100, 5), (1,)),
]


def cases(gpu, dtype, prepare=whole):
    return [Case(gpu, prepare(sample(shape, dtype)), dims) for shape, dims in PATHS]


def sprinkled(*values):
    def prepare(host):
        rng = np.random.default_rng(1)
        for value in values:
            host.flat[rng.integers(0, host.size, 6)] = value
        return host

    return prepare


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_moments_of_every_dtype(gpu, dtype):
    for case in cases(gpu, dtype):
        case.check_moments()
        expected = case.rows.astype("f8").std(1, ddof=1)
        case.close(case.moments(dtype, root=True)[0], expected, max(eps(dtype), 1e-13))


def eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_float_sums_and_means(gpu, dtype):
    for case in cases(gpu, dtype):
        rows = case.rows.astype("f8")
        noise = 1e-14 * np.abs(rows).sum(1).max()
        case.close(case.reduce("sum", "f8"), rows.sum(1), atol=noise)
        case.close(case.reduce("mean", "f4"), rows.mean(1), eps("f4"), atol=noise)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_float_products(gpu, dtype):
    factors = (2, 3, 1 if dtype.kind in "ub" else -1)
    for case in cases(gpu, dtype, lambda host: sprinkled(*factors)(np.ones_like(host))):
        case.same(case.reduce("prod", "f8"), case.rows.astype("f8").prod(1))


@pytest.mark.parametrize("op", ["sum", "prod"])
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_results_wrap(gpu, dtype, op):
    odd = whole if dtype.kind == "b" else lambda host: host | 1  # Even factors wrap to zero.
    for case, out in itertools.product(cases(gpu, dtype, odd), ("i8", "u4", "i2", "u1")):
        case.same(case.reduce(op, out), getattr(case.rows.astype("u8"), op)(1).astype(out))


@pytest.mark.parametrize("check", [Case.check_extremes, Case.check_arg_extremes])
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_extremes(gpu, dtype, check):
    if dtype in FLOATS:
        tiny = ml_dtypes.finfo(dtype).smallest_subnormal
        inputs = [sprinkled(NAN, -NAN, INF, -INF), sprinkled(INF, -INF)]
        inputs += [lambda host: sprinkled(tiny, -tiny)(host * dtype.type(0))]
        ends = (-INF, INF, NAN)
    else:
        inputs, ends = (
            [],
            (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max),
        )
    inputs += [whole, *(lambda host, end=end: np.full_like(host, end) for end in ends)]
    for prepare in inputs:
        for case in cases(gpu, dtype, prepare):
            check(case)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_counts(gpu, dtype):
    if dtype in FLOATS:
        values = (-0.0, NAN, ml_dtypes.finfo(dtype).smallest_subnormal)
    else:
        values = (1, np.iinfo(dtype).min if dtype.kind == "i" else 1)
    sparse = sprinkled(*values)
    for prepare in (sprinkled(0), np.ones_like, lambda host: sparse(np.zeros_like(host))):
        for case in cases(gpu, dtype, prepare):
            case.check_counts()


@pytest.mark.parametrize(("shape", "dims"), [((2,), (0,)), ((2, 1), (0,)), ((2, 1), (0, 1))])
def test_close_values_do_not_cancel(gpu, shape, dims):
    host = np.array([2281.5, 2281.25], "f4").reshape(shape)
    assert Case(gpu, host, dims).moments("f4")[0] == [0.03125]


def test_constant_columns_have_no_spread(gpu):
    host = np.tile(np.array([100, -100], "f4"), (10**6, 1))
    assert Case(gpu, host, (0,)).moments("f4", root=True)[0].tolist() == [0, 0]


def test_float16_is_rounded_only_at_the_end(gpu):
    case = Case(gpu, np.array([-300, 300, 0, 0], "f2"), (0,))
    assert case.moments("f2", correction=0)[0] == [np.float16(45000)]


@pytest.mark.parametrize(
    ("values", "correction", "expected"),
    [
        ([5], 1, NAN),
        ([5], 0, 0),
        ([1, 3], 0.5, 2 / 1.5),
        ([1, 3], 3, INF),
        ([1, 3], -2, 0.5),
        ([], -1, NAN),
        ([INF], 0, NAN),
        ([1e200, -1e200], 0, INF),
    ],
)
def test_corrections_and_corners(gpu, values, correction, expected):
    var, x = poisoned(1, "f8"), cupy.asarray(np.array(values, "f8"))
    reduce.moments(gpu, x, var, None, dims=(0,), correction=correction, root=False)
    np.testing.assert_array_equal(var.get(), [expected])


def with_outlier_first(host):
    host[0] = host[:, 0] = 1e12
    return host


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "prepare",
    [
        lambda host: host + 1e4,
        lambda host: host * 1e30,
        lambda host: host * 1e-41,
        with_outlier_first,
    ],
    ids=["far from zero", "near overflow", "subnormal", "outlier first"],
)
def test_moments_of_hard_data(gpu, dtype, prepare):
    for case in cases(gpu, dtype, prepare):
        case.check_moments(rtol=1e-10)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda host: host + 1e4,
        lambda host: host * 1e37,
        lambda host: host * 1e-30,
        lambda host: np.sort(host, axis=None).reshape(host.shape),
        with_outlier_first,
    ],
    ids=["far from zero", "near overflow", "near underflow", "sorted", "outlier first"],
)
def test_float32_arithmetic_has_the_range_and_nearly_the_precision_of_float64(gpu, prepare):
    for case in cases(gpu, "f4", prepare):
        rows = case.rows.astype("f8")
        case.close(case.moments("f4", root=True)[0], rows.std(1, ddof=1), 2 * eps("f4"))
        case.close(case.reduce("mean", "f4"), rows.mean(1), eps("f4"), 1e-12 * abs(rows).max())


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("spread", [1e-3, 0.05])
def test_narrow_products_are_rounded_once(gpu, dtype, spread):
    for case in cases(gpu, dtype, lambda host: np.exp(host.astype("f8") * spread).astype(dtype)):
        case.close(case.reduce("prod", "f4"), case.rows.astype("f8").prod(1), eps("f4"))


@pytest.mark.parametrize("length", [5, 64])
def test_a_product_may_leave_the_range_on_its_way(gpu, length):
    host = np.ones((4, length), "f4")
    host[:, :4] = 2.0 ** np.array([[100, 100, -90, -90], [-100, -100, 90, 90], [0] * 4, [0] * 4])
    host[2:, 1] = -0.0, INF
    assert str(Case(gpu, host, (1,)).reduce("prod", "f4").tolist()) == str(
        [2.0**20, 2.0**-20, -0.0, INF]
    )


@pytest.mark.parametrize("length", [1, 2, 3, 7, 15])
@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (1e4, 1), (0, 3e37), (0, 1e-30), (0.1, 0)])
def test_short_groups_keep_the_precision_of_float64(gpu, length, centre, spread):
    case = Case(gpu, (centre + spread * sample((1100, length), "f8")).astype("f4"), (1,))
    rows = case.rows.astype("f8")
    (std, mean), noise = case.moments("f4", correction=0, root=True), 1e-13 * abs(rows).max()
    case.close(std, rows.std(1), eps("f4"))
    for each in (mean, case.reduce("mean", "f4")):
        case.close(each, rows.mean(1), eps("f4"), noise)


@pytest.mark.parametrize("scale", [2.0**1021, 2.0**600, 2.0**-600, 2.0**-1000])
def test_float64_reaches_both_ends_of_its_range(gpu, scale):
    for case in cases(gpu, "f8", lambda host: (host + 2) * scale):
        rows, (std, mean) = case.rows / scale, case.moments(root=True)
        case.close(std / scale, rows.std(1, ddof=1))
        case.close(mean / scale, rows.mean(1))
        case.close(case.reduce("mean", "f8") / scale, rows.mean(1))


@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_one_value_that_is_not_finite_spoils_only_its_own_variance(gpu, value):
    for case in cases(gpu, "f4", sprinkled(value)):
        case.same(np.isnan(case.moments()[0]), ~np.isfinite(case.rows).all(1))


@pytest.mark.parametrize(
    ("shape", "dims"), [((0,), (0,)), ((0, 8), (0,)), ((3, 0, 5), (1, 2)), ((0, 3), (1,))]
)
def test_empty_groups_and_no_groups(gpu, shape, dims):
    case = Case(gpu, np.zeros(shape, "f4"), dims)
    assert np.isnan(case.moments()).all()
    assert np.isnan(case.reduce("mean", "f4")).all()
    assert (case.reduce("sum", "f4") == 0).all()
    assert (case.reduce("prod", "f4") == 1).all()
    case.check_counts()


def test_rank_zero_and_rank_32(gpu):
    shape = (2, 1) * 14 + (2,) * 4
    for host, dims in [(sample((), "f4"), ()), (sample(shape, "f4"), tuple(range(0, 32, 4)))]:
        case = Case(gpu, host, dims, lambda x: x.T)
        case.check_moments()
        case.check_arg_extremes()


def test_indices_without_values(gpu):
    indices, x = poisoned(1, "i8"), cupy.asarray(np.array([1, 7, 7], "f4"))
    reduce.arg_reduce(gpu, x, None, indices, largest=True, dims=(0,))
    assert indices.get() == [1]


def broadcast(x):
    module = np if type(x) is np.ndarray else cupy
    return module.broadcast_to(x[:, :1], x.shape)


VIEWS = {
    "contiguous": whole,
    "transposed": lambda x: x.transpose(2, 0, 1),
    "reversed axes": lambda x: x.T,
    "offset": lambda x: x[:, :, 1:],
    "cropped": lambda x: x[:, 1:, :-4],
    "stepped": lambda x: x[::2, :, ::3],
    "flipped": lambda x: x[::-1, :, ::-1],
    "flipped outside": lambda x: x[:, ::-1],
    "expanded": broadcast,
}


def check_geometry(gpu, shape, dtype, dims, view=whole):
    """Moments show an element that was missed or read twice, and ties show a wrong index."""
    host = sample(shape, dtype)
    Case(gpu, host, dims, view).check_moments()
    Case(gpu, host.round(), dims, view).check_arg_extremes()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(5, 6, 280), (37, 9, 8)], ids=str)
def test_layouts(gpu, shape, view):
    for count, dtype in itertools.product(range(4), ("f2", "f4")):
        for dims in itertools.combinations(range(3), count):
            check_geometry(gpu, shape, dtype, dims, VIEWS[view])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("dim", [0, 1])
def test_lengths_around_every_threshold(gpu, dtype, dim):
    sizes = {2**power + step for power in range(1, 12) for step in (-1, 0, 1)}
    for size in sorted(sizes | {12, 95, 96, 97}):  # Where lines turn to vector loads.
        check_geometry(gpu, (19, size), dtype, (dim,))
        if size < 300:
            check_geometry(gpu, (21, 3, size), dtype, (0, 2) if dim else (1,))


@pytest.mark.parametrize("offset", range(8))
def test_an_extreme_at_either_loose_end(gpu, offset):
    host = np.zeros((16, 301), "f2")
    host[np.arange(16), np.r_[offset : offset + 8, -8:0]] = 1
    for dims in [(1,), (0, 1)]:
        Case(gpu, host, dims, lambda x: x[:, offset:]).check_arg_extremes()


@pytest.mark.parametrize("max_blocks", [1, 3])
def test_a_tiny_grid_gives_the_same_bits(gpu, max_blocks):
    tiny = make_gpu(max_blocks=max_blocks)
    for shape, dims in [*PATHS, ((3000, 12), (1,)), ((100, 1500), (0,)), ((50, 40, 9), (0, 2))]:
        host = sample(shape, "f4")
        case = Case(tiny, host, dims)
        case.check_moments()
        case.check_arg_extremes()
        np.testing.assert_array_equal(case.moments(), Case(gpu, host, dims).moments())


@pytest.mark.parametrize("multiprocessors", [1, 2])
def test_more_groups_than_the_card_has_threads(multiprocessors):
    small = make_gpu()
    small.multiprocessors = multiprocessors
    for shape, dims in [((5000, 64), (1,)), ((40, 9000), (0,)), ((900, 40, 3), (1,))]:
        check_geometry(small, shape, "f4", dims)


def test_a_long_float32_sum_huge(gpu):
    x, out = cupy.full(2**28, 0.1, "f4"), poisoned(1, "f4")
    reduce.reduce(gpu, x, out, op="sum", dims=(0,))
    assert out.get() == [np.float32(0.1) * 2**28]


def test_more_than_2_to_the_32_elements_huge(gpu):
    n = 2**32 + 2**20
    x = cupy.zeros(n, "f2")
    x[n - 3] = 1024
    var, index = poisoned(1, "f8"), poisoned(1, "i8")
    for view, expected in [(x, n - 3), (x[::-1], 2), (x.reshape(-1, 1024).T, n // 1024 * 1022 - 1)]:
        dims = tuple(range(view.ndim))
        reduce.moments(gpu, view, var, None, dims=dims, correction=1, root=False)
        np.testing.assert_allclose(var.get(), 2**20 / n, 1e-12)
        reduce.arg_reduce(gpu, view, None, index, largest=True, dims=dims)
        assert index.get() == [expected]
    count = poisoned(1, "i8")
    x += 1
    reduce.reduce(gpu, x, count, op="count_nonzero", dims=(0,))
    assert count.get() == [n]
    for view, dim, at in [(x.reshape(2, -1), 0, -3), (x.reshape(-1, 2), 1, -2)]:
        out = poisoned(n // 2, "f2")
        reduce.reduce(gpu, view, out, op="sum", dims=(dim,))
        assert out[at].get() == 1026
        assert int(cupy.count_nonzero(out != 2)) == 1
