"""Shows a tensor's values as NumPy would, fetching only those that will be shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from teletensor._ops import indexing
from teletensor_protocol import dtypes

if TYPE_CHECKING:
    from teletensor._tensor import Tensor


def summary(x: Tensor) -> str:
    options = np.get_printoptions()
    edge, details = options["edgeitems"], f"dtype={x.dtype}"
    cut = x.numel() > options["threshold"]
    if cut or x.numel() == 0:
        details = f"shape={x.shape}, {details}"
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
    text = np.array2string(values, separator=", ", prefix="tensor(", threshold=0 if cut else None)
    return f"tensor({text}, {details})"
