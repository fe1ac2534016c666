import math

import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, differing, others, sample


def along_one(make):
    yield sample(make(3, 5))
    yield sample(make())
    yield sample(make(), dim=-1)
    yield sample(make(0, 3), dim=1)
    yield sample(make(70, 33), dim=0)
    for dim in (0, 1, -1):
        yield sample(make(3, 4, 5), dim=dim, keepdim=dim == 1)


def along_several(make):
    yield from along_one(make)
    yield sample(make(2, 3, 4, 5), dim=(0, 2, 3))
    yield sample(make(2, 3, 4), dim=(-1, 0), keepdim=True)


def with_empty(make):
    yield from along_several(make)
    yield sample(make(0, 3), dim=0)


def truths(make):
    for one in with_empty(make):
        yield differing("Where the Array API standard wins", one) if make.dtype == np.uint8 else one


def with_dtype(make):
    yield from with_empty(make)
    wider = dtypes.complex128 if make.dtype in dtypes.COMPLEX else dtypes.float64
    yield sample(make(3, 5), dim=1, dtype=wider)


def factors(make):
    for one in with_dtype(make):
        yield sample(make(*one.args[0].shape, low=0.6, high=1.2), **one.kwargs)


def counts(make):
    for one in with_empty(make):
        one.kwargs.pop("keepdim", None)
        yield one


def corrections(make):
    yield from with_dtype(make)
    for correction in (0, 2.5, 9):
        yield sample(make(3, 5), dim=1, correction=correction)


def bad_dims(make):
    yield IndexError, sample(make(3, 5), dim=2)
    yield TypeError, sample(make(3, 5), dim=0.0)


def nothing_to_pick(make):
    yield from bad_dims(make)
    yield ValueError, sample(make(0, 3), dim=0)


def numpy_style(function):
    def reference(x, dim=None, keepdim=False):
        return function(x, axis=dim if x.ndim else None, keepdims=keepdim)

    return reference


def total(function):
    def reference(x, dtype=None, **where):
        if dtype is not None or (x.dtype in dtypes.EXACT and x.dtype != np.uint64):
            x = x.astype(dtype or np.int64)
        return numpy_style(function)(x, **where)

    return reference


def extreme(value, index):
    def reference(x, dim=None, keepdim=False):
        results = [numpy_style(function)(x, dim, keepdim) for function in (value, index)]
        return results[0] if dim is None else results

    return reference


def count(x, dim):
    dims = range(x.ndim) if dim is None or not x.ndim else np.atleast_1d(dim)
    return np.float64(math.prod(x.shape[each] for each in dims))


def mean(x, dim=None, keepdim=False, dtype=None, correction=None):
    return numpy_style(np.sum)(x, dim, keepdim) / count(x, dim)


def var(x, dim=None, keepdim=False, dtype=None, correction=1):
    squares = np.abs(x - mean(x, dim, keepdim=True)) ** 2
    size = count(x, dim) or np.nan
    return numpy_style(np.sum)(squares, dim, keepdim) / np.maximum(size - correction, 0)


def std(x, **options):
    return np.sqrt(var(x, **options))


def with_mean(spread):
    return lambda x, **options: (spread(x, **options), mean(x, **options))


def prod_in_pytorch(torch, x, **options):
    """PyTorch's takes one dim at a time."""
    if not isinstance(options.get("dim"), tuple):
        return torch.prod(x, **options)
    for dim in options["dim"]:
        x = x.prod(dim, keepdim=True)
    return x if options.get("keepdim") else x.squeeze(options["dim"])


def summed(name, row, allowed, samples, reference, ulps=2, scale=9, **more):
    return Case(
        name, row, allowed, samples, reference, ulps, scale, others(allowed), bad_dims, **more
    )


def picked(name, row, samples, reference):
    real = dtypes.REAL
    return Case(name, row, real, samples, reference, refuses=others(real), bad=nothing_to_pick)


CASES = [
    summed("sum", "sum", dtypes.ALL, with_dtype, total(np.sum), scale=100),
    summed("prod", "prod", dtypes.ALL, factors, total(np.prod), 32, 0, pytorch=prod_in_pytorch),
    summed("mean", "mean", dtypes.INEXACT, with_dtype, mean),
    summed("var", "var", dtypes.INEXACT, corrections, var, ulps=8, scale=0),
    summed("std", "var", dtypes.INEXACT, corrections, std, ulps=8, scale=0),
    summed("var_mean", "var_mean", dtypes.INEXACT, corrections, with_mean(var), ulps=8),
    summed("std_mean", "var_mean", dtypes.INEXACT, corrections, with_mean(std), ulps=8),
    summed("any", "any", dtypes.ALL, truths, numpy_style(np.any)),
    summed("all", "all", dtypes.ALL, truths, numpy_style(np.all)),
    summed("count_nonzero", "count_nonzero", dtypes.ALL, counts, numpy_style(np.count_nonzero)),
    picked("amin", "amin", along_several, numpy_style(np.min)),
    picked("amax", "amax", along_several, numpy_style(np.max)),
    picked("argmin", "min", along_one, numpy_style(np.argmin)),
    picked("argmax", "max", along_one, numpy_style(np.argmax)),
    picked("min", "min", along_one, extreme(np.min, np.argmin)),
    picked("max", "max", along_one, extreme(np.max, np.argmax)),
]
