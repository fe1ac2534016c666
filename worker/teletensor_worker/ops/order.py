from collections.abc import Callable

from teletensor_protocol import dtypes
from teletensor_protocol.ops import order as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops import scratch
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.keys import key_dtype, keys_of
from teletensor_worker.ops.registry import implements

_PROBES = 64  # Converting so many elements of a sequence costs what searching for a value does.


@implements(rows.topk, capturable=True)
def topk(
    backend: Backend, outputs: list[Array], x: Array, *, k: int, dim: int, largest: bool
) -> None:
    backend.topk(x, *outputs, k=k, dim=dim, largest=largest)


@implements(rows.searchsorted)
def searchsorted(
    backend: Backend, outputs: list[Array], sequence: Array, values: Array, *, right: bool
) -> None:
    xp, (out,) = backend.xp, outputs
    if values.size == 0 or sequence.size == 0:
        out.fill(0)
        return
    dtype = dtypes.widen_half(dtypes.promote(sequence.dtype, values.dtype))

    def keys(x: Array) -> Array:
        return keys_of(backend, xp.atleast_1d(x).astype(dtype, copy=False))

    side, is_plain = "right" if right else "left", backend.gpu is None or dtype in dtypes.INTEGER
    if sequence.ndim == 1 and is_plain and sequence.dtype == dtype and sequence.flags.c_contiguous:
        found = xp.searchsorted(sequence, xp.atleast_1d(values).astype(dtype, copy=False), side)
    elif sequence.ndim == 1 and sequence.size <= min(_PROBES * values.size, scratch.fitting() // 4):
        found = xp.searchsorted(keys(sequence), keys(values), side)
    else:
        wanted = keys(values).reshape(*sequence.shape[:-1], -1)
        found = _bisect(backend, sequence, keys, wanted, right)
    store(backend, out, found.reshape(out.shape))


def _bisect(
    backend: Backend, sequence: Array, keys: Callable[[Array], Array], wanted: Array, right: bool
) -> Array:
    """Searches all rows in step. Each answer lies from `found` to `found + length`."""
    xp, length, bits = backend.xp, sequence.shape[-1], sequence.view(key_dtype(sequence.dtype))
    found = xp.zeros(wanted.shape, dtypes.int64)
    while length:
        step = (length + 1) // 2
        probes = keys(xp.take_along_axis(bits, found + (step - 1), -1).view(sequence.dtype))
        found += step * (probes <= wanted if right else probes < wanted)
        length -= step
    return found
