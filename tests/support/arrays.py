"""Sample arrays, the layouts to put them in, and how results are compared."""

import ml_dtypes
import numpy as np

import teletensor as tt
from teletensor_protocol import dtypes

LAYOUTS = ("contiguous", "transposed", "sliced", "flipped")


class Maker:
    """Seeded arrays of one dtype."""

    def __init__(self, dtype):
        self.dtype = dtype
        self.rng = np.random.default_rng(0)

    def __call__(self, *shape, low=-9, high=9, dtype=None):
        """Values in [low, high], or in as much of that as the dtype has."""
        dtype = np.dtype(self.dtype if dtype is None else dtype)
        if dtype in dtypes.EXACT:
            low = low if dtype in dtypes.SIGNED else max(low, 0)
            high = 1 if dtype == dtypes.bool_ else high
            values = self.rng.integers(np.ceil(low), np.floor(high), shape, endpoint=True)
            return np.asarray(values).astype(dtype)
        values = self.rng.uniform(low, high, shape)
        if dtype in dtypes.COMPLEX:
            values = values + 1j * self.rng.uniform(low, high, shape)
        return np.asarray(values).astype(dtype)


def place(array, layout, device=None):
    """A tensor with the array's values, as the named kind of view."""
    if layout == "contiguous" or array.ndim == 0:
        return tt.tensor(array, device=device)
    if layout == "transposed":
        return tt.tensor(array.T, device=device).T
    if layout == "flipped":
        key = (slice(None, None, -1),) * array.ndim
        return tt.tensor(array[key], device=device)[key]
    key = (slice(1, None, 2),) * array.ndim
    spread = np.ones([2 * size + 1 for size in array.shape], array.dtype)
    spread[key] = array
    return tt.tensor(spread, device=device)[key]


def wide(array):
    """Floats in double precision, where an oracle can work on them."""
    array = np.asarray(array)
    inexact = array.dtype in dtypes.INEXACT
    return array.astype(dtypes.promote(array.dtype, dtypes.float64)) if inexact else array


def assert_same(actual, expected, *, ulps=0, scale=0):
    """Shape and dtype must match. Floats may be `ulps` off, at their own size or at `scale`."""
    if isinstance(actual, tt.Tensor):
        inferred, actual = (actual.shape, actual.dtype), actual.numpy()
        assert (actual.shape, actual.dtype) == inferred
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if ulps and actual.dtype in dtypes.INEXACT:
        tolerance = ulps * float(ml_dtypes.finfo(actual.dtype).eps)
        np.testing.assert_allclose(wide(actual), wide(expected), tolerance, tolerance * scale)
    else:
        np.testing.assert_array_equal(wide(actual), wide(expected))
