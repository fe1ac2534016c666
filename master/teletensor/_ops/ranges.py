"""Keeps the steps of a composite in range, by powers of two, which round nothing."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor


def shrinkage(size: Tensor) -> Tensor:
    """The power of 4 that brings a magnitude near 1. It and its reciprocal are normal numbers."""
    limit = 511 if size.dtype == dtypes.float64 else 63
    return 4.0 ** -(size.log2() * 0.5).floor().clamp(-limit, limit)


def shrinkage_along(x: Tensor, dims: Shape) -> Tensor:
    """`shrinkage` of each group's largest element, keeping `dims`. `x` is float32 or wider."""
    return shrinkage(x.norm(math.inf if x.numel() else 1, dims, keepdim=True))


def scaled_norm(x: Tensor, p: float, dims: Shape) -> tuple[Tensor, float]:
    """The norms of `x * factor`, which are finite if `x` is, and that factor. They keep `dims`."""
    count = math.prod(x.shape[dim] for dim in dims if x.ndim) * (1 + x.is_complex())
    growth = count ** (1 / max(p, 1)) if 0 < p < math.inf else 1
    factor = 0.5 ** math.ceil(math.log2(max(growth, 1 + (x.is_complex() and p != 0))))
    return (x if factor == 1 else x * factor).norm(p, dims, keepdim=True), factor


def padded_root(root: Tensor, eps: float) -> Tensor:
    """`sqrt(root ** 2 + eps)`."""
    return root.hypot(eps**0.5) if eps >= 0 else (root * root + eps).sqrt()
