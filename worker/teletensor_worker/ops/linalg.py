from teletensor_protocol import dtypes
from teletensor_protocol.ops import linalg as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.registry import implements


@implements(rows.matmul)
def matmul(backend: Backend, outputs: list[Array], a: Array, b: Array) -> None:
    (out,) = outputs
    if a.size == 0 or b.size == 0:
        out.fill(0)
        return
    # cuBLAS sums float16 products in float32 by itself. NumPy has no fast loop for either half.
    native = backend.name == "cupy" and out.dtype == dtypes.float16
    dtype = out.dtype if native else dtypes.widen_half(out.dtype)
    a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    if dtype == out.dtype:
        backend.xp.matmul(a, b, out=out)
    else:
        store(backend, out, backend.xp.matmul(a, b))


@implements(rows.cross)
def cross(backend: Backend, outputs: list[Array], a: Array, b: Array, *, dim: int) -> None:
    dtype = dtypes.widen_half(outputs[0].dtype)
    # The added dimension keeps NumPy from turning the components of one vector into scalars.
    out, a, b = (x[..., None].swapaxes(0, dim) for x in (outputs[0], a, b))
    a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        store(backend, out[i], a[j] * b[k] - a[k] * b[j])
