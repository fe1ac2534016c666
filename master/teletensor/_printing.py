"""Shows a tensor's values as NumPy would, fetching only those that will be shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from teletensor._ops import indexing
from teletensor._sparse import Sparse
from teletensor_protocol import dtypes

if TYPE_CHECKING:
    from teletensor._tensor import Tensor


def header(x: Tensor) -> str:
    """What can be said without waiting."""
    entries = f", sparse_dim={x.sparse_dim()}, nnz={x.nnz}" if x.is_sparse else ""
    return f"Tensor(shape={x.shape}{entries}, dtype={x.dtype}, device={x.device!r})"


def summary(x: Tensor) -> str:
    if isinstance(x._data, Sparse):
        indices = _elements(x._data.indices, "sparse_coo_tensor(indices=")
        values = _elements(x._data.values, "                  values=")
        details = f"                  size={x.shape}, nnz={x.nnz}, dtype={x.dtype})"
        return f"{indices},\n{values},\n{details}"
    evident = 0 < x.numel() <= np.get_printoptions()["threshold"]
    shape = "" if evident else f"shape={x.shape}, "
    return f"{_elements(x, 'tensor(')}, {shape}dtype={x.dtype})"


def _elements(x: Tensor, prefix: str) -> str:
    options = np.get_printoptions()
    edge, cut = options["edgeitems"], x.numel() > options["threshold"]
    if cut:
        for dim, size in enumerate(x.shape):
            if size > 2 * edge + 1:
                # One more than is shown, so that NumPy puts its "..." in that one's place.
                x = indexing.cat(
                    [x.narrow(dim, 0, edge + 1), x.narrow(dim, size - edge, edge)], dim
                )
    values = x.numpy()
    if values.dtype == dtypes.bfloat16:
        values = values.astype(np.float32)
    threshold = 0 if cut else None
    return prefix + np.array2string(values, separator=", ", prefix=prefix, threshold=threshold)
