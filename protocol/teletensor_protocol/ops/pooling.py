"""Two-dimensional pooling over the last two dimensions of (N, C, H, W) or (C, H, W)."""

from typing import TypeAlias

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape, check_shape
from teletensor_protocol.ops.rules import require
from teletensor_protocol.ops.table import Family, Spec, row

Pair: TypeAlias = tuple[int, int]

_MAX_REACH = 2**31 - 1


def _pooled(
    x: Spec,
    kernel: Pair,
    stride: Pair,
    ceil_mode: bool,
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
) -> Spec:
    require(x.dtype, dtypes.FLOATING)
    check_shape(x.shape, x.dtype)
    if len(x.shape) not in (3, 4) or 0 in x.shape[-2:]:
        raise ValueError(f"expected (N, C, H, W) or (C, H, W) with H, W > 0, not {x.shape}")
    if min(*kernel, *stride, *dilation) < 1:
        raise ValueError(f"kernel {kernel}, stride {stride} and dilation {dilation} must be >= 1")
    sizes = []
    for size, k, s, p, d in zip(x.shape[-2:], kernel, stride, padding, dilation, strict=True):
        if not 0 <= p <= k // 2:
            raise ValueError(f"padding {padding} must be from 0 to half of the kernel {kernel}")
        if max(d * k, s) > _MAX_REACH:
            raise ValueError(f"a window and a stride may each span at most {_MAX_REACH} cells")
        slack = size + 2 * p - d * (k - 1) - 1
        count = (slack + (s - 1 if ceil_mode else 0)) // s + 1
        if (count - 1) * s >= size + p:
            count -= 1  # That window would lie wholly outside the input.
        if count < 1:
            raise ValueError(f"the kernel {kernel} does not fit planes of {x.shape[-2:]}")
        sizes.append(count)
    return Spec((*x.shape[:-2], *sizes), x.dtype)


def _require_shape(given: Spec, pooled: Spec, what: str) -> None:
    if given.shape != pooled.shape:
        raise ValueError(f"{what} must have the pooled shape {pooled.shape}, not {given.shape}")


def _with_indices(pooled: Spec, indices: bool) -> tuple[Spec, ...]:
    return (pooled, Spec(pooled.shape, dtypes.int64)) if indices else (pooled,)


@row(Family.POOLING)
def max_pool2d(
    x: Spec,
    *,
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    ceil_mode: bool,
    indices: bool,
) -> tuple[Spec, ...]:
    return _with_indices(_pooled(x, kernel, stride, ceil_mode, padding, dilation), indices)


@row(Family.POOLING)
def avg_pool2d(
    x: Spec, *, kernel: Pair, stride: Pair, padding: Pair, ceil_mode: bool, count_include_pad: bool
) -> Spec:
    return _pooled(x, kernel, stride, ceil_mode, padding)


@row(Family.POOLING)
def stochastic_pool2d(
    x: Spec, uniform: Spec, *, kernel: Pair, stride: Pair, ceil_mode: bool, indices: bool
) -> tuple[Spec, ...]:
    pooled = _pooled(x, kernel, stride, ceil_mode)
    require(uniform.dtype, dtypes.FLOATING, "uniform")
    _require_shape(uniform, pooled, "uniform")
    return _with_indices(pooled, indices)


@row(Family.POOLING)
def stochastic_mean2d(x: Spec, *, kernel: Pair, stride: Pair, ceil_mode: bool) -> Spec:
    """What `stochastic_pool2d` gives on average."""
    return _pooled(x, kernel, stride, ceil_mode)


@row(Family.POOLING)
def max_pool2d_backward(
    grad: Spec,
    indices: Spec,
    *,
    shape: Shape,
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    ceil_mode: bool,
) -> Spec:
    x = Spec(shape, grad.dtype)
    pooled = _pooled(x, kernel, stride, ceil_mode, padding, dilation)
    require(indices.dtype, (dtypes.int64,), "indices")
    _require_shape(grad, pooled, "grad")
    _require_shape(indices, pooled, "indices")
    return x


@row(Family.POOLING)
def avg_pool2d_backward(
    grad: Spec,
    *,
    shape: Shape,
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    ceil_mode: bool,
    count_include_pad: bool,
) -> Spec:
    x = Spec(shape, grad.dtype)
    _require_shape(grad, _pooled(x, kernel, stride, ceil_mode, padding), "grad")
    return x
