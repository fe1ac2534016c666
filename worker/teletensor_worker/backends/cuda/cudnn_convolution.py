"""The three passes of a convolution on cuDNN, with x, weight and y all packed in one order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape, contiguous_strides
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda import cudnn
from teletensor_worker.backends.cuda.kernel import VECTOR_BYTES
from teletensor_worker.backends.layers import Geometry

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

Written: TypeAlias = Literal["x", "weight", "y"]


def _packed(dtype: DType, shape: Shape, channels_last: bool) -> Layout:
    if not channels_last:
        return Layout.contiguous(dtype, shape)
    first, *spatial, channel = contiguous_strides((shape[0], *shape[2:], shape[1]))
    return Layout(dtype, 0, shape, (first, channel, *spatial))


def _describe(
    written: Written, geometry: Geometry, graph: cudnn.Graph, inputs: list[cudnn.GraphTensor]
) -> list[cudnn.GraphTensor]:
    options = {name: getattr(geometry, name) for name in ("stride", "padding", "dilation")}
    if written == "weight":
        return [graph.conv_wgrad(loss=inputs[0], image=inputs[1], **options)]
    return [(graph.conv_fprop if written == "y" else graph.conv_dgrad)(*inputs, **options)]


class Pass:
    """Takes a row's two inputs and its output. Those that are not packed go through copies."""

    def __init__(self, gpu: Gpu, plan: cudnn.Plan, layouts: Sequence[Layout]) -> None:
        self._gpu, self._plan, self._layouts = gpu, plan, layouts
        self._is_packed = [_packing_test(gpu, layout) for layout in layouts]
        self.most_scratch = plan.workspace_bytes + sum(layout.nbytes for layout in layouts)

    def scratch(self, arrays: Sequence[Array]) -> int:
        """In bytes."""
        copied = (x for x, test in zip(arrays, self._is_packed, strict=True) if not test(x))
        return self._plan.workspace_bytes + sum(int(x.nbytes) for x in copied)

    def __call__(self, arrays: Sequence[Array]) -> None:
        packed = list(arrays)
        for at, array in enumerate(arrays):
            if not self._is_packed[at](array):
                packed[at] = _scratch(self._gpu, self._layouts[at])
                if at < 2:
                    packed[at][...] = array
        self._plan(map(self._gpu.address, packed))
        if packed[2] is not arrays[2]:
            arrays[2][...] = packed[2]


@functools.lru_cache(cudnn.CACHED_PLANS)
def prepare(
    gpu: Gpu,
    written: Written,
    dtype: DType,
    shapes: tuple[Shape, ...],
    geometry: Geometry,
    channels_last: bool,
    tf32: bool,
) -> Pass | None:
    """For operands of these `shapes`, if cuDNN has a way."""
    # The frontend gives cuDNN its scaling factors as floats, which in float64 it reads as doubles.
    if dtypes.widen_half(dtype) != dtypes.float32 or not (library := cudnn.library(gpu)):
        return None
    layouts = [_packed(dtype, shape, channels_last) for shape in shapes]
    described = layouts
    if len(shapes[0]) == 3:  # cuDNN takes a line as a plane of one row.
        described = [_packed(dtype, (n, c, 1, size), channels_last) for n, c, size in shapes]
        stride, padding, dilation, groups = geometry
        geometry = Geometry((1, *stride), (0, *padding), (1, *dilation), groups)
    describe = functools.partial(_describe, written, geometry)
    exact = dtype == dtypes.float32 and not tf32
    plan = library.plan(described[:2], described[2:], describe, tensor_cores=not exact)
    return None if plan is None else Pass(gpu, plan, layouts)


def _scratch(gpu: Gpu, layout: Layout) -> Array:
    block = gpu.empty(math.prod(layout.shape), layout.dtype)
    steps = tuple(stride * layout.dtype.itemsize for stride in layout.strides)
    return type(block)(layout.shape, layout.dtype, block.data, steps)  # type: ignore[arg-type]


def _packing_test(gpu: Gpu, layout: Layout) -> Callable[[Array], bool]:
    steps = [stride * layout.dtype.itemsize for stride in layout.strides]
    dims = [dim for dim, size in enumerate(layout.shape) if size > 1]

    def is_packed(array: Array) -> bool:
        strides = array.strides
        aligned = not gpu.address(array) % VECTOR_BYTES
        return aligned and all(strides[dim] == steps[dim] for dim in dims)

    return is_packed
