"""Quantiles, sets, running extremes, histograms and covariances."""

import warnings

import numpy as np

from teletensor_protocol import dtypes
from tests.ops.cases.order import in_order, pick_bad, pick_samples, picked, stable_order
from tests.ops.cases.scan import along, bad_dims
from tests.ops.harness import Case, differing, others, sample

WAYS = ("linear", "lower", "higher", "midpoint", "nearest")


def with_nans(x):
    if x.dtype in dtypes.FLOATING:
        x.reshape(-1)[1::3] = np.nan
    return x


def few(make, *shape):
    return make(*shape, low=-1, high=2, dtype=np.int8).astype(make.dtype)


def nanmedian_samples(make):
    yield from pick_samples(make)
    yield sample(make())
    yield sample(with_nans(make(4, 6)))
    yield differing("Ties have one winner", sample(with_nans(make(4, 6)), dim=0))
    yield sample(with_nans(make(4, 7)), dim=1)


def nanmedian(x, dim=None, keepdim=False):
    def choose(vector):
        return stable_order(vector, 0, False)[max((vector == vector).sum() - 1, 0) // 2]

    return (
        picked(x.ravel(), choose, 0, False)[0] if dim is None else picked(x, choose, dim, keepdim)
    )


def quantile_samples(make):
    yield sample(make(), 0.5)
    yield sample(make(3, 6), 0.25, keepdim=True)
    yield sample(make(3, 6), np.array([0, 0.5, 1], make.dtype), keepdim=True)
    yield sample(with_nans(make(4, 6)), 0.5, dim=0)
    for dim, way in enumerate(WAYS):
        q = np.array([0.125, 0.5, 0.75], make.dtype)
        yield sample(make(5, 3, 4), q, dim=dim % 3, keepdim=dim == 1, interpolation=way)


def quantile_bad(make):
    yield ValueError, sample(make(3), 1.5)
    yield ValueError, sample(make(3), float("nan"))
    yield ValueError, sample(make(0), 0.5)
    yield ValueError, sample(make(3), 0.5, interpolation="cubic")
    yield IndexError, sample(make(3), 0.5, dim=1)


def quantiles(name, function):
    def reference(x, q, dim=None, keepdim=False, interpolation="linear"):
        with warnings.catch_warnings(action="ignore"):
            return function(x, q, dim, method=interpolation, keepdims=keepdim)

    floats = dtypes.FLOATING
    return Case(
        name, "kth", floats, quantile_samples, reference, 2, 9, others(floats), quantile_bad
    )


def unique_samples(make):
    yield sample(make())
    yield sample(make(0, 3), return_inverse=True, return_counts=True)
    yield sample(few(make, 5, 8))
    yield sample(few(make, 90), return_counts=True)
    yield sample(make(30), return_counts=True)
    yield sample(few(make, 5, 8), return_inverse=True)
    for dim in (0, -1):
        x = few(make, 12, 2)
        yield sample(x.T if dim else x, dim=dim, return_inverse=True, return_counts=True)


def unique(x, dim=None, **wanted):
    found = np.unique(x, axis=dim, **wanted)
    if dim is not None and wanted:
        return found[0], found[1].ravel(), found[2]
    return found


def unique_consecutive(x, dim=None, return_inverse=False, return_counts=False):
    slices = x.ravel() if dim is None else np.moveaxis(x, dim, 0)
    firsts = [at == 0 or (each != slices[at - 1]).any() for at, each in enumerate(slices)]
    firsts = np.array(firsts, bool)
    inverse = (firsts.cumsum() - 1).reshape(x.shape if dim is None else -1)
    counts = np.diff(np.flatnonzero(firsts), append=len(firsts))
    values = np.moveaxis(slices[firsts], 0, dim or 0)
    return [values, *[inverse] * return_inverse, *[counts] * return_counts]


def isin_samples(make):
    x = with_nans(make(4, 6))
    yield sample(x, x[1:3, ::2].copy())
    yield sample(x, make(0))
    yield sample(make(), make(3), invert=True)
    yield sample(few(make, 9), 1)
    yield sample(1, few(make, 9))


def running_samples(make):
    yield from along(make)
    yield sample(few(make, 30), 0)
    yield sample(with_nans(make(4, 7)), 0)


def running_extreme(name, wins):
    def reference(x, dim):
        lines = np.moveaxis(np.atleast_1d(x), dim, 0)
        indices = np.zeros(lines.shape, np.int64)
        for at in range(1, len(lines)):
            best = np.take_along_axis(lines, indices[at - 1 : at], 0)[0]
            indices[at] = np.where(wins(lines[at], best) | np.isnan(lines[at]), at, indices[at - 1])
        found = np.take_along_axis(lines, indices, 0), indices
        return [np.moveaxis(each, 0, dim).reshape(x.shape) for each in found]

    real = dtypes.REAL
    return Case(name, name, real, running_samples, reference, refuses=others(real), bad=bad_dims)


def logcumsumexp(x, dim):
    return np.logaddexp.accumulate(np.atleast_1d(x), dim).reshape(x.shape)


def diff_samples(make):
    yield sample(make(7))
    yield sample(make(1, 3), dim=0)
    yield sample(few(make, 4, 6), 2, 0)
    yield sample(make(3, 5), 1, 1, make(3, 1), make(3, 2))


def diff_bad(make):
    yield ValueError, sample(make())
    yield ValueError, sample(make(3), -1)
    yield IndexError, sample(make(3), dim=1)


def diff(x, n=1, dim=-1, *ends):
    return np.diff(x, n, dim, *ends)


def bucketize_samples(make):
    boundaries = in_order(make(6))
    yield sample(make(3, 4), boundaries)
    yield sample(boundaries, boundaries, right=True)


def bucketize(x, boundaries, right=False):
    return np.searchsorted(boundaries, x, "right" if right else "left").astype(np.int64)


def histogram_samples(make):
    yield sample(make(7, 9), 4, range=(-8.0, 8.0))
    yield sample(few(make, 40), 6)
    yield sample(make(0), 2)
    yield sample(few(make, 1), 2)
    edges = np.array([-4, 0, 1, 2], make.dtype)
    yield sample(few(make, 5, 8), edges, density=True)
    yield sample(with_nans(make(40)), edges)


def histogram_bad(make):
    yield ValueError, sample(make(3), 0)
    yield ValueError, sample(make(3), 2, range=(1.0, 0.0))
    yield ValueError, sample(make(3), make(2, 2))
    yield TypeError, sample(make(3), make(3), range=(0.0, 1.0))


def histogram(x, bins, range=None, density=False):
    counts, edges = np.histogram(x, bins, range, density=density)
    return counts.astype(float), edges


def cov_samples(make):
    yield sample(make(3, 12))
    yield sample(make(9))


def cov_bad(make):
    yield ValueError, sample(make(2, 3, 4))


def covariances(name, reference, scale):
    numbers = dtypes.SIGNED + dtypes.INEXACT
    return Case(name, None, numbers, cov_samples, reference, 8, scale, (dtypes.bool_,), cov_bad)


CASES = [
    Case("nanmedian", "kth", dtypes.REAL, nanmedian_samples, nanmedian, bad=pick_bad),
    quantiles("quantile", np.quantile),
    quantiles("nanquantile", np.nanquantile),
    Case("unique", "sort_values", dtypes.ALL, unique_samples, unique),
    Case("unique_consecutive", None, dtypes.ALL, unique_samples, unique_consecutive),
    Case("isin", "isin", dtypes.ALL, isin_samples, np.isin),
    running_extreme("cummax", np.greater_equal),
    running_extreme("cummin", np.less_equal),
    Case(
        "logcumsumexp",
        "logcumsumexp",
        dtypes.FLOATING,
        along,
        logcumsumexp,
        ulps=4,
        scale=4,
        refuses=others(dtypes.FLOATING),
        bad=bad_dims,
    ),
    Case("diff", None, dtypes.ALL, diff_samples, diff, bad=diff_bad),
    Case("bucketize", "searchsorted", dtypes.REAL, bucketize_samples, bucketize),
    Case(
        "histogram",
        "histogram",
        dtypes.FLOATING,
        histogram_samples,
        histogram,
        ulps=2,
        refuses=others(dtypes.FLOATING),
        bad=histogram_bad,
    ),
    covariances("cov", np.cov, 30),
    covariances("corrcoef", np.corrcoef, 1),
]
