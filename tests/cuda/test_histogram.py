"""The histogram kernel against the NumPy backend."""

import numpy as np
import pytest

from teletensor_protocol import dtypes
from teletensor_protocol.ops import histogram as rows
from teletensor_worker.backends.cpu.backend import NumpyBackend
from teletensor_worker.backends.cuda import histogram
from teletensor_worker.ops.histogram import histc
from tests.cuda.support import on_device, run

pytestmark = pytest.mark.gpu
rng = np.random.default_rng(0)

VIEWS = {
    "ragged": lambda a: a.reshape(-1)[1:-2],
    "tiny": lambda a: a[0, :3],
    "aligned rows": lambda a: a[:, 16:-16],
    "strided": lambda a: a[::-1, 1::3].T,
}


def check_histc(gpu, x, bins, low, high):
    wanted = np.empty(bins, x.dtype)
    with np.errstate(all="ignore"):
        histc(NumpyBackend(), [wanted], x, bins=bins, low=low, high=high)
    np.testing.assert_array_equal(run(gpu, rows.histc, x, bins=bins, low=low, high=high), wanted)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [*dtypes.FLOATING[1:], dtypes.int16], ids=str)
def test_histc(gpu, dtype, view):
    x = VIEWS[view]((10 * rng.standard_normal((300, 176))).astype(dtype))
    for bins, low, high in [(100, -7.0, 20.5), (20_000, -30.0, 30.0), (7, 0.0, 0.0)]:
        check_histc(gpu, x, bins, low, high)


def test_histc_of_odd_data(gpu):
    x = np.array([np.nan, np.inf, -np.inf, 0.7, 1, 0, 3e38], "f4")
    check_histc(gpu, x, 10, 0.0, 1.0)
    check_histc(gpu, x, 10, -3e38, 3e38)
    check_histc(gpu, np.full(5, 2.5, "f4"), 3, 0.0, 0.0)
    check_histc(gpu, np.full(5, 1e300), 3, 0.0, 0.0)
    check_histc(gpu, np.linspace(0, 1.7e308, 23), 10, 0.0, 0.0)


def bincount(gpu, x, weights=None):
    def allocate(least, greatest):
        assert (least, greatest) == (x.min(), x.max())
        return gpu.empty(greatest + 1, "i8" if weights is None else "f8")

    placed = None if weights is None else on_device(gpu, weights)
    return histogram.bincount(gpu, on_device(gpu, x), placed, allocate)[1].get()


@pytest.mark.parametrize("dtype", ["u1", "i4", "u8"])
@pytest.mark.parametrize("bins", [1, 200, 30_000, 2_000_000])
def test_bincount(gpu, dtype, bins):
    x = rng.integers(0, bins, 50_001).astype(dtype)
    np.testing.assert_array_equal(bincount(gpu, x), np.bincount(x.astype("i8")))
    weights = rng.integers(-3, 4, x.size).astype("f4")
    np.testing.assert_array_equal(bincount(gpu, x, weights), np.bincount(x.astype("i8"), weights))
