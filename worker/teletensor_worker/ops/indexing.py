from teletensor_protocol import dtypes
from teletensor_protocol.ops import indexing as rows
from teletensor_worker.backend import Array, Backend
from teletensor_worker.errors import BadIndexError
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.reduction import real_truth
from teletensor_worker.ops.registry import Allocate, implements


def checked_index(backend: Backend, index: Array, size: int) -> Array:
    """`index` as int64, if all of it is below `size`. CuPy would wrap a bad one round."""
    if index.size:
        extremes = backend.xp.empty(2, index.dtype)
        for at, op in enumerate(("amin", "amax")):
            backend.reduce(index, extremes[at : at + 1], op=op, dims=tuple(range(index.ndim)))
        for value in backend.download(extremes).tolist():
            if not 0 <= value < size:
                raise BadIndexError(f"index {value} is out of range for a dimension of size {size}")
    return index.astype(dtypes.int64, copy=False)


@implements(rows.nonzero)
def nonzero(backend: Backend, allocate: Allocate, x: Array) -> None:
    backend.nonzero(real_truth(backend, x), lambda count: allocate(count)[0])


@implements(rows.index_select)
def index_select(
    backend: Backend, outputs: list[Array], x: Array, index: Array, *, dim: int
) -> None:
    index = checked_index(backend, index.reshape(-1), x.shape[dim])
    if outputs[0].size:
        outputs[0][...] = x[(slice(None),) * dim + (index,)]


@implements(rows.cat)
def cat(backend: Backend, outputs: list[Array], *parts: Array, dim: int) -> None:
    start = 0
    for part in parts:
        stop = start + part.shape[dim]
        store(backend, outputs[0][(slice(None),) * dim + (slice(start, stop),)], part)
        start = stop
