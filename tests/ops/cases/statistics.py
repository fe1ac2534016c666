import math

import numpy as np

from teletensor_protocol import dtypes
from tests.ops.cases.reduction import along_several, bad_dims, numpy_style, with_dtype
from tests.ops.harness import Case, others, sample

ORDERS = (0, 0.5, 1, 2, 3, 70, -1, -2, math.inf, -math.inf)
COUNTED = dtypes.INTEGER + dtypes.FLOATING


def norm_samples(make):
    yield sample(make(3, 5))
    yield from (sample(*one.args, 2, **one.kwargs) for one in with_dtype(make))
    for p in ORDERS:
        yield sample(make(3, 5, low=0.5, high=2), p, dim=1)
        yield sample(make(), p)


def norm_bad(make):
    yield from bad_dims(make)
    yield ValueError, sample(make(0, 3), math.inf)
    yield ValueError, sample(make(3), math.nan)
    yield ValueError, sample(make(3), "nuc")
    yield TypeError, sample(make(3), "max")


def norm(x, p=2, dim=None, keepdim=False, dtype=None):
    def over(function, values):
        return numpy_style(function)(values, dim, keepdim)

    if p == 0:
        return over(np.sum, (x != 0).astype(float))
    if math.isinf(p):
        return over(np.max if p > 0 else np.min, np.abs(x))
    return over(np.sum, np.abs(x) ** p) ** (1 / p)


def nuclear_samples(make):
    yield sample(make(3, 5), "nuc")
    yield sample(make(3, 2, 4), "nuc", dim=(0, 2), keepdim=True)


def nuclear(x, p, dim=None, keepdim=False):
    return np.linalg.norm(x, p, dim, keepdim)


def dist_samples(make):
    yield sample(make(), make())
    yield sample(make(0, 3), make(3))
    for p in (1, 2, math.inf):
        yield sample(make(3, 5), make(5), p)


def dist_bad(make):
    yield ValueError, sample(make(3, 5), make(3))


def dist(x, y, p=2):
    return norm(x - y, p)


def normalize_samples(make):
    yield sample(make(3, 5))
    yield sample(make(), dim=0)
    yield sample(make(0, 5))
    yield sample(make(3, 4, 5), 1, dim=(0, 2))
    yield sample(make(3, 5), dim=0, eps=10)


def normalize(x, p=2, dim=1, eps=1e-12):
    return x / np.maximum(norm(x, p, dim, keepdim=True), eps)


def renorm_samples(make):
    yield sample(make(6, 5), 2, 0, 11)
    yield sample(make(3, 4, 5), 1, -2, 60)
    yield sample(make(0, 5), 2, 0, 1)


def renorm_bad(make):
    yield ValueError, sample(make(5), 2, 0, 1)
    yield ValueError, sample(make(3, 5), 0, 0, 1)
    yield ValueError, sample(make(3, 5), 2, 0, -1)
    yield IndexError, sample(make(3, 5), 2, 2, 1)


def renorm(x, p, dim, maxnorm):
    norms = norm(x, p, tuple(np.delete(range(x.ndim), dim)), keepdim=True)
    return x * np.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


def logsumexp_samples(make):
    yield from (one for one in along_several(make) if "dim" in one.kwargs)
    yield sample(make(0, 3), dim=0)


def logsumexp(x, dim, keepdim=False):
    return np.log(numpy_style(np.sum)(np.exp(x + 0.0), dim, keepdim))


def trace_samples(make):
    for shape in [(3, 3), (2, 5), (5, 2), (0, 3)]:
        yield sample(make(*shape))


def trace_bad(make):
    yield ValueError, sample(make(3))
    yield ValueError, sample(make(3, 3, 3))


def trace(x):
    return np.trace(x, dtype=np.int64 if x.dtype in dtypes.EXACT and x.dtype != np.uint64 else None)


def bincount_samples(make):
    yield sample(make(50, low=0))
    yield sample(make(0))
    yield sample(make(0), minlength=3)
    yield sample(make(5, low=0), minlength=2000)
    yield sample(make(50, low=0), make(50, dtype=np.float32))


def bincount_bad(make):
    yield ValueError, sample(make(3, 5, low=0))
    yield ValueError, sample(make(5, low=0), make(4))
    yield ValueError, sample(make(5, low=0), minlength=-1)
    yield TypeError, sample(make(5, low=0), make(5, dtype=np.complex64))


def bincount(x, weights=None, minlength=0):
    return np.bincount(x.astype(np.int64), weights, minlength)


def histc_samples(make):
    yield sample(make(7, 9), 4)
    yield sample(make(60), 4, -1, 7)
    yield sample(make(20), 2048, 0, 8)
    yield sample(make(), 3)
    yield sample(make(0, 3), 2)


def histc_bad(make):
    yield ValueError, sample(make(5), 0)
    yield ValueError, sample(make(5), 4, 2, 1)
    yield ValueError, sample(make(5), 4, 0, math.inf)


def histc(x, bins, low=0, high=0):
    return np.histogram(x, bins, None if low == high else (low, high))[0].astype(x.dtype)


def scaled(name, row, samples, reference, bad, **more):
    inexact = dtypes.INEXACT
    return Case(name, row, inexact, samples, reference, 8, 0, others(inexact), bad, **more)


CASES = [
    scaled("norm", "norm", norm_samples, norm, norm_bad),
    Case("norm", None, (dtypes.float32, dtypes.complex128), nuclear_samples, nuclear, 16),
    scaled("dist", "norm", dist_samples, dist, dist_bad),
    scaled("renorm", None, renorm_samples, renorm, renorm_bad),
    scaled(
        "normalize",
        None,
        normalize_samples,
        normalize,
        bad_dims,
        pytorch=lambda torch, *args, **kwargs: torch.nn.functional.normalize(*args, **kwargs),
    ),
    Case("logsumexp", "logsumexp", dtypes.ALL, logsumexp_samples, logsumexp, 8, 4, bad=bad_dims),
    Case("trace", None, dtypes.ALL, trace_samples, trace, 2, 9, bad=trace_bad),
    Case(
        "bincount",
        "bincount",
        dtypes.INTEGER,
        bincount_samples,
        bincount,
        2,
        9,
        others(dtypes.INTEGER),
        bincount_bad,
    ),
    Case("histc", "histc", COUNTED, histc_samples, histc, refuses=others(COUNTED), bad=histc_bad),
]
