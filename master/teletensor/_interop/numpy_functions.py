"""NumPy's functions as they run on a worker, where `array_api` has none that means the same.

Each has NumPy's names for its arguments, and NumPy's dtypes for its results. What one cannot do
raises TypeError, and NumPy then does it with downloaded arrays.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from teletensor import array_api as xp
from teletensor._base.args import Dims, Size
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor.array_api._statistical import averaged
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType

Operand: TypeAlias = Tensor | ArrayLike


def alike(*operands: Operand, dtype: DType | None = None) -> list[Tensor]:
    """As tensors beside the first that is one, all of NumPy's common dtype unless one is given."""
    device = next(each.device for each in operands if isinstance(each, Tensor))
    arrays = [each if isinstance(each, Tensor) else np.asarray(each) for each in operands]
    common = np.result_type(*(each.dtype for each in arrays)) if dtype is None else dtype
    return [x.to(common) if isinstance(x, Tensor) else tt.tensor(x, common, device) for x in arrays]


def _inexact(*operands: Operand) -> list[Tensor]:
    return [averaged(each, None) for each in alike(*operands)]


def clip(
    a: Tensor,
    a_min: Tensor | None = None,
    a_max: Tensor | None = None,
    min: Tensor | None = None,
    max: Tensor | None = None,
) -> Tensor:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    return tt.clone(a) if low is None and high is None else tt.clamp(a, low, high)


def squeeze(a: Tensor, axis: Size | None = None) -> Tensor:
    return tt.squeeze(a) if axis is None else xp.squeeze(a, axis)


def imag(val: Tensor) -> Tensor:
    return val.imag if val.is_complex() else tt.zeros_like(val)


def isreal(x: Tensor) -> Tensor:
    return imag(x) == 0


def moveaxis(a: Tensor, source: Size, destination: Size) -> Tensor:
    return xp.moveaxis(a, source, destination)


def astype(x: Tensor, dtype: DType, copy: bool = True) -> Tensor:
    return xp.astype(x, dtype, copy=copy)


def ptp(a: Tensor, axis: Dims = None, keepdims: bool = False) -> Tensor:
    return xp.max(a, axis=axis, keepdims=keepdims) - xp.min(a, axis=axis, keepdims=keepdims)


def _percent(quantile: Callable[..., Tensor], a: Tensor, q: ArrayLike, **options: object) -> Tensor:
    is_number = isinstance(q, int | float) and not isinstance(q, np.generic)
    shares = np.divide(q, 100)
    return quantile(a, float(shares) if is_number else shares, **options)


percentile = functools.partial(_percent, xp.quantile)
nanpercentile = functools.partial(_percent, xp.nanquantile)


def average(
    a: Tensor, axis: Dims = None, weights: Operand | None = None, keepdims: bool = False
) -> Tensor:
    if weights is None:
        return xp.mean(a, axis=axis, keepdims=keepdims)
    x, each = _inexact(averaged(a, None), weights)
    if each.shape != x.shape:
        if not isinstance(axis, int) or each.shape != (x.shape[axis],):
            raise TypeError("the weights do not fit")
        each = each.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)).expand(x.shape)
    totals = xp.sum(each, axis=axis, keepdims=keepdims)
    if not totals.all():
        raise TypeError("the weights sum to zero")
    return xp.sum(x * each, axis=axis, keepdims=keepdims) / totals


def sort(a: Tensor, axis: int | None = -1, kind: object = None, stable: object = None) -> Tensor:
    return xp.sort(a.flatten()) if axis is None else xp.sort(a, axis=axis)


def argsort(a: Tensor, axis: int | None = -1, kind: object = None, stable: object = None) -> Tensor:
    return xp.argsort(a.flatten()) if axis is None else xp.argsort(a, axis=axis)


def take(a: Tensor, indices: Operand, axis: int | None = None) -> Tensor:
    picks = xp.asarray(indices, device=a.device)
    return xp.take(tt.flatten(a) if axis is None else a, picks, axis=axis)


def diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return tt.diagonal(a, offset, axis1, axis2)


def diag(v: Tensor, k: int = 0) -> Tensor:
    if v.ndim != 2:
        raise TypeError("a vector is smaller than its matrix")
    return diagonal(v, k)


def trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return xp.sum(diagonal(a, offset, axis1, axis2), axis=-1)


def argwhere(a: Tensor) -> Tensor:
    return tt.nonzero(a)


def flatnonzero(a: Tensor) -> Tensor:
    return tt.nonzero(a.flatten()).squeeze(1)


def where(condition: Tensor) -> tuple[Tensor, ...]:
    return xp.nonzero(condition)


def dot(a: Operand, b: Operand) -> Tensor:
    x, y = alike(a, b)
    if not x.ndim or not y.ndim:
        return x * y
    return x @ y if y.ndim <= 2 else xp.tensordot(x, y, axes=([-1], [-2]))


