"""The linear algebra functions of the main namespace."""

import math
from collections.abc import Sequence

from teletensor._base.args import as_int, public
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor.array_api._axes import as_axes, as_axis, rank_of
from teletensor.array_api._creation import asarray
from teletensor.array_api._data_types import result_type

__all__ = ["einsum", "matmul", "matrix_transpose", "tensordot", "vecdot"]


def require_matrices(x: Tensor) -> None:
    if rank_of(x) < 2:
        raise ValueError("expected at least 2 dimensions")


@public
def einsum(subscripts: str, /, *operands: Tensor, optimize: object = False) -> Tensor:
    """NumPy's Einstein summation. It is beyond the standard, and xarray asks for it."""
    device = next(x.device for x in operands if isinstance(x, Tensor))
    dtype = result_type(*(x.dtype for x in operands))
    return tt.einsum(subscripts, *(asarray(x, dtype=dtype, device=device) for x in operands))


@public
def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """`x1 @ x2`."""
    return tt.matmul(x1, x2)


@public
def matrix_transpose(x: Tensor, /) -> Tensor:
    """A view with the last two axes swapped."""
    require_matrices(x)
    return x.mT


@public
def tensordot(
    x1: Tensor, x2: Tensor, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """Sums products over pairs of axes: those listed, or the last `axes` and the first `axes`."""
    if not isinstance(axes, Sequence):
        if (count := as_int(axes, "axes")) < 0:
            raise ValueError(f"axes cannot be negative, as {count} is")
        axes = range(-count, 0), range(count)
    summed1, summed2 = (as_axes(own, rank_of(x)) for own, x in zip(axes, (x1, x2), strict=True))
    inner = [x1.shape[axis] for axis in summed1]
    if inner != [x2.shape[axis] for axis in summed2]:
        raise ValueError(f"the sizes along axes {summed1} and {summed2} differ")
    left = x1.movedim(summed1, range(-len(inner), 0))
    right = x2.movedim(summed2, range(len(inner)))
    rows, columns = left.shape[: left.ndim - len(inner)], right.shape[len(inner) :]
    m, k, n = map(math.prod, (rows, inner, columns))
    return (left.reshape(m, k) @ right.reshape(k, n)).reshape(rows + columns)


@public
def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The inner products of the vectors along `axis`, with `x1` conjugated. The rest broadcast."""
    x1, x2 = (x.movedim(as_axis(axis, rank_of(x)), -1) if rank_of(x) else x for x in (x1, x2))
    if not x1.ndim or x1.shape[-1:] != x2.shape[-1:]:
        raise ValueError(f"both operands must have axis {axis}, and one size along it")
    products = x1.conj() * x2
    return products.sum(-1, dtype=products.dtype)
