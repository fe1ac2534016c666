"""Makes prepared launches of an op that is written on arrays, by running it once on stand-ins.

The op must decide everything from shapes, strides and alignment, and do nothing but take scratch
and launch kernels. A call is then its launches alone, with scratch taken in one piece.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np
import numpy.typing as npt

from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda.chain import EMPTY, ZEROS, chain
from teletensor_worker.backends.cuda.kernel import ADDRESS, Kernel
from teletensor_worker.backends.cuda.kernel import Launch as Launches
from teletensor_worker.backends.cuda.space import ceil_div

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Argument, Gpu, Launch

MAX_SCRATCH_BYTES = 60 << 20

# It takes one output or two, and then its input.
OpOnArrays: TypeAlias = (
    Callable[["Gpu", Array, Array], None] | Callable[["Gpu", Array, Array, Array], None]
)

_ALIGNMENT = 256


@dataclass(frozen=True)
class _StandIn:
    slot: int
    start: int  # In bytes, from the address in its slot.
    lead: int  # That address, as far as alignment tells.
    dtype: DType
    shape: Shape
    strides: Shape  # In bytes.

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, rest: slice) -> _StandIn:
        """Only `vector[start:]`."""
        start = self.start + rest.start * self.itemsize
        return replace(self, start=start, shape=(self.size - rest.start,))


class _Stage:
    """As much of a `Gpu` as such an op uses."""

    def __init__(self, gpu: Gpu) -> None:
        self.multiprocessors, self.max_shared_bytes = gpu.multiprocessors, gpu.max_shared_bytes
        self.steps: list[tuple[Launch, list[tuple[int, int]]]] = []
        self.scratch_bytes = {EMPTY: 0, ZEROS: 0}
        self._gpu = gpu

    def empty(self, count: int, dtype: npt.DTypeLike, slot: int = EMPTY) -> _StandIn:
        dtype, start = np.dtype(dtype), self.scratch_bytes[slot]
        self.scratch_bytes[slot] += ceil_div(count * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
        return _StandIn(slot, start, 0, dtype, (count,), (dtype.itemsize,))

    def zeros(self, count: int, dtype: npt.DTypeLike) -> _StandIn:
        return self.empty(count, dtype, ZEROS)

    def address(self, array: _StandIn) -> int:
        return array.lead + array.start

    def launch(
        self, kernel: Kernel, blocks: int, threads: int, *args: Argument, shared_bytes: int = 0
    ) -> None:
        late = (ADDRESS if isinstance(arg, _StandIn) else arg for arg in args)
        launch = self._gpu.prepare(kernel, blocks, threads, *late, shared_bytes=shared_bytes)
        self.steps.append((launch, [(x.slot, x.start) for x in args if isinstance(x, _StandIn)]))


def rehearse(gpu: Gpu, op: OpOnArrays, *operands: Layout) -> Launches | None:
    """`op(gpu, *arrays)` as a function of the arrays' addresses. None if it takes much scratch."""
    stage = _Stage(gpu)
    stand_ins = (
        _StandIn(slot, 0, x.start, x.dtype, x.shape, tuple(n * x.dtype.itemsize for n in x.strides))
        for slot, x in enumerate(operands)
    )
    op(cast("Gpu", stage), *(cast(Array, each) for each in stand_ins))
    steps, (empty_bytes, zero_bytes) = stage.steps, stage.scratch_bytes.values()
    if empty_bytes + zero_bytes > MAX_SCRATCH_BYTES:
        return None
    return chain(gpu, steps, empty_bytes, zero_bytes)
