"""Launches `gather.cu`, which checks each index as it uses it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.cuda.indices import THREADS, Access
from teletensor_worker.backends.cuda.kernel import (
    ADDRESS,
    VECTOR_BYTES,
    WATCH,
    Kernel,
    Launch,
    word_type,
)

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu


def _kernel(nbytes: int, depth: int, types: str) -> Kernel:
    return Kernel("gather.cu", f"gather<{word_type(nbytes)}, {depth}, {types}>")


def prepare(gpu: Gpu, dtype: DType, access: Access) -> Launch:
    """Returns a function of the addresses of the result, the indexed tensor and the indices."""
    run, access = access.in_runs(VECTOR_BYTES // dtype.itemsize)
    nbytes, (types, data, *rest) = run * dtype.itemsize, access.arguments()
    depth, blocks = access.grid(nbytes)
    kernel = _kernel(nbytes, depth, types)
    launch = gpu.prepare(kernel, blocks, THREADS, ADDRESS, ADDRESS, data, WATCH, *rest)
    return lambda *addresses: launch(*addresses, gpu.watch)


def variants() -> Iterator[Kernel]:
    """One of each kind. The rest differ in rank and in their indices' types."""
    for nbytes in (1, 2, 4, 8, 16):
        yield _kernel(nbytes, 4, "Space<i32, 2, 3>, Indices<i64>")
    yield _kernel(4, 1, "Space<i64, 3, 5>, Indices<u64, i32, u8>")
