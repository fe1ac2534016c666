import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, sample


def nonzero_samples(make):
    for shape in [(), (0, 2), (7,), (3, 5), (2, 3, 1, 4), (70, 70)]:
        yield sample(np.where(make(*shape, dtype=bool), make(*shape), make.dtype.type(0)))


def index_select_samples(make):
    yield sample(make(3, 5), 1, np.array([4, 0, 0, 2]))
    yield sample(make(4, 3, 2), 0, np.array([3, 1], np.int32))
    yield sample(make(3, 5), -1, np.array(2))
    yield sample(make(3, 5), 0, np.array([], np.int64))
    yield sample(make(0, 5), 1, np.array([1]))


def index_select_bad(make):
    yield TypeError, sample(make(3, 5), 0, np.array([1.0]))
    yield ValueError, sample(make(3, 5), 0, np.array([[1]]))
    yield IndexError, sample(make(3, 5), 2, np.array([1]))
    yield IndexError, sample(make(3, 5), 0, [3])


def cat_samples(make):
    yield sample([make(3, 5), make(0, 5), make(2, 5)])
    yield sample([make(2, 3, 4), make(2, 1, 4)], dim=-2)
    yield sample([make(4)])


def cat_bad(make):
    yield ValueError, sample([make(3, 5), make(3, 4)])
    yield ValueError, sample([make(3, 5), make(5)])
    yield IndexError, sample([make(), make()])


def index_select(x, dim, index):
    return np.take(x, index.reshape(-1), dim)


def cat(parts, dim=0):
    return np.concatenate(parts, dim)


CASES = [
    Case("nonzero", "nonzero", dtypes.ALL, nonzero_samples, np.argwhere),
    Case(
        "index_select",
        "index_select",
        dtypes.ALL,
        index_select_samples,
        index_select,
        bad=index_select_bad,
    ),
    Case("cat", "cat", dtypes.ALL, cat_samples, cat, bad=cat_bad),
]
