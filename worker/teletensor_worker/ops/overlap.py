"""An op in place whose input overlaps its target acts as if that input were copied first.

Where there is no room for the copy, an elementwise op goes in blocks, forwards or backwards, if in
that order no block reads what an earlier one wrote. That covers `x[1:] += x[:-1]` and its kin.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import Block, blocks
from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import Family
from teletensor_worker.backends.base import Array
from teletensor_worker.errors import NoRoomError
from teletensor_worker.ops import scratch
from teletensor_worker.ops.elementwise import DIVISIONS
from teletensor_worker.ops.needs import Work
from teletensor_worker.ops.registry import Kernel
from teletensor_worker.ops.tiling import Tiler


def run_overlapping(tiler: Tiler, work: Work, kernel: Kernel, clashing: Sequence[int]) -> None:
    """`clashing` has the positions of the inputs that overlap."""
    (out,), inputs, room = work.outputs, list(work.inputs), scratch.room.get()
    nbytes = sum(cast(Array, inputs[at]).nbytes for at in clashing)
    if nbytes > room // 2 and _run_in_blocks(tiler, work, clashing):
        return
    scratch.room.claim(nbytes)
    try:
        copies = _with_copies(inputs, clashing)
    except MemoryError:  # Nothing has been written, which only a refusal can say.
        raise NoRoomError(f"out of memory: wanted {nbytes} bytes of scratch memory") from None
    kernel.run([out], copies)


def _with_copies(inputs: Sequence[Array | Number], clashing: Sequence[int]) -> list[Array | Number]:
    return [cast(Array, x).copy() if at in clashing else x for at, x in enumerate(inputs)]


def _run_in_blocks(tiler: Tiler, work: Work, clashing: Sequence[int]) -> bool:
    xp, (out,) = tiler.backend.xp, work.outputs
    may_refuse = work.op in DIVISIONS and out.dtype in dtypes.INTEGER  # Half way through.
    if work.op.family is not Family.ELEMENTWISE or may_refuse:
        return False
    order = sorted(range(out.ndim), key=lambda dim: -abs(out.strides[dim]))
    inputs = [
        x if isinstance(x, Number) else xp.broadcast_to(x, out.shape).transpose(order)
        for x in work.inputs
    ]
    out, overlapping = out.transpose(order), [cast(Array, inputs[at]) for at in clashing]
    with scratch.room.shrunk_to(scratch.room.get() // 2):
        forwards = list(blocks(out.shape, scratch.fitting()))
        safe = [each for each in (forwards, forwards[::-1]) if _is_safe(out, overlapping, each)]
        for block in safe[0] if safe else ():
            own = [x if isinstance(x, Number) else x[block] for x in inputs]
            attrs = {**work.attrs, "shape": out[block].shape} if work.attrs else work.attrs
            tiler.run(Work(work.op, [out[block]], _with_copies(own, clashing), attrs))
    return bool(safe)


def _is_safe(out: Array, inputs: Sequence[Array], order: Sequence[Block]) -> bool:
    low, high = _reach(out[order[0]])
    for block in order[1:]:
        if any(start < high and low < stop for start, stop in (_reach(x[block]) for x in inputs)):
            return False
        start, stop = _reach(out[block])
        low, high = min(low, start), max(high, stop)
    return True


def _reach(x: Array) -> tuple[int, int]:
    """The addresses from which and up to which its bytes lie."""
    first = x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr
    spans = [(size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True)]
    return (
        first + sum(span for span in spans if span < 0),
        first + sum(span for span in spans if span > 0) + x.dtype.itemsize,
    )
