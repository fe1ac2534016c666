"""Writing to the elements that an index or a mask names.

Of several writes to one element the last wins, and sums count every one. An index out of range is
an IndexError, and nothing is written. If the index is a tensor, that comes at the next read.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from teletensor._base.args import public
from teletensor._core.dispatch import Value, call
from teletensor._core.tensor import Tensor
from teletensor._ops.indexing import as_index, with_dim
from teletensor._ops.memory import as_source
from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import Attrs, Op, indexing
from teletensor_protocol.ops.indexing import Combine
from teletensor_protocol.ops.rules import resized

__all__ = ["index_add", "index_copy", "index_fill", "masked_scatter", "scatter", "scatter_add"]

Reduce: TypeAlias = Literal["add", "multiply"] | None


class _Write(NamedTuple):
    """A call of a row that writes over its first input, and can do so in a copy or in place."""

    op: Op
    inputs: list[Value]
    attrs: Attrs

    def copied(self, input: Tensor) -> Tensor:
        result = call(self.op, self.inputs, self.attrs)[0]
        return result if input.ndim else result.reshape(())

    def in_place(self, input: Tensor) -> Tensor:
        call(self.op, self.inputs, self.attrs, target=_vector(input))
        return input


def _vector(x: Tensor) -> Tensor:
    return x if x.ndim else x.reshape(1)


def slices(
    input: Tensor, dim: int, index: Value, source: Value, combine: Combine, alpha: Number = 1
) -> _Write:
    input, dim = with_dim(input, dim)
    index, source = _vector_index(input, dim, index, from_end=False), as_source(source, input)
    if not isinstance(source, Tensor):
        raise TypeError("the source must be a tensor, not a number")
    if _vector(source).shape != (shape := resized(input.shape, dim, index.size)):
        raise ValueError(f"the source must have shape {shape}, not {source.shape}")
    attrs = {"dim": dim, "combine": combine, "from_end": False}
    return _Write(
        indexing.index_put, [input, source if alpha == 1 else source * alpha, index], attrs
    )


def _fill(input: Tensor, dim: int, index: Value, value: Number | Tensor) -> _Write:
    input, dim = with_dim(input, dim)
    index, source = _vector_index(input, dim, index, from_end=True), as_source(value, input)
    if isinstance(source, Tensor):
        if source.ndim:
            raise ValueError("the value must be a number or a tensor of rank 0")
        source = source.to(input.dtype)
    attrs = {"dim": dim, "combine": "replace", "from_end": True}
    return _Write(indexing.index_put, [input, source, index], attrs)


def _vector_index(input: Tensor, dim: int, index: Value, from_end: bool) -> Tensor:
    index = as_index(index, input, dim, from_end=from_end)
    if index.ndim > 1:
        raise ValueError(f"the index must be a vector, not of shape {index.shape}")
    return _vector(index)


def _scatter(
    input: Tensor, dim: int, index: Value, src: Value | None, value: Number | None, reduce: Reduce
) -> _Write:
    given = [each for each in (src, value) if each is not None]
    if len(given) != 1:
        raise TypeError("pass one of src and value")
    if reduce not in (None, "add", "multiply"):
        raise ValueError(f"reduce must be 'add', 'multiply' or None, not {reduce!r}")
    return elements(input, dim, index, given[0], reduce or "replace")


def elements(input: Tensor, dim: int, index: Value, src: Value, combine: Combine) -> _Write:
    input, dim = with_dim(input, dim)
    source = as_source(src, input)
    inputs: list[Value] = [
        input,
        _vector(source) if isinstance(source, Tensor) else source,
        _vector(as_index(index, input, dim)),
    ]
    return _Write(indexing.scatter, inputs, {"dim": dim, "combine": combine})


@public
def index_add(input: Tensor, dim: int, index: Value, source: Value, *, alpha: Number = 1) -> Tensor:
    """A copy of `input` with `alpha` times slice i of `source` added to slice `index[i]`."""
    return slices(input, dim, index, source, "add", alpha).copied(input)


@public
def index_copy(input: Tensor, dim: int, index: Value, source: Value) -> Tensor:
    """A copy of `input` whose slice `index[i]` along `dim` is slice i of `source`."""
    return slices(input, dim, index, source, "replace").copied(input)


@public
def index_fill(input: Tensor, dim: int, index: Value, value: Number | Tensor) -> Tensor:
    """A copy of `input` with `value` in the slices at `index`, which may count from the end."""
    return _fill(input, dim, index, value).copied(input)


@public
def scatter(
    input: Tensor,
    dim: int,
    index: Value,
    src: Value | None = None,
    *,
    value: Number | None = None,
    reduce: Reduce = None,
) -> Tensor:
    """The reverse of `gather`. On dim 1, `result[i][index[i][j]]` is `src[i][j]`, or a number.

    The other elements are those of `input`. With `reduce`, `src` is added or multiplied in.
    """
    return _scatter(input, dim, index, src, value, reduce).copied(input)


@public
def scatter_add(input: Tensor, dim: int, index: Value, src: Value) -> Tensor:
    """`scatter`, but adding to the elements."""
    return _scatter(input, dim, index, src, None, "add").copied(input)


@public
def masked_scatter(input: Tensor, mask: Value, source: Value) -> Tensor:
    """A copy of `input` with the elements of `source`, in row-major order, where `mask` is true.

    If `source` has too few, that is a ValueError at the next read.
    """
    return call(indexing.masked_scatter, [input, as_source(source, input), mask])[0]


class Methods:
    __slots__ = ()

    index_add = index_add
    index_copy = index_copy
    index_fill = index_fill
    masked_scatter = masked_scatter
    scatter = scatter
    scatter_add = scatter_add

    @public
    def index_add_(
        self: Tensor, dim: int, index: Value, source: Value, *, alpha: Number = 1
    ) -> Tensor:
        """`index_add`, in place."""
        return slices(self, dim, index, source, "add", alpha).in_place(self)

    @public
    def index_copy_(self: Tensor, dim: int, index: Value, source: Value) -> Tensor:
        """`index_copy`, in place."""
        return slices(self, dim, index, source, "replace").in_place(self)

    @public
    def index_fill_(self: Tensor, dim: int, index: Value, value: Number | Tensor) -> Tensor:
        """`index_fill`, in place."""
        return _fill(self, dim, index, value).in_place(self)

    @public
    def scatter_(
        self: Tensor,
        dim: int,
        index: Value,
        src: Value | None = None,
        *,
        value: Number | None = None,
        reduce: Reduce = None,
    ) -> Tensor:
        """`scatter`, in place."""
        return _scatter(self, dim, index, src, value, reduce).in_place(self)

    @public
    def scatter_add_(self: Tensor, dim: int, index: Value, src: Value) -> Tensor:
        """`scatter_add`, in place."""
        return _scatter(self, dim, index, src, None, "add").in_place(self)

    @public
    def masked_scatter_(self: Tensor, mask: Value, source: Value) -> Tensor:
        """`masked_scatter`, in place."""
        call(indexing.masked_scatter, [self, as_source(source, self), mask], target=self)
        return self
