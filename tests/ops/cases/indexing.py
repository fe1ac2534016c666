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


def gather_samples(make):
    yield sample(make(), 0, np.array(0))
    yield sample(make(4), 0, np.array(3))
    yield sample(make(0, 3), 1, make(0, 2, dtype=np.int64))
    yield sample(make(3, 5), -1, make(2, 7, low=0, high=4, dtype=np.int32))
    for dim in range(3):
        yield sample(make(3, 4, 5), dim, make(3, 2, 4, low=0, high=2, dtype=np.int64))


def gather_bad(make):
    yield TypeError, sample(make(3), 0, np.array([1.0]))
    yield ValueError, sample(make(3, 5), 0, np.array([1]))
    yield ValueError, sample(make(3, 5), 1, np.zeros((4, 1), np.int64))
    yield IndexError, sample(make(3), 1, np.array([1]))
    yield IndexError, sample(make(3), 0, [-1])


def take_along_dim_samples(make):
    yield sample(make(3, 5), np.array([[14, 0], [7, 7]]))
    yield sample(make(0, 5), np.array([[4, 0]]), 1)
    yield sample(make(3, 5), np.array([[4, 0]]), 1)
    yield sample(make(1, 5, 2), make(3, 4, 1, low=0, high=4, dtype=np.int64), -2)


def take_along_dim_bad(make):
    yield ValueError, sample(make(3, 5), np.array([1]), 0)
    yield ValueError, sample(make(3, 5), np.zeros((2, 1), np.int64), 1)
    yield IndexError, sample(make(3, 5), [[-6]], 1)


def take_samples(make):
    yield sample(make(), np.array([0, -1]))
    yield sample(make(0, 3), np.array([], np.int64))
    yield sample(make(3, 5), np.array(7))
    yield sample(make(3, 5), np.array([[14, -15], [3, 3]]))


def take_bad(make):
    yield TypeError, sample(make(3), np.array([True]))
    yield IndexError, sample(make(3, 5), [15])


def masked_select_samples(make):
    for shape, mask in [((), ()), ((0, 3), (3,)), ((7, 9), (7, 9)), ((3, 1, 4), (5, 1))]:
        yield sample(make(*shape), make(*mask, dtype=bool))


def masked_select_bad(make):
    yield TypeError, sample(make(3), make(3))
    yield ValueError, sample(make(3), make(4, dtype=bool))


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


def gather(x, dim, index):
    coordinates = list(np.indices(index.shape or (1,)))
    coordinates[dim] = index
    return np.atleast_1d(x)[*coordinates].reshape(index.shape)


def take_along_dim(x, indices, dim=None):
    return np.take_along_axis(x, indices.ravel() if dim is None else indices, dim)


def masked_select(x, mask):
    x, mask = np.broadcast_arrays(x, mask)
    return x[mask]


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
    Case("gather", "gather", dtypes.ALL, gather_samples, gather, bad=gather_bad),
    Case("take", "index", dtypes.ALL, take_samples, np.take, bad=take_bad),
    Case(
        "take_along_dim",
        "gather",
        dtypes.ALL,
        take_along_dim_samples,
        take_along_dim,
        bad=take_along_dim_bad,
    ),
    Case(
        "masked_select",
        "masked_select",
        dtypes.ALL,
        masked_select_samples,
        masked_select,
        bad=masked_select_bad,
    ),
    Case("cat", "cat", dtypes.ALL, cat_samples, cat, bad=cat_bad),
]
