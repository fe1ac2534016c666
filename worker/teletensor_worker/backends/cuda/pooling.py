"""Two-dimensional pooling on the GPU. Each function is one launch and needs no scratch memory.

Arrays are (N, C, H, W). Inputs have any strides, and outputs are contiguous. The number of windows
is read from the pooled array's shape, so `ceil_mode` has no part here.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda import pooling_plan
from teletensor_worker.backends.cuda.kernel import Kernel
from teletensor_worker.backends.cuda.pooling_plan import Op, Operand, Pair, Window

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu


def max_forward(
    gpu: Gpu,
    x: Array,
    out: Array,
    indices: Array | None,
    *,
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
) -> None:
    _forward(gpu, Op.MAX, Window(kernel, stride, padding, dilation), x, None, out, indices)


def avg_forward(
    gpu: Gpu,
    x: Array,
    out: Array,
    *,
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    count_include_pad: bool,
) -> None:
    window = Window(kernel, stride, padding, count_padding=count_include_pad)
    _forward(gpu, Op.AVERAGE, window, x, None, out, None)


def stochastic_forward(
    gpu: Gpu,
    x: Array,
    uniform: Array,
    out: Array,
    indices: Array | None,
    *,
    kernel: Pair,
    stride: Pair,
) -> None:
    """Picks each window's first cell whose running sum reaches `uniform` times the window's sum.

    `uniform` is float32 or float64, and is first rounded to the type of the sums.
    """
    _forward(gpu, Op.STOCHASTIC, Window(kernel, stride), x, uniform, out, indices)


def stochastic_mean(gpu: Gpu, x: Array, out: Array, *, kernel: Pair, stride: Pair) -> None:
    """The expected value of `stochastic_forward`."""
    _forward(gpu, Op.STOCHASTIC_MEAN, Window(kernel, stride), x, None, out, None)


def max_backward(
    gpu: Gpu,
    grad: Array,
    indices: Array,
    out: Array,
    *,
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
) -> None:
    """Sends each gradient to its indexed cell, or nowhere if that is not a cell of its window."""
    _backward(gpu, Window(kernel, stride, padding, dilation), grad, indices, out)


def avg_backward(
    gpu: Gpu,
    grad: Array,
    out: Array,
    *,
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    count_include_pad: bool,
) -> None:
    window = Window(kernel, stride, padding, count_padding=count_include_pad)
    _backward(gpu, window, grad, None, out)


def _operand(array: Array | None) -> Operand | None:
    return None if array is None else Operand(array.strides, array.dtype)


def _forward(
    gpu: Gpu,
    op: Op,
    window: Window,
    x: Array,
    uniform: Array | None,
    out: Array,
    indices: Array | None,
) -> None:
    if out.size == 0:
        return
    operands = _operand(x), _operand(uniform)
    kernel, blocks, threads, args = pooling_plan.forward(
        op, indices is not None, x.shape, out.shape, window, *operands, gpu.multiprocessors
    )
    doubles = np.bool_(uniform is not None and uniform.dtype == np.float64)
    gpu.launch(kernel, blocks, threads, x, uniform, doubles, out, indices, *args)


def _backward(gpu: Gpu, window: Window, grad: Array, indices: Array | None, out: Array) -> None:
    if out.size == 0:
        return
    kernel, blocks, threads, args = pooling_plan.backward(
        out.shape, grad.shape, window, _operand(grad), _operand(indices)
    )
    gpu.launch(kernel, blocks, threads, grad, indices, out, *args)


def variants() -> Iterator[Kernel]:
    """Every kernel for windows that are not compiled in, and the same for one window that is."""
    dtypes = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
    ops = [(op, False) for op in Op] + [(Op.MAX, True), (Op.STOCHASTIC, True)]
    for dtype, size, images in itertools.product(dtypes, (3, 40), (1, 2**31)):
        window = Window((size, size), (2, 2))
        shape, pooled = (images, 1, 2 * size, 2 * size), (images, 1, size // 2 + 1, size // 2 + 1)
        operand = Operand((0, 0, 0, 0), dtype)
        for op, indices in ops:
            yield pooling_plan.forward(op, indices, shape, pooled, window, operand, None, 1).kernel
        for picks in (None, operand):
            yield pooling_plan.backward(shape, pooled, window, operand, picks).kernel
        dilated = window._replace(dilation=(2, 2))
        yield pooling_plan.backward(shape, (images, 1, 1, 1), dilated, operand, operand).kernel
