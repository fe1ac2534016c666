"""The kernels of cdist against differences in double precision."""

import ml_dtypes
import numpy as np
import pytest

from teletensor_protocol import dtypes
from teletensor_protocol.ops import TABLE
from teletensor_worker.backends.cuda import distance
from tests.cuda.support import Placed, poisoned, run

pytestmark = pytest.mark.gpu
rng = np.random.default_rng(0)

# The shapes of the two sets of points, for each way to go.
WAYS = {
    "a thread for each pair": ((30, 3, 5), (1, 2, 5)),
    "a warp for each pair": ((2, 700), (70, 700)),
    "tiles": ((2, 70, 19), (65, 19)),
    "long tiles": ((40, 600), (50, 600)),
    "dots": ((2, 130, 45), (2, 201, 45)),
}


def check(gpu, a, b, p=2.0, **options):
    x, y = a.astype("f8"), b.astype("f8")
    unit = 2.0 ** np.frexp(np.median(abs(y)))[1]
    with np.errstate(all="ignore"):
        gaps = ((x[..., [at], :] - y) / unit for at in range(a.shape[-2]))
        wanted = np.stack([np.linalg.norm(each, p, -1) for each in gaps], -2) * (unit if p else 1)
    placed = poisoned(gpu, wanted.shape, a.dtype), Placed(gpu, a), Placed(gpu, b)
    distance.prepare(gpu, *(x.layout for x in placed), p, **options)(*(x.address for x in placed))
    error = {8: 1e-13, 4: 1e-5, 2: float(ml_dtypes.finfo(a.dtype).eps)}[a.itemsize]
    np.testing.assert_allclose(placed[0].get().astype("f8"), wanted, rtol=error)


def points(shapes, dtype="f4"):
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", dtypes.FLOATING, ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_every_dtype(gpu, way, dtype):
    a, b = points(WAYS[way], dtype)
    check(gpu, a, b.mT.copy().mT[..., ::-1, :])


@pytest.mark.parametrize("p", [0, 0.2, 0.5, 1, 3, np.inf])
@pytest.mark.parametrize("way", ["a warp for each pair", "long tiles"])
def test_every_power(gpu, way, p):
    a, b = points(WAYS[way])
    a[0, 3], a[1] = np.nan, b[1]
    check(gpu, a, b, p)


@pytest.mark.parametrize("p", [0.25, 0.9, 1.001, 1.5, 7.3, 60])
@pytest.mark.parametrize("way", ["a thread for each pair", "tiles"])
def test_powers_over_the_whole_range(gpu, way, p):
    a, b = points(WAYS[way])
    for scale in (1e-37, 1e-25, 1e-12, 0.3, 1e12, 1e25, 1e32):
        check(gpu, a * np.float32(scale), b * np.float32(scale), p)


@pytest.mark.parametrize("p", [1e9, 1e300])
def test_a_vast_power_gives_the_greatest_difference(gpu, p):
    a, b = points(WAYS["tiles"])
    wanted = abs(a[..., None, :].astype("f8") - b).max(-1)
    np.testing.assert_allclose(run(gpu, TABLE["cdist"], a, b, p=p), wanted, rtol=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_hard_points(gpu, way):
    a, b = points(WAYS[way])
    a[..., 0, :] = b.reshape(-1, b.shape[-1])[1]
    a[..., 1, :] = np.nextafter(a[..., 0, :], 0)
    for scale in (1, 1e30, 1e-30):
        check(gpu, a * scale, b * scale)
    check(gpu, a.astype("f8") * 1e300, b.astype("f8") * 1e300)
    check(gpu, a + 1000, b + 1000)
    a[..., 1, 0], b[..., 0, 1] = np.inf, np.nan
    check(gpu, np.nan_to_num(a, posinf=np.inf), b[..., 1:, :])


@pytest.mark.parametrize("width", [32, 256, 2048, 5000])
def test_clusters_at_every_spread(gpu, width):
    """The pairs cancel by every amount, so some are only just trusted."""
    centres = abs(rng.standard_normal((2, width))) * [[1], [-1]]
    spreads = np.geomspace(0.01, 3, 128)[:, None]
    a, b = (centres[np.arange(128) // 8 % 2] + spreads * x for x in points([(128, width)] * 2))
    check(gpu, a.astype("f4"), b.astype("f4"))


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_in_pieces(gpu, dtype):
    check(gpu, *points([(2, 201, 32), (1, 333, 32)], dtype), budget=120_000)
    check(gpu, *points([(5, 128, 32), (5, 129, 32)], dtype), budget=450_000)
