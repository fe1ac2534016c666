"""Products of vectors and matrices, and distances. One factor of a matrix product may be sparse."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from teletensor._base import host
from teletensor._base.args import as_dim, as_float, public
from teletensor._core.dense import Dense
from teletensor._core.dispatch import Value, call, deliver, is_offered
from teletensor._ops.composites import overwrite
from teletensor._ops.indexing import as_tensors
from teletensor._ops.operators import operator
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import Spec
from teletensor_protocol.ops import linalg as rows
from teletensor_protocol.ops.rules import broadcast, common_dtype

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

__all__ = [
    "addbmm",
    "addmm",
    "addmv",
    "addr",
    "baddbmm",
    "bmm",
    "cdist",
    "cross",
    "dot",
    "matmul",
    "mm",
    "mv",
    "outer",
]

_COMPUTE_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)


def _factors(a: Tensor, b: Tensor, *ranks: int) -> list[Tensor]:
    a, b = as_tensors([a, b])
    if tuple(len(x._data.layout.shape) for x in (a, b)) != ranks:
        raise ValueError(f"the factors must have {ranks[0]} and {ranks[1]} dimensions")
    if ranks[0] == 3 and a.shape[0] != b.shape[0]:
        raise ValueError(f"the batch sizes {a.shape[0]} and {b.shape[0]} differ")
    return [a, b]


@public
def matmul(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input @ other`. Vectors act as a row or a column, and leading dimensions broadcast."""
    return deliver(call(rows.matmul, [input, other]), out)[0]


