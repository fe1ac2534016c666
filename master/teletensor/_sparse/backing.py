"""A sparse COO tensor: two ordinary tensors, and how each op that it supports is made of them.

Its indices are never written and never handed out, so tensors may share them. Its values are its
own. An op that would need the dense form is refused, however small the tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, cast

import numpy as np

from teletensor._client import recording
from teletensor._core.backing import Backing, Key, Operand, Placement
from teletensor._core.dispatch import call, wrap
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape
from teletensor_protocol.ops import Attrs, Family, Op, Spec, creation, elementwise, indexing
from teletensor_protocol.ops import sparse as rows
from teletensor_protocol.ops.rules import resized

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor


def refuse(what: str = "this") -> NoReturn:
    raise TypeError(f"sparse tensors do not support {what}; call to_dense() first")


class Sparse(Backing):
    __slots__ = ("coalesced", "device", "indices", "layout", "values")
    priority = 100
    is_sparse = True

    def __init__(self, indices: Tensor, values: Tensor, size: Shape, *, coalesced: bool) -> None:
        """`size` has the sizes of the sparse dimensions, and `indices` are within it."""
        shape = (*size, *values.shape[1:])
        rows.check_size(shape)
        self.indices = indices
        self.values = values
        self.coalesced = coalesced or len(values) < 2  # In row-major order, and no index twice.
        self.device = values.device
        self.layout = Layout(values.dtype, 0, shape, (0,) * len(shape))

    @staticmethod
    def empty(shape: Shape, sparse_dim: int, dtype: DType, device: Placement) -> Sparse:
        indices = _zeros((sparse_dim, 0), dtypes.int64, device)
        values = _zeros((0, *shape[sparse_dim:]), dtype, device)
        return Sparse(indices, values, shape[:sparse_dim], coalesced=True)

    @property
    def size(self) -> Shape:
        return self.layout.shape[: len(self.indices)]

    @property
    def nbytes(self) -> int:
        return self.indices.nbytes + self.values.nbytes

    def with_values(self, values: Tensor) -> Sparse:
        return Sparse(self.indices, values, self.size, coalesced=self.coalesced)

    def coalesce(self) -> Sparse:
        if self.coalesced:
            return self
        indices, values = call(rows.coalesce, [self.indices, self.values], {"size": self.size})
        return Sparse(indices, values, self.size, coalesced=True)

    def ready_for(self, dtype: DType) -> Sparse:
        """Duplicates add up in this tensor's dtype, so they must do so before it changes kind."""
        own = self.layout.dtype
        same = own == dtype or (own in dtypes.INEXACT and dtype in dtypes.INEXACT)
        return self if same else self.coalesce()

    def values_of(self, dense: Tensor) -> Tensor:
        """What a dense tensor, broadcast to this shape, has at these indices."""
        return call(rows.sparse_take, [dense, self.indices], {"shape": self.layout.shape})[0]

    def to_dense(self) -> Tensor:
        zeros = _zeros((), self.layout.dtype, self.device).expand(self.layout.shape)
        return call(rows.sparse_add, [zeros, self.indices, self.values])[0]

    def grown(self, shape: Shape) -> Sparse:
        """The same entries, in a shape that is nowhere smaller."""
        values, sparse_dim = self.values, len(self.indices)
        for dim, size in enumerate(shape[sparse_dim:], 1):
            if size > values.shape[dim]:
                values = _padded(values, dim, size - values.shape[dim])
        return Sparse(self.indices, values, shape[:sparse_dim], coalesced=self.coalesced)

    def run(
        self, op: Op, operands: Sequence[Operand], attrs: Attrs, target: Backing | None
    ) -> list[Backing]:
        recording.interrupt("it computes with a sparse tensor")
        strategy = _reduce if op.family is Family.REDUCTION else _STRATEGIES.get(op.name)
        if strategy is None:
            refuse()
        results = strategy(op, [_unwrap(each) for each in operands], attrs, _unwrap(target))
        return [each if isinstance(each, Sparse) else each._data for each in results]

    def move(self, placement: Placement) -> Sparse:
        indices, values = (wrap(x._data.move(placement)) for x in (self.indices, self.values))
        return Sparse(indices, values, self.size, coalesced=self.coalesced)

    def permute(self, dims: Shape) -> Sparse:
        sparse_dim = len(self.indices)
        outer, inner = dims[:sparse_dim], dims[sparse_dim:]
        if any(dim >= sparse_dim for dim in outer):
            raise ValueError("a sparse dimension cannot change places with a dense one")
        in_order = outer == tuple(range(sparse_dim))
        if in_order or sparse_dim == 2:
            indices = self.indices if in_order else self.indices[::-1]
        else:
            indices = _cat([self.indices[dim : dim + 1] for dim in outer], 0)
        values = self.values.permute(0, *(dim - sparse_dim + 1 for dim in inner)).clone()
        size = tuple(self.size[dim] for dim in outer)
        return Sparse(indices, values, size, coalesced=self.coalesced and in_order)

    def read(self) -> NoReturn:
        refuse("reading as an array")

    def index(self, key: Key) -> NoReturn:
        refuse()

    def expand(self, shape: Shape) -> NoReturn:
        refuse()

    def view(self, shape: Shape) -> NoReturn:
        refuse()

    def restride(self, layout: Layout) -> NoReturn:
        refuse()

    def resize(self, shape: Shape, strides: Shape | None) -> NoReturn:
        raise TypeError("a sparse tensor has no strides; use sparse_resize_(), or to_dense() first")


