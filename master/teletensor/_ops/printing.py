"""Shows a tensor's values as NumPy would, fetching only those that will be shown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from teletensor._base.errors import Error, WorkerLostError
from teletensor._ops import indexing
from teletensor._sparse.backing import Sparse
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor


def header(x: Tensor) -> str:
    """What can be said without waiting."""
    entries = f", sparse_dim={x.sparse_dim()}, nnz={x.nnz}" if x.is_sparse else ""
    return f"Tensor(shape={x.shape}{entries}, dtype={x.dtype}, device={x.device!r})"


def summary(x: Tensor) -> str:
    if isinstance(x._data, Sparse):
        indices = elements(x._data.indices, "sparse_coo_tensor(indices=")
        values = elements(x._data.values, "                  values=")
        details = f"                  size={x.shape}, nnz={x.nnz}, dtype={x.dtype})"
        return f"{indices},\n{values},\n{details}"
    evident = 0 < x.numel() <= np.get_printoptions()["threshold"]
    shape = "" if evident else f"shape={x.shape}, "
    return f"{elements(x, 'tensor(')}, {shape}dtype={x.dtype})"


def elements(x: Tensor, prefix: str = "") -> str:
    threshold = 0 if _is_abridged(x) else None
    return prefix + np.array2string(edges(x), separator=", ", prefix=prefix, threshold=threshold)


def edges(x: Tensor) -> HostArray:
    """The elements at `positions(x)`. A gap holds one too, where NumPy will put its "..."."""
    for dim, shown in enumerate(positions(x)):
        if len(shown) < x.shape[dim]:
            edge = len(shown) // 2
            ends = [x.narrow(dim, 0, edge + 1), x.narrow(dim, x.shape[dim] - edge, edge)]
            x = indexing.cat(ends, dim)
    values = x.numpy()
    return values.astype(np.float32) if values.dtype == dtypes.bfloat16 else values


def positions(x: Tensor) -> list[Sequence[int | None]]:
    """The indices that are shown along each dimension, with None for a gap."""
    edge = np.get_printoptions()["edgeitems"]
    return [
        [*range(edge), None, *range(size - edge, size)]
        if _is_abridged(x) and size > 2 * edge + 1
        else range(size)
        for size in x.shape
    ]


def _is_abridged(x: Tensor) -> bool:
    return x.numel() > np.get_printoptions()["threshold"]


class Methods:
    __slots__ = ()

    def __repr__(self: Tensor) -> str:
        return header(self)

    def __str__(self: Tensor) -> str:
        return summary(self)

    def __format__(self: Tensor, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.shape else str(self)

    def _repr_pretty_(self: Tensor, printer: Any, cycle: bool) -> None:
        try:
            printer.text(str(self))
        except WorkerLostError as error:  # A failed op still raises, as it may be told only once.
            printer.text(f"{self!r}: {error}")
        except ValueError as error:  # Its cluster is closed.
            if isinstance(error, Error):
                raise
            printer.text(f"{self!r}: {error}")
