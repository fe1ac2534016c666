"""The kernel behind median and kthvalue against a stable sort."""

import numpy as np
import pytest

from teletensor_protocol import dtypes
from teletensor_protocol.ops import selection as rows
from teletensor_worker.backends.cuda import kth
from tests.cuda.support import Placed, poisoned, run

pytestmark = pytest.mark.gpu
rng = np.random.default_rng(0)


def wanted(x, ranks):
    order = np.argsort(x.astype("f4") if x.dtype in dtypes.HALF else x, stable=True)
    return np.take_along_axis(order, ranks.clip(0, x.shape[-1] - 1), -1)


def check(gpu, x):
    length = x.shape[-1]
    ranks = np.broadcast_to(np.array([-1, length // 2, length - 2, length]), (*x.shape[:-1], 4))
    values, indices = run(gpu, rows.kth, x, ranks, indices=True)
    np.testing.assert_array_equal(indices, wanted(x, ranks))
    assert values.tobytes() == np.take_along_axis(x, indices, -1).tobytes()


@pytest.mark.parametrize("length", [1, 7, 32, 33, 700, 9001, 70_001])
@pytest.mark.parametrize("dtype", ["bool", "int16", "bfloat16", "float32", "float64", "uint64"])
def test_every_length(gpu, dtype, length):
    x = (100 * rng.standard_normal((2, length + 1))).astype(dtypes.BY_NAME[dtype])
    check(gpu, x[:, 1:])


@pytest.mark.parametrize("length", [20, 5000, 70_000])
def test_ties_nans_and_both_zeros(gpu, length):
    check(gpu, rng.choice(np.array([0, -0.0, np.nan, -np.nan, -np.inf, 1e-45], "f4"), (2, length)))
    check(gpu, np.ones((1, length), "f4"))


@pytest.mark.parametrize("length", [1, 8, 20, 5000, 70_000])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_a_median_is_the_first_nan_if_there_is_one(gpu, dtype, length):
    x = (100 * rng.standard_normal((4, length + 1))).astype(dtype)[:, 1:]
    places = wanted(x, np.full((4, 1), (length - 1) // 2))
    if dtype == "int32":
        x[0], places[0] = np.iinfo(dtype).max, (length - 1) // 2
    else:
        x[0], x[1, -1], x[2, length // 3], x[2, -1] = np.nan, -np.nan, -np.nan, np.nan
        places[:3, 0] = 0, length - 1, length // 3
    for lines in (x, x.T.copy().T):
        values, indices = run(gpu, rows.median, lines)
        np.testing.assert_array_equal(indices, places)
        assert values.tobytes() == np.take_along_axis(x, places, -1).tobytes()


def test_lines_that_run_across_memory(gpu):
    x = rng.standard_normal((3, 300, 5), "f4").transpose(0, 2, 1)[:, :, ::-1]
    check(gpu, x)
    check(gpu, x[:, :, :100])
    ranks = rng.integers(0, 300, (3, 5, 2))
    values, indices = (poisoned(gpu, ranks.shape, dtype) for dtype in ("f4", "i8"))
    lines, places = Placed(gpu, x), Placed(gpu, ranks)
    select = kth.prepare(gpu, values.layout, lines.layout, places.layout, budget=2500)
    select(values.address, indices.address, lines.address, places.address)
    np.testing.assert_array_equal(indices.get(), wanted(x, ranks))
