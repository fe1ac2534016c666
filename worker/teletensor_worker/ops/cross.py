"""Cross products. On a GPU a thread makes all three components, so memory is read once."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Attrs, Op
from teletensor_protocol.ops import linalg as rows
from teletensor_protocol.ops.rules import resized
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cuda.generator.launches import Launches, split_offset
from teletensor_worker.backends.expression import Access, Expr, Loop, Store
from teletensor_worker.backends.symbols import Symbol
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.registry import Kernel, implements, launches

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_TURNS = (0, 1, 2), (1, 2, 0), (2, 0, 1)


@implements(rows.cross)
def cross(backend: Backend, outputs: list[Array], a: Array, b: Array, *, dim: int) -> None:
    dtype = dtypes.widen_half(outputs[0].dtype)
    # The added dimension keeps NumPy from turning the components of one vector into scalars.
    out, a, b = (x[..., None].swapaxes(0, dim) for x in (outputs[0], a, b))
    a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    for i, j, k in _TURNS:
        store(backend, out[i], a[j] * b[k] - a[k] * b[j])


@launches(rows.cross)
def _launcher(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    (out,), dim = outputs, attrs["dim"]
    if 0 in out.shape:
        return None
    operands, shape = [out, *cast(Sequence[Layout], inputs)], resized(out.shape, dim, 1)

    def access(slot: int, component: int) -> Access:
        x = operands[slot]
        strides = ex.broadcast(x.strides, resized(x.shape, dim, 1), shape)
        return Access(slot, component * x.strides[dim], strides, split_offset(x)[1])

    def read(slot: int, component: int) -> Symbol:
        element = Expr(ex.LOAD, operands[slot].dtype, access=access(slot, component))
        return Symbol(element).astype(dtypes.widen_half(out.dtype))

    a, b = ([read(slot, at) for at in range(3)] for slot in (1, 2))
    stores = [
        Store(access(0, i), (a[j] * b[k] - a[k] * b[j]).astype(out.dtype).expr)
        for i, j, k in _TURNS
    ]
    kernels = Launches([[Loop(shape, (*stores,))]], dict.fromkeys(range(3)), gpu.multiprocessors)
    return Kernel(launch=kernels.prepare(gpu), capturable=True)
