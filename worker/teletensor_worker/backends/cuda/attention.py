"""Chooses how attention runs.

| Way | For |
|---|---|
| attention_rows.cu | Few queries, or so little work that a plan would never pay for itself |
| cuDNN | The rest, in half precision |
| attention_tiles.cu | Whatever neither takes |

Only cuDNN knows what its dropout drops, so both passes of one problem must make the same choice.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from teletensor_protocol.layout import Layout
from teletensor_worker.backends.cuda import attention_kernels, cudnn_attention
from teletensor_worker.backends.cuda.attention_kernels import Start
from teletensor_worker.backends.layers import Attending, Gradients, Scoring

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_FEW_QUERIES = 4
_LITTLE_WORK = 1 << 25  # In multiplications. It takes about as long as one of cuDNN's calls.


def prepare(
    gpu: Gpu, layouts: Attending[Layout], grads: Gradients[Layout] | None, scoring: Scoring
) -> Start:
    """The backward pass if there are `grads`, and else the forward one."""
    little = math.prod(layouts.query.shape) * layouts.key.shape[2] <= _LITTLE_WORK
    few = layouts.query.shape[2] <= _FEW_QUERIES
    # For few queries, padding the keys would take longer than reading them with our own kernel.
    if not little and (
        start := cudnn_attention.prepare(gpu, layouts, grads, scoring, may_pad=not few)
    ):
        return start
    if grads is not None:
        return attention_kernels.backward(gpu, layouts, grads, scoring)
    by_rows = attention_kernels.by_rows(gpu, layouts, scoring) if little or few else None
    return by_rows or attention_kernels.by_tiles(gpu, layouts, scoring)
