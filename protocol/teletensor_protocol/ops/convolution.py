"""Convolution of (N, C, *sizes) with weights (K, C / groups, *kernel), in 1 to 3 dimensions.

Operands always have their dimensions in that order, whatever their strides. With `channels_last`
a result has its second dimension moved to the end, which is how tensor cores want to write it.
`tf32` lets a GPU round float32 operands to 10 bits of mantissa.
"""

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape, check_shape
from teletensor_protocol.ops.rules import require
from teletensor_protocol.ops.table import Family, Spec, row

_MAX_REACH = 2**31 - 1


def convolved_shape(
    x: Shape, weight: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Shape:
    if not 3 <= len(x) == len(weight) <= 5:
        raise ValueError("the input and the weight must both have 3, 4 or 5 dimensions")
    for name, sizes, least in [
        ("stride", stride, 1),
        ("padding", padding, 0),
        ("dilation", dilation, 1),
    ]:
        if len(sizes) != len(x) - 2:
            raise ValueError(f"{name} must have {len(x) - 2} sizes, not {sizes}")
        if not least <= min(sizes) <= max(sizes) <= _MAX_REACH:
            raise ValueError(f"{name} must be from {least} to {_MAX_REACH}, not {sizes}")
    if groups < 1 or weight[0] % groups:
        raise ValueError(f"{weight[0]} filters cannot be split into {groups} groups")
    if x[1] != weight[1] * groups:
        raise ValueError(f"the weight expects {weight[1] * groups} channels, not {x[1]}")
    steps = zip(x[2:], weight[2:], stride, padding, dilation, strict=True)
    counts = [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in steps]
    if min(counts) < 1 or 0 in weight[2:]:
        raise ValueError(f"the kernel {weight[2:]} does not fit the padded input {x[2:]}")
    return (x[0], weight[0], *counts)


def _result(a: Spec, b: Spec, shape: Shape, channels_last: bool) -> Spec:
    require(a.dtype, dtypes.NUMERIC)
    if a.dtype != b.dtype:
        raise TypeError(f"the operands must have one dtype, not {a.dtype} and {b.dtype}")
    return Spec((shape[0], *shape[2:], shape[1]) if channels_last else shape, a.dtype)


def _require_gradient(grad: Spec, shape: Shape) -> None:
    if grad.shape != shape:
        raise ValueError(f"the gradient must have the result's shape {shape}, not {grad.shape}")


@row(Family.LAYER)
def convolution(
    x: Spec,
    weight: Spec,
    *,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
    channels_last: bool,
    tf32: bool,
) -> Spec:
    shape = convolved_shape(x.shape, weight.shape, stride, padding, dilation, groups)
    return _result(x, weight, shape, channels_last)


@row(Family.LAYER)
def convolution_backward_input(
    grad: Spec,
    weight: Spec,
    *,
    sizes: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
    channels_last: bool,
    tf32: bool,
) -> Spec:
    """Also the transposed convolution. `sizes` are those of the input, after its channels."""
    shape = (*grad.shape[:1], *(size * max(groups, 1) for size in weight.shape[1:2]), *sizes)
    check_shape(shape, grad.dtype)
    _require_gradient(grad, convolved_shape(shape, weight.shape, stride, padding, dilation, groups))
    return _result(grad, weight, shape, channels_last)


@row(Family.LAYER)
def convolution_backward_weight(
    grad: Spec,
    x: Spec,
    *,
    kernel: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
    channels_last: bool,
    tf32: bool,
) -> Spec:
    shape = (*grad.shape[1:2], *(size // max(groups, 1) for size in x.shape[1:2]), *kernel)
    check_shape(shape, grad.dtype)
    _require_gradient(grad, convolved_shape(x.shape, shape, stride, padding, dilation, groups))
    return _result(grad, x, shape, channels_last)
