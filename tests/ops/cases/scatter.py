"""The references write one element at a time, so that the order of writes is plain to see."""

import operator

import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, sample

COMBINE = {None: lambda old, new: new, "add": operator.add, "multiply": operator.mul}


def scatter(x, dim, index, src, reduce=None):
    result, index = np.array(x, ndmin=1), np.atleast_1d(index)
    src = np.atleast_1d(src) if isinstance(src, np.ndarray) else np.full(index.shape, src, x.dtype)
    for at in np.ndindex(index.shape):
        place = list(at)
        place[dim] = index[at]
        result[*place] = COMBINE[reduce](result[*place], src[at])
    return result.reshape(x.shape)


def scatter_add(x, dim, index, src):
    return scatter(x, dim, index, src, "add")


def index_copy(x, dim, index, source, reduce=None):
    source = np.atleast_1d(source)
    spread = np.moveaxis(np.broadcast_to(index, np.moveaxis(source, dim, -1).shape), -1, dim)
    return scatter(x, dim, spread, source, reduce)


def index_add(x, dim, index, source, alpha=None):
    return index_copy(x, dim, index, source if alpha is None else source * alpha, "add")


def index_fill(x, dim, index, value):
    result = np.array(x, ndmin=1)
    np.moveaxis(result, dim, 0)[index] = value
    return result.reshape(x.shape)


def index_put(x, indices, values, accumulate=False):
    result = x.copy()
    addresses = np.arange(x.size).reshape(x.shape)[*indices]
    for address, value in np.broadcast(addresses, values):
        result.flat[address] = result.flat[address] + value if accumulate else value
    return result


def masked_scatter(x, mask, source):
    x, mask = np.broadcast_arrays(x, mask)
    result = x.copy()
    result[mask] = source.flat[: mask.sum()]
    return result


def places(make, size, *shape):
    return make(*shape, low=0, high=size - 1, dtype=np.int64)


def element_samples(make):
    yield sample(make(), 0, np.array(0), make())
    yield sample(make(0, 3), 1, places(make, 3, 0, 2), make(0, 2))
    yield sample(make(3), 0, places(make, 3, 11), make(11))
    yield sample(make(3, 5), -1, places(make, 5, 2, 7), make(3, 8))
    for dim in range(3):
        yield sample(make(3, 4, 5), dim, places(make, 3, 3, 2, 4), make(3, 4, 5))


def scatter_samples(make):
    yield from element_samples(make)
    yield sample(make(3, 5), 1, places(make, 5, 3, 2), 1)
    yield sample(make(3, 5), 1, places(make, 5, 3, 4), 1, reduce="add")
    yield sample(
        make(3, 5), 0, places(make, 3, 4, 5), make(4, 5, high=2, low=-2), reduce="multiply"
    )


def scatter_bad(make):
    yield ValueError, sample(make(3, 5), 0, places(make, 3, 2), make(2))
    yield ValueError, sample(make(3, 5), 0, places(make, 3, 2, 6), make(2, 6))
    yield ValueError, sample(make(3, 5), 0, places(make, 3, 2, 5), make(1, 5))
    yield TypeError, sample(make(3), 0, make(2), make(2))
    yield TypeError, sample(make(3), 0, places(make, 3, 2), make(2, dtype=np.int8))
    yield IndexError, sample(make(3), 1, places(make, 3, 2), make(2))
    yield IndexError, sample(make(3), 0, [0, -1], make(2))


def slice_samples(make):
    yield sample(make(), 0, np.array([0]), make())
    yield sample(make(3, 5), 0, places(make, 3, 0), make(0, 5))
    yield sample(make(0, 5), 1, np.array([4]), make(0, 1))
    yield sample(make(3), 0, places(make, 3, 11), make(11))
    yield sample(make(3, 4, 5), 1, np.array([3, 0, 3, 3, 1]), make(3, 5, 5))
    yield sample(make(3, 5), -1, np.array([4, 0]), make(3, 2))


def index_add_samples(make):
    yield from slice_samples(make)
    if make.dtype != dtypes.bool_:
        yield sample(make(3, 5), 0, np.array([2, 2]), make(2, 5), alpha=2)


def slice_bad(make):
    yield ValueError, sample(make(3, 5), 0, np.array([0, 1]), make(3, 5))
    yield ValueError, sample(make(3, 5), 0, np.array([0, 1]), make(2, 1))
    yield ValueError, sample(make(3, 5), 0, np.array([[0]]), make(1, 5))
    yield TypeError, sample(make(3, 5), 0, np.array([0.0]), make(1, 5))
    yield TypeError, sample(make(3, 5), 0, np.array([0]), make(1, 5, dtype=np.int8))
    yield IndexError, sample(make(3, 5), 0, [3], make(1, 5))
    yield IndexError, sample(make(3, 5), 0, [-1], make(1, 5))


def index_fill_samples(make):
    for one in slice_samples(make):
        yield sample(*one.args[:3], 1)
    yield sample(make(3, 5), 1, np.array([-1, 2]), make())


def index_fill_bad(make):
    yield ValueError, sample(make(3, 5), 0, np.array([0]), make(5))
    yield IndexError, sample(make(3, 5), 0, [-4], 1)


def index_put_samples(make):
    for accumulate in (False, True):
        yield sample(make(3, 5), [np.array([2, -1, 0])], make(3, 5), accumulate)
        yield sample(make(3, 5), [places(make, 3, 4, 1), places(make, 5, 3)], make(3), accumulate)
        yield sample(make(3, 5), [make(3, dtype=bool)], make(5), accumulate)
        yield sample(make(3, 0), [np.array([1])], make(), accumulate)


def index_put_bad(make):
    yield ValueError, sample(make(3, 5), [np.array([0, 1])], make(3, 5))
    yield ValueError, sample(make(3, 5), [], make())
    yield IndexError, sample(make(3, 5), [np.array([0, 1]), np.array([0, 1, 2])], make())
    yield IndexError, sample(make(3), [np.array([0]), np.array([0])], make())


def masked_scatter_samples(make):
    yield sample(make(), np.array(True), make(2))
    yield sample(make(0, 3), make(3, dtype=bool), make(0))
    yield sample(make(3, 5), make(3, 5, dtype=bool), make(4, 4))
    yield sample(make(3, 5), make(5, dtype=bool), make(15))
    yield sample(make(5), make(3, 5, dtype=bool), make(15))


def masked_scatter_bad(make):
    yield TypeError, sample(make(3), make(3), make(3))
    yield ValueError, sample(make(3), make(4, dtype=bool), make(4))


def copied(name, row, samples, reference, bad):
    return Case(name, row, dtypes.ALL, samples, reference, bad=bad)


def summed(name, row, samples, reference, bad):
    return Case(name, row, dtypes.ALL, samples, reference, ulps=4, scale=9, bad=bad)


CASES = [
    summed("index_add", "index_put", index_add_samples, index_add, slice_bad),
    copied("index_copy", "index_put", slice_samples, index_copy, slice_bad),
    copied("index_fill", "index_put", index_fill_samples, index_fill, index_fill_bad),
    summed("index_put", "index_put", index_put_samples, index_put, index_put_bad),
    summed("scatter", "scatter", scatter_samples, scatter, scatter_bad),
    summed("scatter_add", "scatter", element_samples, scatter_add, scatter_bad),
    copied(
        "masked_scatter",
        "masked_scatter",
        masked_scatter_samples,
        masked_scatter,
        masked_scatter_bad,
    ),
]
