import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, others, sample


def stable_order(x, dim, descending):
    """Indices as a stable sort gives them, with NaN above everything."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis=dim, kind="stable")


def topk(x, k, dim=-1, largest=True):
    if x.ndim == 0:
        return x, np.int64(0)
    indices = np.take(stable_order(x, dim, largest), np.arange(k), axis=dim)
    return np.take_along_axis(x, indices, dim), indices


def topk_samples(make):
    yield sample(make(), 1)
    yield sample(make(0, 3), 2)
    yield sample(make(3, 0), 0)
    yield sample(make(3, 5), 0)
    yield sample(make(3, 5), 5)
    yield sample(make(3000), 40)
    for shape in [(5, 3, 4), (3, 4, 2, 5)]:
        for dim in range(len(shape)):
            yield sample(make(*shape), 2, dim=dim, largest=dim != 1)


def topk_bad(make):
    yield ValueError, sample(make(3, 5), 6)
    yield ValueError, sample(make(3, 5), -1)
    yield TypeError, sample(make(3, 5), 2.0)
    yield IndexError, sample(make(3, 5), 1, dim=-3)


CASES = [
    Case("topk", "topk", dtypes.REAL, topk_samples, topk, refuses=others(dtypes.REAL), bad=topk_bad)
]
