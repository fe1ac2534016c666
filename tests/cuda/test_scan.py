"""The scan kernel against NumPy."""

import numpy as np
import pytest

from teletensor_protocol import dtypes
from teletensor_protocol.ops import running
from teletensor_protocol.ops import scan as rows
from tests.cuda.support import run

pytestmark = pytest.mark.gpu
rng = np.random.default_rng(0)

# name: (shape, view, dim)
LAYOUTS = {
    "one element": ((5, 1), lambda a: a, 1),
    "short rows": ((1000, 3), lambda a: a, 1),
    "rows of 100": ((77, 101), lambda a: a[:, 1:], 1),
    "one whole tile": ((3, 8192), lambda a: a, 1),
    "long rows": ((3, 20_001), lambda a: a[:, ::-1], 1),
    "several groups": ((2_200_000,), lambda a: a, 0),
    "columns": ((700, 70), lambda a: a, 0),
    "three long columns": ((150_000, 3), lambda a: a, 0),
    "groups of columns": ((9000, 33), lambda a: a, 0),
    "middle": ((5, 300, 7), lambda a: a[:, :, ::2], 1),
    "transposed input": ((600, 40), lambda a: a.T, 1),
    "transposed output": ((40, 600), lambda a: a.T, 0),
    "expanded": ((1, 50), lambda a: np.broadcast_to(a, (300, 50)), 0),
}


def cumsum(gpu, x, dim=0, dtype=None):
    return run(gpu, rows.cumsum, x, dim=dim, dtype=np.dtype(dtype or x.dtype))


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_every_layout(gpu, name, dtype):
    shape, view, dim = LAYOUTS[name]
    x = view(rng.integers(-3, 4, shape).astype(dtype))
    np.testing.assert_array_equal(cumsum(gpu, x, dim), x.cumsum(dim), strict=True)


@pytest.mark.parametrize("dtype", dtypes.NUMERIC, ids=str)
def test_every_dtype(gpu, dtype):
    x = rng.integers(0, 4, (2, 9000)).astype(dtype)
    wanted = x.real.astype("i8").cumsum(1).astype(dtype)
    np.testing.assert_array_equal(cumsum(gpu, x, 1), wanted, strict=True)
    if dtype.kind != "c":
        x = rng.choice([-1, 1], (2, 9000)).astype(dtype)
        wanted = x.astype("i8").cumprod(1).astype(dtype)
        np.testing.assert_array_equal(run(gpu, rows.cumprod, x, dim=1, dtype=dtype), wanted)


def test_widening(gpu):
    x = rng.integers(-100, 100, 9000).astype("i1")
    np.testing.assert_array_equal(cumsum(gpu, x, dtype="i8"), x.cumsum(dtype="i8"))
    np.testing.assert_array_equal(cumsum(gpu, x > 0, dtype="i8"), (x > 0).cumsum())


@pytest.mark.parametrize("dtype", [*dtypes.HALF, dtypes.float32], ids=str)
def test_within_an_ulp_of_the_running_sum_of_magnitudes(gpu, dtype):
    x = (rng.random(100_000) * 10.0 ** rng.integers(-6, 1, 100_000)).astype(dtype)
    wanted = x.astype("f8").cumsum()
    assert (abs(cumsum(gpu, x) - wanted) <= np.spacing(wanted.astype(dtype))).all()


def test_the_ends_of_the_range(gpu):
    for values in ([3e38, 3e38, -3e38, -3e38, 1e38], [1, np.inf, 1, -np.inf, 1], [1e-45] * 5):
        for gap in (1, 33, 9000):
            x = np.zeros(5 * gap, "f4")
            x[::gap] = values
            with np.errstate(all="ignore"):
                np.testing.assert_array_equal(cumsum(gpu, x), x.cumsum(dtype="f8").astype("f4"))
    assert np.signbit(cumsum(gpu, np.full(40, -0.0, "f4"))).all()


@pytest.mark.parametrize("spread", [0.01, 1, 8])
@pytest.mark.parametrize("shape", [(9, 20), (9, 9000)], ids=str)
def test_products_have_the_range_and_the_precision_of_float64(gpu, shape, spread):
    logarithms = (rng.standard_normal(shape) * spread).cumsum(1)
    x = np.exp(np.diff(200 * np.sin(logarithms / 200), prepend=0)).astype("f4")
    x *= rng.choice([-1, 1], shape)
    x[:4, 15], x[3, 17] = [0, np.inf, np.nan, np.inf], 0
    with np.errstate(all="ignore"):
        wanted = x.cumprod(1, "f8").astype("f4")
    got = run(gpu, rows.cumprod, x, dim=1, dtype=x.dtype)
    np.testing.assert_allclose(got, wanted, 2.0**-23, 2.0**-149)
    assert (np.signbit(got) == np.signbit(wanted))[wanted == 0].all()


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "uint64"])
def test_running_extremes(gpu, dtype):
    x = rng.integers(-100, 100, (2, 20_000)).astype(dtype)
    if x.dtype.kind == "f":
        x[0, [9000, 17_000]] = np.nan
    for op, ufunc in [(running.cummax, np.maximum), (running.cummin, np.minimum)]:
        values, indices = run(gpu, op, x, dim=1)
        np.testing.assert_array_equal(values, ufunc.accumulate(x, 1))
        latest = ((x == values) | (x != x)) * np.arange(x.shape[1])
        np.testing.assert_array_equal(indices, np.maximum.accumulate(latest, 1))


@pytest.mark.parametrize(("dtype", "error"), [("f4", 1e-5), ("f8", 1e-13)])
def test_logcumsumexp(gpu, dtype, error):
    x = (rng.standard_normal((3, 20_000)) * [[1], [1000], [1]]).astype(dtype)
    x[2, :50], x[2, -50] = -np.inf, np.inf
    wanted = np.logaddexp.accumulate(x.astype("f8"), 1)
    np.testing.assert_allclose(run(gpu, running.logcumsumexp, x, dim=1), wanted, error, error)


def test_any_grid_gives_the_same_bits(gpu):
    x = rng.standard_normal(100_000)
    np.testing.assert_array_equal(cumsum(type(gpu)(max_blocks=2), x), cumsum(gpu, x))
