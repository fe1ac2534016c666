"""Norms, histograms and other summaries."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeAlias

from numpy.typing import DTypeLike

from teletensor._base.args import Dims, as_dim, as_dims, as_float, as_int, public
from teletensor._core.composite import composite
from teletensor._core.dispatch import Value, call, deliver
from teletensor._ops import lapack
from teletensor._ops.composites import wide
from teletensor._ops.ranges import scaled_norm
from teletensor._ops.reduction import reduce, result_dtype
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import histogram, reduction
from teletensor_protocol.ops.rules import require

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

__all__ = ["bincount", "dist", "histc", "logsumexp", "norm", "normalize", "renorm", "trace"]

Order: TypeAlias = float | Literal["fro", "nuc"] | None

_RENORM_MARGIN = 1e-7  # PyTorch's.


@public
def norm(
    input: Tensor,
    p: Order = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    out: Tensor | None = None,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The `p`-norm of the elements along `dim`, which overflows or underflows only if it must.

    `p` is any number or ±inf; 0 counts the elements that are not zero, and "fro" is 2. "nuc" sums
    the singular values of the matrices in two dims.
    """
    real = dtypes.real_part(result_dtype(input, dtype))
    if p == "nuc":
        return deliver([_nuclear_norm(input, dim, keepdim).to(real)], out)[0]
    order = 2.0 if p in ("fro", None) else as_float(p, "p")
    return deliver(reduce(reduction.norm, input, dim, keepdim, dtype=real, p=order), out)[0]


def _nuclear_norm(input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    dims = as_dims(dim, input.ndim)
    if len(dims) != 2:
        raise ValueError(f"the nuclear norm takes 2 dims, not {len(dims)}")
    matrices = input.permute(*(each for each in range(input.ndim) if each not in dims), *dims)
    total = lapack.svdvals(matrices.to(dtypes.widen_half(input.dtype))).sum(-1)
    return total.unsqueeze(dims[0]).unsqueeze(dims[1]) if keepdim else total


@public
def dist(input: Tensor, other: Value, p: float = 2) -> Tensor:
    """The `p`-norm of `input - other`."""
    return norm(input - other, as_float(p, "p"))


@composite
def _normalize(input: Tensor, p: float, dims: Shape, eps: float) -> Tensor:
    require(input.dtype, dtypes.INEXACT)
    norms, factor = scaled_norm(x := wide(input), p, dims)
    return (x / norms.maximum(eps * factor)).mul_(factor).to(input.dtype)


@public
def normalize(
    input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """`input` over its `p`-norm along `dim`, or over `eps` if that is greater. Zeros stay zeros."""
    dims = as_dims(dim, len(input._data.layout.shape))
    return deliver([_normalize(input, as_float(p, "p"), dims, as_float(eps, "eps"))], out)[0]


@composite
def _limited(input: Tensor, p: float, dims: Shape, maxnorm: float) -> Tensor:
    norms, factor = scaled_norm(x := wide(input), p, dims)
    limit = maxnorm * factor
    is_long = norms > limit
    shares = x / (norms + _RENORM_MARGIN * factor).where(is_long, 1.0)
    return shares.mul_(norms.new_ones(norms.shape).masked_fill(is_long, limit)).to(input.dtype)


def _renormed(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    rank = len(input._data.layout.shape)
    if rank < 2:
        raise ValueError(f"the input must have at least 2 dimensions, not {rank}")
    dim, maxnorm = as_dim(dim, rank), as_float(maxnorm, "maxnorm")
    if not (as_float(p, "p") > 0 and maxnorm >= 0):
        raise ValueError(f"p must be positive and maxnorm not negative, not {p} and {maxnorm}")
    require(input.dtype, dtypes.INEXACT)
    dims = tuple(each for each in range(rank) if each != dim)
    return _limited(input, as_float(p, "p"), dims, maxnorm)


@public
def renorm(
    input: Tensor, p: float, dim: int, maxnorm: float, *, out: Tensor | None = None
) -> Tensor:
    """Scales down each slice along `dim` whose `p`-norm is above `maxnorm`, to have that norm."""
    return deliver([_renormed(input, p, dim, maxnorm)], out)[0]


@public
def logsumexp(
    input: Tensor, dim: Dims, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`log(sum(exp(input)))`, with no overflow. It is -inf for an empty slice or one of -inf."""
    return deliver(reduce(reduction.logsumexp, input, dim, keepdim), out)[0]


@public
def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal, with the dtypes of `sum`."""
    if (rank := len(input._data.layout.shape)) != 2:
        raise ValueError(f"the input must be a matrix, not of rank {rank}")
    return input.diagonal().sum()


@public
def bincount(input: Tensor, weights: Value | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, ... occurs in a vector of integers. It waits for the greatest.

    With `weights`, their sum instead: float32 if they are, and otherwise float64.
    """
    inputs = [input] if weights is None else [input, weights]
    return call(histogram.bincount, inputs, {"minlength": as_int(minlength, "minlength")})[0]


@public
def histc(
    input: Tensor, bins: int = 100, min: float = 0, max: float = 0, *, out: Tensor | None = None
) -> Tensor:
    """How many elements lie in each of `bins` equal bins from `min` to `max`, in their own dtype.

    Others, and NaN, are not counted. If `min` equals `max`, the bins span the data.
    """
    attrs = {
        "bins": as_int(bins, "bins"),
        "low": as_float(min, "min"),
        "high": as_float(max, "max"),
    }
    return deliver(call(histogram.histc, [input], attrs), out)[0]


class Methods:
    __slots__ = ()

    bincount = bincount
    dist = dist
    histc = histc
    logsumexp = logsumexp
    norm = norm
    normalize = normalize
    renorm = renorm
    trace = trace

    @public
    def renorm_(self: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
        """`renorm`, in place."""
        return self.copy_(_renormed(self, p, dim, maxnorm))
