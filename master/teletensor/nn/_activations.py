"""Activations. Each is one fused kernel, which works in float32 or wider and rounds once."""

from __future__ import annotations

import math
from typing import Literal

from numpy.typing import DTypeLike

from teletensor._base.args import as_bool, as_dim, as_float, public
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import in_place_form, overwrite, widened
from teletensor._ops.special import erf
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import Number

__all__ = [
    "celu",
    "celu_",
    "elu",
    "elu_",
    "gelu",
    "glu",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hardtanh_",
    "leaky_relu",
    "leaky_relu_",
    "log_softmax",
    "logsigmoid",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "relu_",
    "rrelu",
    "rrelu_",
    "selu",
    "selu_",
    "silu",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanhshrink",
    "threshold",
    "threshold_",
]

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def placed(input: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return overwrite(input, result) if as_bool(inplace, "inplace") else result


@public
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`maximum(input, 0)`."""
    return input.relu_() if as_bool(inplace, "inplace") else input.relu()


@public
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`clamp`. Integers stay integers."""
    if min_val > max_val:
        raise ValueError(f"min_val {min_val} is above max_val {max_val}")
    bounds = (min_val, max_val) if input.is_floating_point() else (int(min_val), int(max_val))
    return input.clamp_(*bounds) if as_bool(inplace, "inplace") else input.clamp(*bounds)


@public
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`clamp(input, 0, 6)`."""
    return hardtanh(input, 0, 6, inplace)


@public
def threshold(input: Tensor, threshold: float, value: Number, inplace: bool = False) -> Tensor:
    """`value` wherever `input` is not above `threshold`."""
    return placed(input, input.masked_fill(input <= threshold, value), inplace)


@widened
def _elu(x: Tensor, scale: float, alpha: float, input_scale: float) -> Tensor:
    return scale * x.where(x > 0, alpha * (x * input_scale).expm1())


@public
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` above 0, and else `alpha * (exp(input) - 1)`."""
    return placed(input, _elu(input, 1, as_float(alpha, "alpha"), 1), inplace)


@public
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` above 0, and else `alpha * (exp(input / alpha) - 1)`."""
    if not (alpha := as_float(alpha, "alpha")):
        raise ValueError("alpha cannot be 0")
    return placed(input, _elu(input, 1, alpha, 1 / alpha), inplace)


@public
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    return placed(input, _elu(input, SELU_SCALE, SELU_ALPHA, 1), inplace)


@widened
def _leaky(x: Tensor, slope: Tensor | float) -> Tensor:
    return x.where(x > 0, x * slope)


@public
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input` above 0, and else `negative_slope * input`."""
    return placed(input, _leaky(input, as_float(negative_slope, "negative_slope")), inplace)


@public
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu`, with one slope or one for each channel."""
    if weight.shape not in ((), (1,), input.shape[1:2]):
        raise ValueError("the weight must have one element, or one for each channel")
    return _leaky(
        input, weight.reshape(weight.shape + (1,) * (input.ndim - 2) if input.ndim else ())
    )


@public
def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """`leaky_relu`, with slopes drawn from [`lower`, `upper`), or outside training their mean."""
    if not as_bool(training, "training"):
        return leaky_relu(input, (lower + upper) / 2, inplace)
    return placed(
        input, _leaky(input, input.new_empty(input.shape).uniform_(lower, upper)), inplace
    )


@widened
def _gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))
    return x * 0.5 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())


@public
def gelu(input: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`input` times the normal distribution's share below it, or an approximation by `tanh`."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return _gelu(input, approximate)


@widened
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = x * beta
    # Above 40, not even a double tells the two apart.
    return x.where(scaled > min(threshold, 40), scaled.exp().log1p() / beta)


@public
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`, or `input` where `beta * input` is above `threshold`."""
    return _softplus(input, as_float(beta, "beta"), as_float(threshold, "threshold"))


@widened
def _shrink(x: Tensor, lambd: float, soft: bool) -> Tensor:
    return (x - x.sign() * lambd if soft else x).masked_fill(x.abs() <= lambd, 0)


@public
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """0 wherever `input` is within `lambd` of it."""
    return _shrink(input, as_float(lambd, "lambd"), False)


@public
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Each element, moved towards 0 by at most `lambd`."""
    if (lambd := as_float(lambd, "lambd")) < 0:
        raise ValueError(f"lambd cannot be negative, as {lambd} is")
    return _shrink(input, lambd, True)


@widened
def _gated(x: Tensor, dim: int) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


@public
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the `sigmoid` of the second."""
    if not input.ndim or input.shape[as_dim(dim, input.ndim)] % 2:
        raise ValueError(f"dim {dim} must have an even size")
    return _gated(input, dim)


@widened
def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@public
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    return placed(input, _silu(input), inplace)


@widened
def _mish(x: Tensor) -> Tensor:
    return x * x.exp().log1p().tanh()


@public
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * tanh(softplus(input))`."""
    return placed(input, _mish(input), inplace)


@widened
def _hardsigmoid(x: Tensor) -> Tensor:
    return (x + 3).clamp(0, 6) / 6


@public
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`clamp(input / 6 + 0.5, 0, 1)`."""
    return placed(input, _hardsigmoid(input), inplace)


@widened
def _hardswish(x: Tensor) -> Tensor:
    return x * ((x + 3).clamp(0, 6) / 6)


@public
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * hardsigmoid(input)`."""
    return placed(input, _hardswish(input), inplace)


@widened
def _logsigmoid(x: Tensor) -> Tensor:
    return x.clamp_max(0) - (-x.abs()).exp().log1p()


@public
def logsigmoid(input: Tensor) -> Tensor:
    """The logarithm of `sigmoid`, which stays finite where that would round to zero."""
    return _logsigmoid(input)


@widened
def _softsign(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


@public
def softsign(input: Tensor) -> Tensor:
    """`input / (1 + abs(input))`."""
    return _softsign(input)


@widened
def _tanhshrink(x: Tensor) -> Tensor:
    return x - x.tanh()


@public
def tanhshrink(input: Tensor) -> Tensor:
    """`input - tanh(input)`."""
    return _tanhshrink(input)


def _softmax_dim(input: Tensor, dim: int | None) -> int:
    """PyTorch's old guess, for calls that name none."""
    return int(input.ndim not in (0, 1, 3)) if dim is None else dim


@public
def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DTypeLike | None = None
) -> Tensor:
    """`tt.softmax`."""
    return input.softmax(_softmax_dim(input, dim), dtype)


@public
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DTypeLike | None = None
) -> Tensor:
    """`tt.log_softmax`."""
    return input.log_softmax(_softmax_dim(input, dim), dtype)


@public
def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DTypeLike | None = None
) -> Tensor:
    """`softmax` of `-input`."""
    return (-input).softmax(_softmax_dim(input, dim), dtype)


@public
def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """`softmax` of `logits` plus Gumbel noise, over `tau`; with `hard`, its winner as a one-hot."""
    noise = logits.new_empty(logits.shape, dtype=dtypes.float64).exponential_().log()
    soft = ((logits - noise) / tau).softmax(dim).to(logits.dtype)
    return soft.new_zeros(soft.shape).scatter_(dim, soft.argmax(dim, True), 1) if hard else soft


celu_ = in_place_form(celu)
elu_ = in_place_form(elu)
hardtanh_ = in_place_form(hardtanh)
leaky_relu_ = in_place_form(leaky_relu)
relu_ = in_place_form(relu)
rrelu_ = in_place_form(rrelu)
selu_ = in_place_form(selu)
threshold_ = in_place_form(threshold)
