"""Linear layers, and tables of vectors."""

from __future__ import annotations

from typing import Literal

from teletensor._base.args import as_bool, as_int, public
from teletensor._core.dispatch import call
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import wide
from teletensor._ops.contraction import einsum
from teletensor._ops.creation import arange
from teletensor._ops.linalg import is_one_op
from teletensor._ops.order import searchsorted
from teletensor._ops.views import position
from teletensor_protocol import dtypes
from teletensor_protocol.ops.linalg import affine
from teletensor_protocol.ops.rules import require

__all__ = ["bilinear", "embedding", "embedding_bag", "linear", "one_hot"]

_PLAIN = {"alpha": 1.0, "activation": "none", "tf32": False}


@public
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    matrix = weight.t()
    if bias is None:
        return input @ matrix
    if bias.shape == matrix.shape[1:] and is_one_op(bias, input, matrix):
        return call(affine, [input, matrix, bias], _PLAIN)[0]
    return input @ matrix + bias


@public
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]`, for each k."""
    if weight.shape[1:] != input1.shape[-1:] + input2.shape[-1:]:
        raise ValueError("the weight must be (results, features of input1, features of input2)")
    result = einsum("...i,kij,...j->...k", input1, weight, input2)
    return result if bias is None else result + bias


@public
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """int64 vectors with a 1 at each index. Without `num_classes` it waits for the greatest."""
    require(tensor._data.layout.dtype, dtypes.INTEGER)
    count = int(tensor.amax()) + 1 if as_int(num_classes, "num_classes") == -1 else num_classes
    return tensor.new_zeros(*tensor.shape, count, dtype=dtypes.int64).scatter_(
        -1, tensor.unsqueeze(-1), 1
    )


def _rows(weight: Tensor, indices: Tensor, max_norm: float | None, norm_type: float) -> Tensor:
    if weight.ndim != 2:
        raise ValueError("the weight must be a matrix")
    flat = indices.reshape(-1)
    rows = weight.index_select(0, flat)
    if max_norm is not None and rows.numel():
        weight.index_copy_(0, flat, rows.renorm_(norm_type, 0, max_norm))
    return rows


@public
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at `input`. Those longer than `max_norm` are first shrunk in place.

    The other options concern gradients, and have no effect.
    """
    if padding_idx is not None:
        position(padding_idx, len(weight), 0)
    return _rows(weight, input, max_norm, norm_type).reshape(*input.shape, weight.shape[1])


@public
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: Literal["sum", "mean", "max"] = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Reduces the `embedding` of each row of a matrix, or of each run from one offset to the next.

    `padding_idx` counts for nothing, and an empty bag gives zeros.
    """
    if mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
        raise ValueError("mode must be 'sum', or without per_sample_weights 'mean' or 'max'")
    if input.ndim != 1 + (offsets is None):
        raise ValueError("expected a matrix of indices, or a vector and offsets")
    rows, places = (
        wide(_rows(weight, input, max_norm, norm_type)),
        arange(input.numel(), device=input.device),
    )
    if offsets is None:
        count, bags = len(input), places // max(input.shape[1], 1)
    else:
        count = len(offsets) - as_bool(include_last_offset, "include_last_offset")
        bags = searchsorted(offsets, places, right=True) - 1
    if padding_idx is not None:  # It goes to a spare bag, with whatever follows the last offset.
        bags = bags.masked_fill(input.reshape(-1) == position(padding_idx, len(weight), 0), count)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(input.shape).reshape(-1, 1)
    totals = rows.new_zeros(count + 1, rows.shape[1])
    totals = totals.index_reduce(
        0, bags, rows, "amax" if mode == "max" else mode, include_self=False
    )
    return totals[:count].to(weight.dtype)
