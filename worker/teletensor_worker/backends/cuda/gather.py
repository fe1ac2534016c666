"""Launches `gather.cu`, which checks each index as it uses it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.cuda import folds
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

FOLD_DEPTH = 8
SHORT_LINE_BYTES = 2048  # A block reads several such lines at once without a miss in its cache.


def _kernel(name: str, nbytes: int, types: str) -> Kernel:
    return Kernel("gather.cu", f"{name}<{word_type(nbytes)}, {types}>")


def _fold(access: Access, item_bytes: int) -> folds.Fold | None:
    """It pays for a transposed tensor, and for items so narrow that their arithmetic shows."""
    free, named = access.parted()
    if not free:
        return None
    fold = folds.fold(free, named, 1, min(abs(index.stride) for index in access.indices))
    if fold.is_read_fastest != fold.is_written_fastest:
        return fold
    is_short = access.reach * item_bytes <= SHORT_LINE_BYTES
    suits = fold.axis.size >= THREADS if fold.is_written_fastest else is_short
    return fold if suits and item_bytes < 4 else None


def prepare(gpu: Gpu, dtype: DType, access: Access) -> Launch:
    """Returns a function of the addresses of the result, the indexed tensor and the indices."""
    run, access = access.in_runs(VECTOR_BYTES // dtype.itemsize)
    nbytes, (types, data, *rest) = run * dtype.itemsize, access.arguments()
    depth, blocks = access.grid(nbytes)
    if depth > 1 and (fold := _fold(access, nbytes)):
        items, blocks, values = fold.arguments(FOLD_DEPTH, access.reach)
        kernel = _kernel("gather_folded", nbytes, f"{items}, {access.indices_type}")
        rest = [*values, rest[-1]]
    else:
        kernel = _kernel("gather", nbytes, f"{depth}, {types}")
    launch = gpu.prepare(kernel, blocks, THREADS, ADDRESS, ADDRESS, data, WATCH, *rest)
    return lambda *addresses: launch(*addresses, gpu.watch)


def variants() -> Iterator[Kernel]:
    """One of each kind. The rest differ in rank and in their indices' types."""
    for nbytes in (1, 2, 4, 8, 16):
        yield _kernel("gather", nbytes, "4, Space<i32, 2, 3>, Indices<i64>")
    yield _kernel("gather", 4, "1, Space<i64, 3, 5>, Indices<u64, i32, u8>")
    yield _kernel("gather_folded", 2, "8, Space<i32, 2, 4>, Indices<i64>")
    yield _kernel("gather_folded", 16, "2, Space<i64, 3, 5>, Indices<u64, i32>")
