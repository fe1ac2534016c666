import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, others, sample
from tests.support.arrays import wide


def along(make, **limits):
    yield sample(make(**limits), 0)
    yield sample(make(0, 3), 1)
    yield sample(make(3, 0), 1)
    yield sample(make(1, 40, **limits), 1)
    for dim in (0, 1, -1):
        yield sample(make(3, 4, 5, **limits), dim)


def with_dtype(make):
    yield from along(make)
    yield sample(make(3, 5), 1, dtype=dtypes.float64)


def terms(make):
    """Multiples of 2^-10, whose sums are exact in whatever order a backend takes them."""
    for one in along(make):
        x, dim = one.args
        yield sample(np.asarray(np.round(wide(x) * 1024.0) / 1024).astype(x.dtype), dim)


def factors(make):
    yield from along(make, low=0.6, high=1.2)
    yield sample(make(2, 4), 1)


def bad_dims(make):
    yield IndexError, sample(make(3, 5), 2)
    yield TypeError, sample(make(3, 5), None)


def running(function):
    def reference(x, dim):
        if x.dtype in dtypes.EXACT and x.dtype != np.uint64:
            x = x.astype(np.int64)
        return function(np.atleast_1d(x), dim).reshape(x.shape)

    return reference


def log_softmax(x, dim, dtype=None):
    return x - np.log(np.exp(x).sum(dim if x.ndim else None, keepdims=True))


def softmax(x, dim, dtype=None):
    return np.exp(log_softmax(x, dim))


def shares(name, reference, ulps, scale):
    return Case(
        name,
        name,
        dtypes.FLOATING,
        with_dtype,
        reference,
        ulps,
        scale,
        others(dtypes.FLOATING),
        bad_dims,
    )


CASES = [
    Case("cumsum", "cumsum", dtypes.ALL, terms, running(np.cumsum), bad=bad_dims),
    Case("cumprod", "cumprod", dtypes.ALL, factors, running(np.cumprod), 16, bad=bad_dims),
    shares("softmax", softmax, ulps=16, scale=1e-4),
    shares("log_softmax", log_softmax, ulps=4, scale=4),
]
