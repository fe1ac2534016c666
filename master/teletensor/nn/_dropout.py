"""Dropout. Each call draws anew, from the default generator."""

from __future__ import annotations

import math

from teletensor._base.args import as_bool, as_float, public
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import widened
from teletensor._ops.random import rand
from teletensor.nn._activations import SELU_ALPHA, SELU_SCALE, placed
from teletensor.nn._spatial import has_batch
from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import require

__all__ = [
    "alpha_dropout",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "feature_alpha_dropout",
]


def _kept(x: Tensor, p: float, free: int) -> Tensor:
    """Only the first `free` dimensions draw, and the others share their fate."""
    return rand(x.shape[:free] + (1,) * (x.ndim - free), device=x.device) >= p


@widened
def _zeroed(x: Tensor, p: float, factor: float, free: int) -> Tensor:
    return x * _kept(x, p, free) * factor


@widened
def _floored(x: Tensor, p: float, floor: float, factor: float, free: int) -> Tensor:
    return (x.where(_kept(x, p, free), floor) - floor * p) * factor


def _drop(
    input: Tensor, p: float, training: bool, inplace: bool, free: int, *, alpha: bool = False
) -> Tensor:
    if not 0 <= (p := as_float(p, "p")) <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p}")
    if not as_bool(training, "training") or not p:
        return input
    require(input.dtype, dtypes.INEXACT)
    if not alpha or p == 1:
        return placed(input, _zeroed(input, p, 1 / (1 - p) if p < 1 else 0.0, free), inplace)
    floor = -SELU_ALPHA * SELU_SCALE
    factor = 1 / math.sqrt((1 - p) * (1 + p * floor**2))
    return placed(input, _floored(input, p, floor, factor, free), inplace)


@public
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p`, and scales the others up to keep the mean."""
    return _drop(input, p, training, inplace, input.ndim)


@public
def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of ([N,] C, L)."""
    return _drop(input, p, training, inplace, 1 + has_batch(input, 1))


@public
def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of (N, C, H, W)."""
    return _drop(input, p, training, inplace, 2)


@public
def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of ([N,] C, D, H, W)."""
    return _drop(input, p, training, inplace, 2 if input.ndim == 5 else 1)


@public
def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Dropout for `selu`: to its lowest value, and then back to a mean of 0 and a variance of 1."""
    return _drop(input, p, training, inplace, input.ndim, alpha=True)


@public
def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """`alpha_dropout` of whole channels."""
    return _drop(input, p, training, inplace, 2, alpha=True)
