"""Chooses how attention runs.

| Way | For |
|---|---|
| attention_cores.cu | Few queries, or so little work that a plan would not pay, in half precision |
| attention_rows.cu | The same in other dtypes, with dropout, and on older cards |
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

_FEW_QUERIES, _FEW_ON_CORES = 4, 16
# In multiplications. They take about as long as one of cuDNN's calls.
_LITTLE_WORK, _LITTLE_ON_CORES = 1 << 25, 1 << 27


def prepare(
    gpu: Gpu, layouts: Attending[Layout], grads: Gradients[Layout] | None, scoring: Scoring
) -> Start:
    """The backward pass if there are `grads`, and else the forward one."""
    work, queries = math.prod(layouts.query.shape) * layouts.key.shape[2], layouts.query.shape[2]
    suits_cores = grads is None and (queries <= _FEW_ON_CORES or work <= _LITTLE_ON_CORES)
    if suits_cores and (start := attention_kernels.on_cores(gpu, layouts, scoring)):
        return start
    small = queries <= _FEW_QUERIES or work <= _LITTLE_WORK
    if not small and (start := cudnn_attention.prepare(gpu, layouts, grads, scoring)):
        return start
    if grads is not None:
        return attention_kernels.backward(gpu, layouts, grads, scoring)
    by_rows = attention_kernels.by_rows(gpu, layouts, scoring) if small else None
    return by_rows or attention_kernels.by_tiles(gpu, layouts, scoring)
