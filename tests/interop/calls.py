"""Calls of NumPy on a matrix `x`, a vector `v` and a symmetric matrix `s`."""

import numpy as np

# These give tensors.
STAYING = """
np.sum(x); np.sum(x, 0, keepdims=True); np.sum(x, axis=(), dtype="f8"); np.prod(x, 1); np.mean(x)
np.mean(x, axis=0); np.std(x); np.var(x, 1, ddof=1); np.std(x, axis=(0, 1), correction=1)
np.max(x, axis=1); np.amin(x); np.any(x > 2, 0); np.all(x); np.nonzero(x); np.nonzero(v)
np.clip(x, 1, 3); np.clip(x, max=3); np.round(x); np.flip(x, 0); np.real(x); np.imag(x)
np.squeeze(x[:1], 0); np.squeeze(x[:1]); np.moveaxis(x, 0, -1); np.unstack(x, axis=1)
np.astype(x, np.int8); np.isreal(x); np.diff(x, 0); np.arange(4).astype(x.dtype) * x
"""
# These give arrays, and download nothing else.
COMPUTED = """
np.argmax(x); np.argmin(x, 1, keepdims=True); np.count_nonzero(x, axis=0); np.cumsum(x)
np.cumprod(x, 1); np.ptp(x, 0); np.median(x); np.median(x, axis=0, keepdims=True)
np.quantile(x, 0.3); np.quantile(x, [0.1, 0.9], axis=1); np.percentile(x, 30, method="lower")
np.percentile(x, [[5], [50]], axis=(0, 1), keepdims=True); np.nanquantile(x, 0.4, 0)
np.nanpercentile(x, 40); np.nanmedian(x, 1); np.nansum(x, 0); np.nanprod(x, 1); np.nanmean(x, 0)
np.nanstd(x, 1, ddof=1); np.nanvar(x); np.nanmax(x, 0); np.nanmin(x); np.nanargmax(x, 1)
np.nanargmin(x); np.nancumsum(x, 0); np.nancumprod(x); np.average(x); np.average(x, 1, [1, 2, 3, 4])
np.sort(x, 0); np.argsort(x, axis=None, kind="stable"); np.take(x, [0, -1]); np.take(x, 1, axis=1)
np.diagonal(x, 1); np.diag(x); np.trace(x); np.argwhere(x > 3); np.flatnonzero(x); np.where(x > 3)
np.dot(x, v); np.dot(np.ones(len(x)), x); np.vdot(v, v); np.inner(x, v); np.tensordot(x, x)
np.allclose(x, x + 1); np.array_equal(x, x, equal_nan=True); np.array_equal(x, v)
np.isin(x, [1, 2.5]); np.searchsorted(v, 2.5); np.unique(x); np.unique(x, return_counts=True)
np.bincount(np.astype(v, int)); np.histogram(v, 3); np.histogram(x, [0, 1, 2.5, 5]); np.cov(x.T)
np.cov(x, rowvar=False, bias=True); np.corrcoef(v, v * v); np.linalg.norm(x)
np.linalg.norm(x, 1, 1); np.fft.rfft(x, axis=0); np.shape(x); np.size(x); np.result_type(x, 1.0)
np.zeros_like(x); np.sin(x); np.isnan(x); np.add(x, 1); np.divide(x, v + 1)
np.maximum(x, np.float64(2)); np.matmul(x, v); np.add.reduce(x); np.maximum.reduce(x, axis=None)
np.abs(x); np.sqrt(x); np.greater(x, 2.5)
"""
# NumPy runs these itself, on downloads.
DOWNLOADED = """
np.transpose(x); np.swapaxes(x, 0, 1); np.reshape(x, -1); np.ravel(x); np.repeat(x, 2)
np.tile(v, 2); np.concatenate([x, x]); np.stack((v, v)); np.where(x > 1, x, 0); np.diff(x)
np.pad(x, 1); np.outer(v, v); np.array_split(x, 2); np.gradient(v); np.histogram(v, "auto")
np.nan_to_num(x); np.sum([v, v]); np.quantile(x, 0.5, method="hazen"); np.floor_divide(x, v)
np.add.accumulate(x); np.less(x, 1000); np.block([[x], [x]]); np.isclose(x, 1); np.atleast_3d(x)
np.triu(x); np.partition(v, 1)
"""
LINALG = """
np.linalg.det(s); np.linalg.slogdet(s); np.linalg.inv(s); np.linalg.solve(s, v)
np.linalg.norm(s, 2); np.linalg.cholesky(s); np.linalg.eigvalsh(s); np.linalg.eigh(s).eigenvalues
np.linalg.svd(s).S; np.linalg.svd(s, compute_uv=False); abs(np.linalg.qr(s).R)
np.einsum("ij,j->i", np.astype(s, float), v)
"""


def each(calls):
    return [call.strip() for line in calls.splitlines() if line for call in line.split(";")]


def operands(dtype):
    x = np.random.default_rng(0).integers(0, 6, (6, 4)).astype(dtype)
    symmetric = x.T @ x + np.eye(4, dtype=dtype)
    if x.dtype.kind == "f":
        x[2, 1] = x[4, 1] = np.nan
    return {"x": x, "v": np.array([0, 1, 3, 4], dtype), "s": symmetric}


def run(call, arrays):
    return eval(call, {"np": np, **arrays})
