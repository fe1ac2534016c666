"""Factorises a tall matrix a block of rows at a time.

Each block is factorised as Q R, and the op then runs on the Rs laid end to end. That is as
accurate, needs little memory, and on a CPU is several times faster, since a block stays in the
cache. The first rows join the Rs untouched, so that Householder's method picks the same signs.
"""

from collections.abc import Iterator

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import lapack
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops import scratch
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.lapack import qr
from teletensor_worker.ops.needs import Work
from teletensor_worker.ops.tiling import Tiler, in_parts

_CACHED_ELEMENTS = 1 << 17
_LEAST_HEIGHT = 8  # Of a block, in widths.
_BYTES_FOR_EACH = 256  # Of a block, with as much again to spare for the Rs.


def _block_height(backend: Backend, a: Array) -> int:
    (height, width), room = a.shape, scratch.room.get()
    most = room // _BYTES_FOR_EACH // width
    for_few_rs = -(-8 * height * width * a.dtype.itemsize // room) * width
    wanted = max(_CACHED_ELEMENTS // width, for_few_rs) if backend.gpu is None else most
    return int(max(min(wanted, most), _LEAST_HEIGHT * width))


def _blocks(height: int, width: int, step: int) -> Iterator[tuple[slice, slice]]:
    """The rows of each block, and those of its R in the short matrix. The last block is longer."""
    count = (height - width) // step
    for at in range(count):
        stop = height if at == count - 1 else width + (at + 1) * step
        yield slice(width + at * step, stop), slice((at + 1) * width, (at + 2) * width)


@in_parts(lapack.qr, lapack.svd, lapack.svdvals, lapack.pinv, lapack.lstsq)
def _by_blocks(tiler: Tiler, work: Work, must: bool) -> bool:
    op, outputs, (_, *others), attrs = work
    backend, a = tiler.backend, work.arrays[len(outputs)]
    is_square = attrs.get("full_matrices") or attrs.get("mode") == "complete"
    if is_square or not (must or backend.gpu is None):
        return False
    if any(x.ndim > 2 for x in work.arrays):
        return must and _one_at_a_time(tiler, work)
    is_wide = a.shape[0] < a.shape[1] and op not in (lapack.qr, lapack.lstsq)
    a = a.T if is_wide else a
    if not a.size or len(a) < 2 * (step := _block_height(backend, a)) + a.shape[1]:
        return False
    if op is lapack.lstsq:
        _least_squares(tiler, work, step)
        return True
    # Which result is as long as the matrix, and a view of it that is as tall.
    at = 2 if is_wide and op is lapack.svd else 0
    has_long = op is not lapack.svdvals and attrs.get("mode") != "r"
    is_turned = is_wide != (op is lapack.pinv)
    tall = (outputs[at].T if is_turned else outputs[at]) if has_long else None
    xp, width, spans = backend.xp, a.shape[1], list(_blocks(len(a), a.shape[1], step))
    short = xp.empty(((len(spans) + 1) * width, width), a.dtype)
    short[:width] = a[:width]
    for rows, own in spans:
        q, short[own] = qr(backend, a[rows], mode="reduced" if has_long else "r")
        if tall is not None:
            tall[rows] = q.conj() if op is lapack.pinv else q
    lifted, results = xp.empty_like(short), list(outputs)
    if has_long:
        results[at] = lifted.T if is_turned else lifted
    with scratch.room.shrunk_to(scratch.room.get() // 2):
        tiler.run(Work(op, results, [short.T if is_wide else short, *others], attrs))
    if tall is not None:
        tall[:width] = lifted[:width]
        for rows, own in spans:
            tall[rows] = tall[rows] @ lifted[own]
    return True


def _one_at_a_time(tiler: Tiler, work: Work) -> bool:
    """For a batch that halving has not brought within the room."""
    xp, count = tiler.backend.xp, len(work.inputs) - len(work.op.scalars)
    matrices, tolerances = work.arrays[len(work.outputs) :][:count], work.inputs[count:]
    batch = matrices[0].shape[:-2]
    if any(x.shape[:-2] != batch or not x.size for x in matrices):
        return False
    for index in np.ndindex(batch):
        outputs = [out[(*index, ...)] if out.size else out for out in work.outputs]
        own = [
            x if isinstance(x, Number) else xp.broadcast_to(x, batch)[(*index, ...)]
            for x in tolerances
        ]
        tiler.run(work._replace(outputs=outputs, inputs=[*(x[index] for x in matrices), *own]))
    return True


def _least_squares(tiler: Tiler, work: Work, step: int) -> None:
    backend, (solution, residuals, _, _, a, b) = tiler.backend, work.arrays
    xp, dtype, width = backend.xp, solution.dtype, a.shape[1]
    spans = list(_blocks(len(a), a.shape[1], step))
    short, right = (xp.empty(((len(spans) + 1) * width, x.shape[1]), dtype) for x in (a, b))
    short[:width], right[:width] = a[:width], b[:width]
    beyond = xp.zeros(b.shape[1], dtypes.float64)  # What no solution can reach.
    for rows, own in spans:
        q, short[own] = qr(backend, a[rows].astype(dtype, copy=False), mode="reduced")
        wanted = b[rows].astype(dtype, copy=False)
        right[own] = q.T.conj() @ wanted
        beyond += (xp.abs(wanted - q @ right[own]) ** 2).sum(0, dtype=dtypes.float64)
    with scratch.room.shrunk_to(scratch.room.get() // 2):
        tiler.run(work._replace(inputs=[short, right]))
    store(backend, residuals, residuals + beyond)