def _zeros(shape: Shape, dtype: DType, device: Placement) -> Tensor:
    return call(creation.zeros, [], {"shape": shape, "dtype": dtype}, device=device)[0]


def _cat(parts: list[Tensor], dim: int) -> Tensor:
    return call(indexing.cat, parts, {"dim": dim})[0]


def _padded(x: Tensor, dim: int, count: int) -> Tensor:
    zeros = _zeros((), x.dtype, x.device).expand(resized(x.shape, dim, count))
    return _cat([x, zeros], dim)


# A strategy takes the op, its operands, its attributes and any target. In place it returns nothing,
# or the sparse tensor that the target has become.
Term: TypeAlias = "Sparse | Tensor | np.generic"
Results: TypeAlias = "Sequence[Sparse | Tensor]"
Target: TypeAlias = "Sparse | Tensor | None"
Strategy: TypeAlias = Callable[[Op, list[Term], Attrs, Target], Results]


def _unwrap(operand: Operand | None) -> Any:
    return wrap(operand) if isinstance(operand, Backing) and not operand.is_sparse else operand


def _spec(term: Term) -> Spec:
    if isinstance(term, Sparse):
        return Spec(term.layout.shape, term.layout.dtype)
    return Spec(term.shape, term.dtype, isinstance(term, np.generic))


def _result_dtype(op: Op, terms: list[Term], attrs: Attrs) -> DType:
    return op.infer([_spec(term)._replace(shape=()) for term in terms], attrs)[0].dtype


def _deliver(result: Sparse, target: Target) -> Results:
    if target is None:
        return [result]
    if not isinstance(target, Sparse):
        refuse("being written into a dense tensor")
    dtype = target.layout.dtype
    if dtypes.KINDS[result.layout.dtype] > dtypes.KINDS[dtype]:
        raise TypeError(f"a result of {result.layout.dtype} cannot be stored in {dtype}")
    return [result.with_values(result.values.to(dtype))]


def _on_values(op: Op, x: Sparse, others: list[Any], attrs: Attrs, target: Target) -> Results:
    """Runs an op with `x.values` as its first operand."""
    operands = [x.values, *others]
    if x is target:
        return call(op, operands, attrs, target=x.values)
    return _deliver(x.with_values(call(op, operands, attrs)[0]), target)


def _copy(op: Op, terms: list[Term], attrs: Attrs, target: Target) -> Results:
    (source,), shape, dtype = terms, attrs["shape"], attrs["dtype"]
    if isinstance(source, np.generic) and source == 0 and isinstance(target, Sparse):
        return [Sparse.empty(shape, len(target.indices), dtype, target.device)]
    if not isinstance(source, Sparse) or source.layout.shape != shape:
        refuse()
    if target is not None and target.device != source.device:
        raise ValueError(f"the source is on {source.device}; move it with .to(device)")
    source = source.ready_for(dtype)
    return _deliver(source.with_values(source.values.to(dtype, copy=True)), target)


def _unary(op: Op, terms: list[Term], attrs: Attrs, target: Target) -> Results:
    """For ops that map 0 to 0."""
    (x,) = terms
    if not isinstance(x, Sparse):
        refuse()
    return _on_values(op, x if op.name in _ADDITIVE else x.coalesce(), [], attrs, target)


def _pow(op: Op, terms: list[Term], attrs: Attrs, target: Target) -> Results:
    x, exponent = terms
    if not isinstance(x, Sparse) or not isinstance(exponent, np.generic):
        refuse("a tensor as an exponent")
    if not exponent.item().real > 0:
        raise ValueError(f"a power of {exponent} would fill in the zeros; call to_dense() first")
    return _on_values(op, x.coalesce(), [exponent], attrs, target)


def _div(op: Op, terms: list[Term], attrs: Attrs, target: Target) -> Results:
    x, divisor = terms
    if not isinstance(x, Sparse) or isinstance(divisor, Sparse) or divisor.shape:
        refuse("division, except by a number")
    return _on_values(op, x.ready_for(_result_dtype(op, terms, attrs)), [divisor], attrs, target)


def _require_alike(a: Sparse, b: Sparse) -> None:
    if (a.size, a.layout.shape) != (b.size, b.layout.shape):
        raise ValueError("sparse operands must have the same shape and the same sparse_dim()")