@public
def dot(input: Tensor, tensor: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inner product of two vectors. Neither is conjugated."""
    return matmul(*_factors(input, tensor, 1, 1), out=out)


@public
def mv(input: Tensor, vec: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A matrix times a vector."""
    return matmul(*_factors(input, vec, 2, 1), out=out)


@public
def mm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A matrix times a matrix."""
    return matmul(*_factors(input, mat2, 2, 2), out=out)


@public
def bmm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The products of two equally long batches of matrices."""
    return matmul(*_factors(input, mat2, 3, 3), out=out)


@public
def outer(input: Tensor, vec2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The matrix of the products of each element of one vector with each of another."""
    input, vec2 = _factors(input, vec2, 1, 1)
    return deliver([input.unsqueeze(1) * vec2], out)[0]


def _summed_bmm(batch1: Tensor, batch2: Tensor) -> Tensor:
    """One product of the matrices laid side by side, which never holds a product for each."""
    _factors(batch1, batch2, 3, 3)
    rows.matmul.infer([Spec.of(x._data.layout) for x in (batch1, batch2)], {})
    count, m, inner = batch1.shape
    side_by_side = batch1.transpose(0, 1).reshape(m, count * inner)
    return matmul(side_by_side, batch2.reshape(count * inner, batch2.shape[2]))


_RANKS: dict[object, tuple[int, int]] = {mv: (2, 1), mm: (2, 2), bmm: (3, 3)}


def _add_product(
    multiply: Callable[[Tensor, Tensor], Tensor],
    input: Tensor,
    a: Tensor,
    b: Tensor,
    beta: Number,
    alpha: Number,
    target: Tensor | None = None,
) -> Tensor:
    """`beta * input + alpha * multiply(a, b)`. As in BLAS, 0 times a term is 0, even for NaN.

    PyTorch's `addr` is no BLAS call, and passes on a NaN of its vectors whatever `alpha` is.
    """
    input, a, b = as_tensors([input, a, b])
    dtype = common_dtype([Spec.of(x._data.layout) for x in (input, a, b)])
    beta, alpha = (host.as_element(number, dtype) for number in (beta, alpha))
    if multiply in _RANKS and beta == 1 and alpha and is_one_op(input, a, b):
        attrs = {"alpha": float(alpha.real), "activation": "none", "tf32": False}
        (product,) = call(rows.affine, [*_factors(a, b, *_RANKS[multiply]), input], attrs)
        return product if target is None else overwrite(target, product, dtype)
    # Scaling is often there to bring a product back into float16's range, so it must come first.
    working = dtypes.widen_half(dtype) if alpha != 1 and dtype == dtypes.float16 else dtype
    product = multiply(a.to(working), b.to(working))
    if broadcast(input.shape, product.shape) != product.shape:
        raise ValueError(f"input does not broadcast to the product's shape, {product.shape}")
    if alpha != 1:
        product = product.mul_(alpha) if alpha or multiply is outer else product.zero_()
    if beta:
        product.add_(input if beta == 1 else input.to(working) * beta)
    return product.to(dtype) if target is None else overwrite(target, product, dtype)


def is_one_op(input: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether the worker can add to the product as it makes it, and so round only once."""
    plain = all(type(x._data) is Dense and x.dtype == a.dtype for x in (input, a, b))
    return plain and a.dtype in dtypes.FLOATING and is_offered(rows.affine, a)


@public
def addmv(
    input: Tensor,
    mat: Tensor,
    vec: Tensor,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`beta * input + alpha * mv(mat, vec)`. If `beta` is 0, NaN in `input` is ignored."""
    return deliver([_add_product(mv, input, mat, vec, beta, alpha)], out)[0]


@public
def addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`. If `beta` is 0, NaN in `input` is ignored."""
    return deliver([_add_product(mm, input, mat1, mat2, beta, alpha)], out)[0]


@public
def addr(
    input: Tensor,
    vec1: Tensor,
    vec2: Tensor,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`. If `beta` is 0, NaN in `input` is ignored."""
    return deliver([_add_product(outer, input, vec1, vec2, beta, alpha)], out)[0]


@public
def baddbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`. If `beta` is 0, NaN in `input` is ignored."""
    return deliver([_add_product(bmm, input, batch1, batch2, beta, alpha)], out)[0]


@public
def addbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """Like `baddbmm`, but with the products summed over the batch."""
    return deliver([_add_product(_summed_bmm, input, batch1, batch2, beta, alpha)], out)[0]


@public
def cross(
    input: Tensor, other: Tensor, dim: int | None = None, *, out: Tensor | None = None
) -> Tensor:
    """The cross products of the vectors along `dim`, by default the first of size 3."""
    shape = input._data.layout.shape
    if dim is None and 3 not in shape:
        raise ValueError("no dimension has size 3")
    dim = shape.index(3) if dim is None else as_dim(dim, len(shape))
    return deliver(call(rows.cross, [input, other], {"dim": dim}), out)[0]


@public
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _COMPUTE_MODES[0]) -> Tensor:
    """The `p`-norm distance from each row of `x1` to each row of `x2`. Batches broadcast.

    It is accurate however near two points are, whatever `compute_mode` says, and the memory that it
    needs besides the result does not grow with the number of points.
    """
    if compute_mode not in _COMPUTE_MODES:
        raise ValueError(f"compute_mode must be one of {', '.join(_COMPUTE_MODES)}")
    return call(rows.cdist, [x1, x2], {"p": as_float(p, "p")})[0]


class Methods:
    __slots__ = ()

    addbmm = addbmm
    addmm = addmm
    addmv = addmv
    addr = addr
    baddbmm = baddbmm
    bmm = bmm
    cross = cross
    dot = dot
    matmul = matmul
    mm = mm
    mv = mv
    outer = outer
    __matmul__ = operator(rows.matmul)
    __rmatmul__ = operator(rows.matmul, reflected=True)

    @public
    def addmv_(
        self: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
    ) -> Tensor:
        """`addmv`, in place."""
        return _add_product(mv, self, mat, vec, beta, alpha, self)

    @public
    def addmm_(
        self: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
    ) -> Tensor:
        """`addmm`, in place."""
        return _add_product(mm, self, mat1, mat2, beta, alpha, self)

    @public
    def addr_(
        self: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1
    ) -> Tensor:
        """`addr`, in place."""
        return _add_product(outer, self, vec1, vec2, beta, alpha, self)

    @public
    def baddbmm_(
        self: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
    ) -> Tensor:
        """`baddbmm`, in place."""
        return _add_product(bmm, self, batch1, batch2, beta, alpha, self)

    @public
    def addbmm_(
        self: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
    ) -> Tensor:
        """`addbmm`, in place."""
        return _add_product(_summed_bmm, self, batch1, batch2, beta, alpha, self)