def vdot(a: Operand, b: Operand) -> Tensor:
    x, y = alike(a, b)
    return xp.vecdot(x.flatten(), y.flatten())


def inner(a: Operand, b: Operand) -> Tensor:
    return xp.tensordot(*alike(a, b), axes=([-1], [-1]))


def tensordot(a: Operand, b: Operand, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    return xp.tensordot(*alike(a, b), axes=axes)  # type: ignore[arg-type]


def einsum(subscripts: str, *operands: Operand, optimize: object = False) -> Tensor:
    tensors = alike(*operands)
    if not isinstance(subscripts, str) or tensors[0].dtype not in dtypes.INEXACT:
        raise TypeError("it needs subscripts and floats")
    return tt.einsum(subscripts, *tensors)


def allclose(
    a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    x, y = _inexact(a, b)
    return tt.allclose(x, y, rtol, atol, equal_nan)


def array_equal(a1: Operand, a2: Operand, equal_nan: bool = False) -> bool:
    x, y = alike(a1, a2)
    if x.shape != y.shape:
        return False
    return bool(((x == y) | (x.isnan() & y.isnan()) if equal_nan else x == y).all())


def isin(element: Operand, test_elements: Operand, invert: bool = False) -> Tensor:
    x, members = alike(element, test_elements)
    return xp.isin(x, members, invert=invert)


def searchsorted(a: Operand, v: Operand, side: str = "left") -> Tensor:
    line, values = alike(a, v)
    return xp.searchsorted(line, values, side=side)  # type: ignore[arg-type]


def unique(ar: Tensor, return_counts: bool = False) -> HostArray | tuple[HostArray, HostArray]:
    if ar.is_complex():
        raise TypeError("NumPy has its own order for complex NaN")
    values, counts = xp.unique_counts(ar)
    if nans := int(values.isnan().sum()):  # NumPy takes them all for one value.
        values, counts = values[: len(values) - nans + 1], counts[: len(values) - nans + 1]
        counts[-1] = nans
    return (values.numpy(), counts.numpy()) if return_counts else values.numpy()


def bincount(x: Tensor, weights: Operand | None = None, minlength: int = 0) -> Tensor:
    each = None if weights is None else alike(x, weights, dtype=dtypes.float64)[1]
    return tt.bincount(x, each, minlength)


def histogram(
    a: Tensor, bins: ArrayLike = 10, range: tuple[float, float] | None = None
) -> tuple[Tensor, HostArray]:
    if isinstance(bins, str):
        raise TypeError("NumPy's estimators need the data")
    ends = tt.stack([a.amin(), a.amax()]).numpy()
    edges = np.histogram_bin_edges(ends, bins, range)
    values, borders = alike(a.flatten(), edges)
    places = tt.searchsorted(borders[:-1], values, right=True)  # The last bin has both its edges.
    places = places.masked_fill(~(values <= borders[-1]), 0)
    return tt.bincount(places, minlength=len(edges))[1:], edges


def _variables(m: Tensor, y: Operand | None, rowvar: bool) -> Tensor:
    given = alike(m) if y is None else alike(m, y)
    rows = [x.reshape(1, -1) if x.ndim < 2 else x if rowvar else x.T for x in given]
    wide = np.promote_types(rows[0].dtype, dtypes.float64)
    return (rows[0] if y is None else tt.cat(rows)).to(wide)


def cov(
    m: Tensor,
    y: Operand | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Tensor:
    return tt.cov(_variables(m, y, rowvar), correction=int(not bias) if ddof is None else ddof)


def corrcoef(x: Tensor, y: Operand | None = None, rowvar: bool = True) -> Tensor:
    return tt.corrcoef(_variables(x, y, rowvar))


def norm(x: Tensor, ord: float | None = None, axis: Dims = None, keepdims: bool = False) -> Tensor:
    x = averaged(x, None)
    axes = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    if (ord is None and axis is None) or len(axes) == 1:
        return xp.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2 or keepdims:
        raise TypeError("it needs one axis or two")
    return xp.linalg.matrix_norm(x.movedim(tuple(axes), (-2, -1)), ord=ord)


def solve(a: Operand, b: Operand) -> Tensor:
    matrix, right = _inexact(a, b)
    return xp.linalg.solve(matrix, right)


def svd(a: Tensor, full_matrices: bool = True, compute_uv: bool = True) -> object:
    a = averaged(a, None)
    return xp.linalg.svd(a, full_matrices=full_matrices) if compute_uv else xp.linalg.svdvals(a)


def of_floats(function: Callable[..., object]) -> Callable[..., object]:
    """NumPy's linear algebra and transforms take integers as float64."""
    return lambda x, **options: function(averaged(x, None), **options)