def _mul(op: Op, terms: list[Term], attrs: Attrs, target: Target) -> Results:
    x, other = terms if isinstance(terms[0], Sparse) else terms[::-1]
    if not isinstance(x, Sparse):
        refuse()
    if not isinstance(other, Sparse):
        x = x.ready_for(_result_dtype(op, terms, attrs))
        factor = other if isinstance(other, np.generic) or not other.shape else x.values_of(other)
        return _on_values(op, x, [factor], attrs, target)
    _require_alike(x, other)
    x, other = x.coalesce(), other.coalesce()
    ours, theirs = call(rows.sparse_intersect, [x.indices, other.indices], {"size": x.size})
    values = x.values.index_select(0, ours) * other.values.index_select(0, theirs)
    return _deliver(Sparse(x.indices.index_select(1, ours), values, x.size, coalesced=True), target)


def _add(op: Op, terms: list[Term], attrs: Attrs, target: Target) -> Results:
    """a + b, a - b or a + alpha * b. With a dense operand, the result is dense."""
    a, b, *alpha = terms
    if isinstance(a, np.generic) or isinstance(b, np.generic):
        refuse("adding a number, which would fill in the zeros")
    dtype = _result_dtype(op, terms, attrs)

    def addend(x: Tensor) -> Tensor:
        if op is elementwise.add_scaled:
            return x.to(dtype) * cast("np.generic", alpha[0])
        return -x.to(dtype) if op is elementwise.sub else x

    if isinstance(a, Sparse):
        a = a.ready_for(dtype)
    if isinstance(b, Sparse):
        b = b.ready_for(dtype)
        b = b.with_values(addend(b.values))
    else:
        b = addend(b)
    if isinstance(a, Sparse) and isinstance(b, Sparse):
        _require_alike(a, b)
        indices, values = _cat([a.indices, b.indices], 1), _cat([a.values, b.values], 0)
        return _deliver(Sparse(indices, values, a.size, coalesced=False).coalesce(), target)
    if isinstance(target, Sparse):
        refuse("adding a dense tensor in place")
    x, dense = (a, b) if isinstance(a, Sparse) else (b, a)
    assert isinstance(x, Sparse) and not isinstance(dense, Sparse)
    if dense.shape != x.layout.shape:
        raise ValueError("a sparse and a dense operand must have the same shape")
    return call(rows.sparse_add, [dense, x.indices, x.values], target=target)


def _matmul(op: Op, terms: list[Term], attrs: Attrs, target: Target) -> Results:
    dtype = op.infer([_spec(term) for term in terms], attrs)[0].dtype
    on_left = isinstance(terms[0], Sparse)
    x, dense = terms if on_left else terms[::-1]
    assert isinstance(x, Sparse)
    if isinstance(dense, Sparse | np.generic):
        refuse("a matrix product of two of them")
    if len(x.size) != 2 or x.values.ndim != 1 or dense.ndim > 2:
        refuse("a matrix product with batches or dense dimensions")
    x = x.ready_for(dtype)
    if on_left:
        return call(rows.sparse_matmul, [x.indices, x.values, dense], {"rows": x.size[0]})
    flipped = call(rows.sparse_matmul, [x.indices[::-1], x.values, dense.T], {"rows": x.size[1]})
    return [flipped[0].T]


def _reduce(op: Op, terms: list[Term], attrs: Attrs, target: Target) -> Results:
    """For reductions of the whole tensor, in which one zero counts for as much as many."""
    x, *rest = terms
    if op.name not in _BLIND_TO_ZEROS or not isinstance(x, Sparse):
        refuse()
    shape = x.layout.shape
    if len(attrs["dims"]) != len(shape):
        refuse("reducing along some of their dimensions")
    values = x.coalesce().values.reshape(-1)
    if len(values) < math.prod(shape):
        values = _padded(values, 0, 1)
    operands: list[Any] = [values, *rest]
    results = call(op, operands, {**attrs, "dims": (0,), "keepdim": False})
    return [each.reshape((1,) * len(shape) if attrs["keepdim"] else ()) for each in results]


_BLIND_TO_ZEROS = {"all", "amax", "amin", "any", "count_nonzero", "norm", "prod", "sum"}
_ADDITIVE = {"conj", "neg"}  # These need not wait for duplicates to be summed.
_KEEP_ZERO = _ADDITIVE | {
    *("abs", "sign", "sgn", "sqrt", "square", "ceil", "floor", "round", "trunc", "frac"),
    *("isnan", "isinf", "signbit"),
    *("sin", "tan", "asin", "atan", "sinh", "tanh", "asinh", "atanh", "expm1", "log1p"),
}
_STRATEGIES: dict[str, Strategy] = {
    **dict.fromkeys(_KEEP_ZERO, _unary),
    "add": _add,
    "add_scaled": _add,
    "copy": _copy,
    "div": _div,
    "matmul": _matmul,
    "mul": _mul,
    "pow": _pow,
    "sub": _add,
}
