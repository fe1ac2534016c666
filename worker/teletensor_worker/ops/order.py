from teletensor_protocol import dtypes
from teletensor_protocol.ops import order as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.registry import implements


@implements(rows.topk, capturable=True)
def topk(
    backend: Backend, outputs: list[Array], x: Array, *, k: int, dim: int, largest: bool
) -> None:
    backend.topk(x, *outputs, k=k, dim=dim, largest=largest)


@implements(rows.searchsorted)
def searchsorted(
    backend: Backend, outputs: list[Array], sequence: Array, values: Array, *, right: bool
) -> None:
    xp, (out,), length = backend.xp, outputs, sequence.shape[-1]
    if values.size == 0 or length == 0:
        out.fill(0)
        return
    dtype = dtypes.widen_half(dtypes.promote(sequence.dtype, values.dtype))
    sequence = sequence.astype(dtype, copy=False).reshape(-1)
    values = values.astype(dtype, copy=False).reshape(sequence.size // length, -1)
    if len(values) == 1:
        found = xp.searchsorted(sequence, values, "right" if right else "left")
    else:
        found = _bisect_rows(backend, sequence, values, length, right)
    store(backend, out, found.reshape(out.shape))


def _bisect_rows(
    backend: Backend, sequence: Array, values: Array, length: int, right: bool
) -> Array:
    """Searches all rows in step. Each answer lies from `found` to `found + length`."""

    def below(a: Array, b: Array) -> Array:
        return (a < b) | ((a == a) & (b != b))

    starts = backend.xp.arange(0, sequence.size, length, dtype=dtypes.int64)[:, None]
    found = backend.xp.broadcast_to(starts, values.shape).copy()
    while length:
        step = (length + 1) // 2
        probes = sequence.take(found + (step - 1))
        found += step * (~below(values, probes) if right else below(probes, values))
        length -= step
    return found - starts
