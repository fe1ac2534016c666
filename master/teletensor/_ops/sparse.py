"""Making sparse COO tensors and taking them apart. Their arithmetic is in `_sparse`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from teletensor._base import host
from teletensor._base.args import Size, as_int, as_ints, public
from teletensor._core.backing import Placement
from teletensor._core.dispatch import call, placement, wrap
from teletensor._core.tensor import Tensor
from teletensor._sparse.backing import Sparse
from teletensor_protocol import dtypes, imports
from teletensor_protocol.codec import HostArray
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import Spec
from teletensor_protocol.ops import sparse as rows
from teletensor_protocol.ops.rules import require

__all__ = ["sparse_coo_tensor"]


@public
def sparse_coo_tensor(
    indices: object,
    values: object,
    size: Size | None = None,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """A sparse tensor, from copies of `indices` (sparse_dim, nnz) and `values` (nnz, *dense sizes).

    Duplicates add up. An index out of range, or negative, is an IndexError; if `indices` is a
    tensor, that comes when the result is read. With no `size`, it is the least that will do.
    """
    wanted = None if dtype is None else host.as_dtype(dtype)
    tensors = [x for x in (values, indices) if isinstance(x, Tensor)]
    where = tensors[0].device if tensors and device is None else placement(device)
    if not isinstance(indices, Tensor):
        indices = host.as_array(indices, None)[0]
        indices = indices if indices.size else indices.astype(dtypes.int64)
    if not isinstance(values, Tensor):
        values, wanted = host.as_array(values, wanted)
    wanted = values.dtype if wanted is None else wanted

    sizes = _sparse_sizes(indices, values, size)
    attrs = {"size": sizes, "dtype": wanted}
    index_spec = Spec(indices.shape, host.as_dtype(indices.dtype))
    rows.sparse_coo.infer([index_spec, Spec(values.shape, wanted)], attrs)
    if isinstance(indices, np.ndarray):
        _check_range(indices, sizes)
    parts = [
        x.to(where) if isinstance(x, Tensor) else wrap(where._upload(x, as_dtype))
        for x, as_dtype in ((indices, dtypes.int64), (values, wanted))
    ]
    indices, values = call(rows.sparse_coo, parts, attrs) if tensors else parts
    return wrap(Sparse(indices, values, sizes, coalesced=False))


def _sparse_sizes(
    indices: Tensor | HostArray, values: Tensor | HostArray, size: Size | None
) -> Shape:
    require(host.as_dtype(indices.dtype), dtypes.INTEGER, "the indices")
    if indices.ndim != 2:
        raise ValueError(f"the indices must have shape (sparse_dim, nnz), not {indices.shape}")
    sparse_dim, cell = len(indices), values.shape[1:]
    if size is None and indices.size == 0:
        return (0,) * sparse_dim
    if size is None:
        largest = indices.max(1) if isinstance(indices, np.ndarray) else indices.amax(1)
        return tuple(max(index + 1, 0) for index in largest.tolist())
    shape = as_ints(size, "a size")
    if len(shape) < sparse_dim or shape[sparse_dim:] != cell:
        raise ValueError(
            f"size {shape} is not {sparse_dim} sparse sizes followed by the values' sizes, {cell}"
        )
    return shape[:sparse_dim]


def _check_range(indices: HostArray, sizes: Shape) -> None:
    for dim, (coordinates, size) in enumerate(zip(indices, sizes, strict=True)):
        for index in (coordinates.min(), coordinates.max()) if coordinates.size else ():
            if not 0 <= int(index) < size:
                raise IndexError(f"index {index} is out of range for dim {dim}, of size {size}")


def from_scipy(matrix: Any, dtype: DTypeLike | None, device: Placement | None) -> Tensor:
    coo = matrix.tocoo()
    return sparse_coo_tensor(np.stack(coo.coords), coo.data, coo.shape, dtype, device)


def without_entries(x: Tensor) -> Tensor:
    return wrap(Sparse.empty(x.shape, x.sparse_dim(), x.dtype, x.device))


def _sparse(x: Tensor) -> Sparse:
    if not isinstance(x._data, Sparse):
        raise TypeError("expected a sparse tensor; see to_sparse()")
    return x._data


def _new_shape(size: Size, sparse_dim: int, dense_dim: int) -> tuple[Shape, int]:
    shape = as_ints(size, "a size")
    counts = as_int(sparse_dim, "sparse_dim"), as_int(dense_dim, "dense_dim")
    if min(counts) < 0 or sum(counts) != len(shape):
        raise ValueError(f"size {shape} is not {sparse_dim} sparse and {dense_dim} dense sizes")
    rows.check_size(shape)
    return shape, counts[0]


class Methods:
    __slots__ = ()

    @property
    def is_sparse(self: Tensor) -> bool:
        """Whether it is a sparse COO tensor."""
        return self._data.is_sparse

    def sparse_dim(self: Tensor) -> int:
        """How many leading dimensions are given by indices. For a dense tensor, none."""
        return len(_sparse(self).indices) if self.is_sparse else 0

    def dense_dim(self: Tensor) -> int:
        """How many dimensions the value of each entry has."""
        return self.ndim - self.sparse_dim()

    @property
    @public
    def nnz(self: Tensor) -> int:
        """The number of stored entries, duplicates and explicit zeros included."""
        return len(_sparse(self).values)

    def _nnz(self: Tensor) -> int:
        return self.nnz

    @public
    def indices(self: Tensor) -> Tensor:
        """A copy of the stored entries' indices: int64 (sparse_dim, nnz)."""
        return _sparse(self).indices.clone()

    @public
    def values(self: Tensor) -> Tensor:
        """A writable view of the stored entries' values: (nnz, *dense sizes)."""
        return wrap(_sparse(self).values._data)

    _indices = indices
    _values = values

    @public
    def is_coalesced(self: Tensor) -> bool:
        """Whether the entries are known to be in row-major order, with no index twice."""
        return _sparse(self).coalesced

    @public
    def coalesce(self: Tensor) -> Tensor:
        """Sorts the entries and sums duplicates. It waits for their number, unless that is done."""
        return self if self.is_coalesced() else wrap(_sparse(self).coalesce())

    @public
    def to_dense(self: Tensor) -> Tensor:
        """The dense form. A dense tensor is returned as it is."""
        return _sparse(self).to_dense() if self.is_sparse else self

    @public
    def to_sparse(self: Tensor, sparse_dim: int | None = None) -> Tensor:
        """A coalesced sparse tensor, with an entry for each slice that is not all zeros.

        The first `sparse_dim` dimensions are sparse, by default all. It waits to learn `nnz`.
        """
        default = self.sparse_dim() if self.is_sparse else self.ndim
        count = default if sparse_dim is None else as_int(sparse_dim, "sparse_dim")
        if not 0 <= count <= self.ndim:
            raise ValueError(f"sparse_dim must be from 0 to {self.ndim}, not {count}")
        if self.is_sparse and count == default:
            return self
        occupied = self if count == self.ndim else self.any(range(count, self.ndim))
        indices = occupied.nonzero().T.contiguous()
        (values,) = call(rows.sparse_take, [self, indices], {"shape": self.shape})
        return wrap(Sparse(indices, values, self.shape[:count], coalesced=True))

    @public
    def sparse_mask(self: Tensor, mask: Tensor) -> Tensor:
        """A sparse tensor that has this dense tensor's values at the indices of `mask`."""
        pattern = _sparse(mask)
        if self.shape != mask.shape:
            raise ValueError("the mask must have the same shape")
        pattern = pattern.coalesce()
        return wrap(pattern.with_values(pattern.values_of(self)))

    @public
    def sparse_resize_(self: Tensor, size: Size, sparse_dim: int, dense_dim: int) -> Tensor:
        """Changes the shape and keeps each entry where it is. New dense cells are zero.

        Unless there are no entries, no size may shrink and neither count may change. Growing a
        dense dimension waits, and if it raises then nothing has changed.
        """
        shape, count = _new_shape(size, sparse_dim, dense_dim)
        if self.nnz == 0:
            return self.sparse_resize_and_clear_(size, sparse_dim, dense_dim)
        advice = "while there are entries; sparse_resize_and_clear_() drops them"
        if (count, len(shape)) != (self.sparse_dim(), self.ndim):
            raise ValueError(f"sparse_dim and dense_dim cannot change {advice}")
        if any(new < old for new, old in zip(shape, self.shape, strict=True)):
            raise ValueError(f"cannot shrink to {shape} {advice}")
        grown = _sparse(self).grown(shape)
        if shape[count:] != self.shape[count:]:
            grown.values[:0].numpy()  # If the new values find no room, raise and keep the old.
        self._data = grown
        return self

    @public
    def sparse_resize_and_clear_(
        self: Tensor, size: Size, sparse_dim: int, dense_dim: int
    ) -> Tensor:
        """Takes any shape, and drops the entries."""
        shape, count = _new_shape(size, sparse_dim, dense_dim)
        self._data = Sparse.empty(shape, count, self.dtype, _sparse(self).device)
        return self

    @public
    def to_scipy(self: Tensor) -> Any:
        """Reads a sparse tensor as a `scipy.sparse.coo_array`. Half types become float32."""
        data = _sparse(self)
        if self.dense_dim() or not self.ndim:
            raise ValueError("SciPy needs at least one sparse dimension, and takes no dense ones")
        with imports.lock:
            from scipy.sparse import coo_array

        data = data.coalesce()
        values = data.values.numpy().astype(dtypes.widen_half(self.dtype), copy=False)
        return coo_array((values, tuple(data.indices.numpy())), shape=self.shape)
