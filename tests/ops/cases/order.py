import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, others, sample
from tests.support.arrays import wide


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


def sort_samples(make):
    yield sample(make(), stable=True)
    yield sample(make(0, 3), stable=True)
    yield sample(make(3, 0), stable=True)
    yield sample(make(3000), stable=True)
    for dim in (0, 1, -1):
        yield sample(make(5, 3, 4), dim=dim, descending=dim == 1, stable=True)


def sort_bad(make):
    yield IndexError, sample(make(3, 5), 2)
    yield TypeError, sample(make(3, 5), descending="yes")


def sort(x, dim=-1, descending=False, stable=False):
    return topk(x, x.shape[dim] if x.ndim else 1, dim, descending)


def argsort(x, **options):
    return sort(x, **options)[1]


def pick_samples(make, *args):
    yield sample(make(0, 3), *args, dim=1)
    yield sample(make(101), *args, dim=0)
    for dim in (0, 1, -1):
        yield sample(make(5, 3, 4), *args, dim=dim, keepdim=dim == 1)


def pick_bad(make, *args):
    yield ValueError, sample(make(3, 0), *args, dim=1)
    yield IndexError, sample(make(3, 5), *args, dim=2)


def kthvalue_samples(make):
    yield sample(make(), 1)
    yield from pick_samples(make, 2)
    yield sample(make(2, 5), 5)


def kthvalue_bad(make):
    yield from pick_bad(make, 1)
    yield ValueError, sample(make(3, 5), 0)
    yield ValueError, sample(make(3, 5), 6)


def median_samples(make):
    yield from pick_samples(make)
    yield sample(make(), dim=0)
    yield sample(make())
    yield sample(make(4, 6))


def mode_samples(make):
    yield sample(make())
    for one in pick_samples(make):
        few = make(*one.args[0].shape, low=-1, high=2, dtype=np.int8)
        yield sample(few.astype(make.dtype), **one.kwargs)


def picked(x, choose, dim, keepdim):
    """The values and indices that `choose` finds in each vector along `dim`."""
    if x.ndim == 0:
        return x, np.int64(0)
    vectors = np.moveaxis(x, dim, -1)
    found = [choose(vector) for vector in vectors.reshape(-1, x.shape[dim])]
    indices = np.expand_dims(np.array(found, np.int64).reshape(vectors.shape[:-1]), dim)
    results = np.take_along_axis(x, indices, dim), indices
    return results if keepdim else [each.squeeze(dim) for each in results]


def kthvalue(x, k, dim=-1, keepdim=False):
    return picked(x, lambda vector: stable_order(vector, 0, False)[k - 1], dim, keepdim)


def median(x, dim=None, keepdim=False):
    if dim is None:
        return np.sort(x, None)[(x.size - 1) // 2]
    return kthvalue(x, (np.atleast_1d(x).shape[dim] + 1) // 2, dim, keepdim)


def mode(x, dim=-1, keepdim=False):
    def choose(vector):
        values, counts = np.unique(vector, return_counts=True)
        return np.flatnonzero(vector == values[counts.argmax()])[-1]

    return picked(x, choose, dim, keepdim)


def in_order(array):
    return np.take_along_axis(array, stable_order(wide(array), -1, False), -1)


def searchsorted_samples(make):
    yield sample(make(0), make(3))
    yield sample(in_order(make(4)), make(0, 2))
    yield sample(in_order(make(4)), make())
    yield sample(in_order(make(9)), 1, side="right")
    for shape in [(9,), (1, 6), (2, 3, 7), (4, 1)]:
        sequence = in_order(make(*shape))
        values = np.concatenate([make(*shape), sequence], -1)
        yield sample(sequence, values)
        yield sample(sequence, values, right=True, out_int32=True)


def searchsorted_bad(make):
    yield ValueError, sample(make(), make(3))
    yield ValueError, sample(make(2, 5), make(3, 5))
    yield ValueError, sample(make(2, 5), make(2))
    yield ValueError, sample(make(5), make(2), side="left", right=True)


def searchsorted(sequence, values, right=False, side="left", out_int32=False):
    before = np.less_equal if right or side == "right" else np.less
    rows = sequence if sequence.ndim == 1 else sequence[..., None, :]
    return before(rows, np.expand_dims(values, -1)).sum(-1, np.int32 if out_int32 else np.int64)


# PyTorch leaves open which of several equal elements these return. So it gives the values, and its
# other ops say where our rule finds them.


def topk_in_pytorch(torch, x, k, dim=-1, largest=True):
    values, indices = torch.topk(x, k, dim, largest)
    order = x.argsort(dim=dim, descending=largest, stable=True)
    return values, order.narrow(dim, 0, k) if x.ndim else indices


def kthvalue_in_pytorch(torch, x, k, dim=-1, keepdim=False):
    values, indices = torch.kthvalue(x, k, dim, keepdim)
    order = x.argsort(dim=dim, stable=True)
    return values, order.select(dim, k - 1).reshape(values.shape) if x.ndim else indices


def mode_in_pytorch(torch, x, dim=-1, keepdim=False):
    values = torch.mode(x, dim, keepdim=True).values
    last = (x == values).cumsum(dim).argmax(dim, keepdim)
    return values.reshape(last.shape), last


def ranked(name, row, samples, reference, bad, **more):
    real = dtypes.REAL
    return Case(name, row, real, samples, reference, refuses=others(real), bad=bad, **more)


CASES = [
    ranked("topk", "topk", topk_samples, topk, topk_bad, pytorch=topk_in_pytorch),
    ranked("sort", "topk", sort_samples, sort, sort_bad),
    ranked("argsort", "topk", sort_samples, argsort, sort_bad),
    ranked(
        "kthvalue", "kth", kthvalue_samples, kthvalue, kthvalue_bad, pytorch=kthvalue_in_pytorch
    ),
    ranked("median", "median", median_samples, median, pick_bad),
    ranked("mode", "mode", mode_samples, mode, pick_bad, pytorch=mode_in_pytorch),
    ranked("searchsorted", "searchsorted", searchsorted_samples, searchsorted, searchsorted_bad),
]
