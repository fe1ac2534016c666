"""Inputs and checks shared by the tests of the NumPy backend."""

import tracemalloc

import ml_dtypes
import numpy as np

FLOATS = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
REALS = [np.dtype(bool), *INTEGERS, *FLOATS]


def sample(shape, dtype, *, special=False, seed=0):
    """Random data. With `special`, a few awkward values, each of them many times."""
    rng = np.random.default_rng(seed)
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if special:
            return np.asarray(rng.choice(np.array([low, 0, 1, high - 1, high], dtype), shape))
        return rng.integers(low, high, shape, dtype, endpoint=True)
    x = np.asarray(rng.standard_normal(shape)).astype(dtype)
    if special:
        tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
        pool = np.array([np.nan, -np.nan, np.inf, np.inf, -np.inf, 0, -0.0, tiny, -tiny], dtype)
        bits = pool.view(f"u{dtype.itemsize}")
        bits[2] += 1  # a signalling NaN
        x = np.where(rng.random(shape) < 0.3, rng.choice(bits, shape), x.view(bits.dtype))
    return x.view(dtype)


def layouts(x):
    """Read-only views with the shape of `x`: contiguous, transposed, sliced, reversed, expanded."""
    views = [np.asarray(x).view()]
    if x.ndim and x.size:
        views += [
            x.T.copy().T,
            np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0),
            np.repeat(x, 2, axis=-1)[..., 1::2],
            np.flip(x),
            np.broadcast_to(x[:1], x.shape),
        ]
    for view in views:
        view.flags.writeable = False
    return views


def dirty(shape, dtype):
    """An output that holds old data."""
    out = np.empty(shape, dtype)
    out.reshape(-1).view(np.uint8)[:] = 1 if out.dtype == bool else 0x5A
    return out


def assert_same(actual, expected):
    """Equal shapes and values, with NaN equal to NaN."""
    assert actual.shape == np.shape(expected)
    if actual.dtype in FLOATS:
        actual, expected = actual.astype(np.float64), np.asarray(expected).astype(np.float64)
    np.testing.assert_array_equal(actual, expected)


def scratch_bytes(call):
    """The most memory that `call` holds at once."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
