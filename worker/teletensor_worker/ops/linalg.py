"""Products. On a GPU those of inexact dtypes go to cuBLAS, and only the rest come as arrays."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Attrs, Op
from teletensor_protocol.ops import linalg as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.fusion import single
from teletensor_worker.ops.registry import Kernel, implements, launches

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_LONG_ELEMENTS = 1 << 24  # With fewer, a kernel takes longer to compile than it is likely to save.


@launches(rows.matmul, rows.affine)
def _on_gpu(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    from teletensor_worker.backends.cuda.product import prepare_product

    (out,), (a, b, *addends) = outputs, (x for x in inputs if isinstance(x, Layout))
    if out.dtype not in dtypes.INEXACT or 0 in a.shape + b.shape or attrs.get("alpha") == 0:
        return None  # With an alpha of 0, cuBLAS would drop the factors' NaNs.
    if (a.dtype in dtypes.COMPLEX) != (b.dtype in dtypes.COMPLEX):
        return None
    if attrs.get("activation", "none") != "none" and out.dtype == dtypes.float64:
        return None
    if _is_generated(out, a, b) and (kernel := single.launcher(op, gpu, outputs, inputs, attrs)):
        return kernel
    return Kernel(launch=prepare_product(gpu, out, a, b, addends, **attrs), capturable=True)


def _is_generated(out: Layout, a: Layout, b: Layout) -> bool:
    """A long product with a vector is a reduction, and ours keep up with memory on any shape.

    cuBLAS does so for halves too, unless both are vectors.
    """
    is_long = max(math.prod(a.shape), math.prod(b.shape)) >= _LONG_ELEMENTS
    return is_long and (out.dtype not in dtypes.HALF or math.prod(out.shape) == 1)


def _product(backend: Backend, a: Array, b: Array, dtype: DType, out: Array | None = None) -> Array:
    return backend.xp.matmul(a.astype(dtype, copy=False), b.astype(dtype, copy=False), out=out)


@implements(rows.matmul)
def matmul(backend: Backend, outputs: list[Array], a: Array, b: Array) -> None:
    (out,) = outputs
    if a.size == 0 or b.size == 0:
        out.fill(0)
    elif out.dtype in dtypes.HALF:  # NumPy has no fast loop for either half.
        store(backend, out, _product(backend, a, b, dtypes.float32))
    else:
        _product(backend, a, b, out.dtype, out)


@implements(rows.affine)
def affine(
    backend: Backend,
    outputs: list[Array],
    a: Array,
    b: Array,
    *addends: Array,
    alpha: float,
    activation: rows.Activation,
    tf32: bool,
) -> None:
    xp, (out,) = backend.xp, outputs
    total = xp.empty(out.shape, dtypes.float32) if out.dtype in dtypes.HALF else out
    matmul(backend, [total], a, b)
    if alpha != 1:
        total *= alpha
    for addend in addends:
        total += addend.astype(total.dtype, copy=False)
    if activation == "relu":
        xp.maximum(total, 0, out=total)
    elif activation == "gelu_tanh":
        total *= 0.5 + 0.5 * xp.tanh(math.sqrt(2 / math.pi) * (total + 0.044715 * total**3))
    if total is not out:
        store(backend, out, total)
