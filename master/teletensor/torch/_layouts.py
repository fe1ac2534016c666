"""teletensor's results are row-major, and PyTorch's often are not. This bridges the two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

import teletensor as tt
from teletensor._core.device import Device
from teletensor._core.dispatch import call
from teletensor.torch import _tensors
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape, contiguous_strides
from teletensor_protocol.ops import elementwise


class Result(NamedTuple):
    """What PyTorch expects an op to give, and where."""

    shape: Shape
    dtype: DType
    strides: Shape
    device: Device

    @staticmethod
    def like(tensor: torch.Tensor, device: Device) -> Result:
        return Result(tuple(tensor.shape), _tensors.as_dtype(tensor.dtype), tensor.stride(), device)

    @property
    def order(self) -> Shape:
        return memory_order(self.shape, self.strides)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """The dims from the outermost to the innermost. Those of size 1 keep their places."""
    long = [dim for dim, size in enumerate(shape) if size > 1]
    moved = iter(sorted(long, key=lambda dim: -strides[dim]))
    return tuple(next(moved) if size > 1 else dim for dim, size in enumerate(shape))


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def packed_strides(shape: Shape, strides: Shape) -> Shape:
    """With the dims in the same order, and no gaps."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    packed = contiguous_strides(tuple(shape[dim] for dim in order))
    return tuple(packed[place] for place in inverse(order))


def permuted(x: tt.Tensor, order: Shape) -> tt.Tensor:
    """`x` with as many dims as `order`, as broadcasting would add them, and then in that order."""
    if order == tuple(range(len(order))) or not x.ndim:
        return x
    return x[(None,) * (len(order) - x.ndim)].permute(order)


def without_repeats(x: tt.Tensor) -> tt.Tensor:
    """A view with size 1 wherever `x` has been expanded."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def conform(x: tt.Tensor, wanted: Result, *, copy: bool) -> tt.Tensor:
    """`x` with the wanted dtype and strides, as the whole of a storage. It may broadcast."""
    order, dense = wanted.order, _tensors.backing(x)
    layout = Layout(wanted.dtype, 0, wanted.shape, wanted.strides)
    if layout.span()[1] != layout.nbytes:  # It has gaps.
        blank = tt.empty_strided(wanted.shape, wanted.strides, dtype=wanted.dtype, device=x.device)
        return blank.copy_(x)
    fits = x.dtype == wanted.dtype and x.shape == wanted.shape and _tensors.is_whole(dense)
    if copy or not fits or not permuted(x, order).is_contiguous():
        attrs = {"shape": tuple(wanted.shape[dim] for dim in order), "dtype": wanted.dtype}
        dense = _tensors.backing(call(elementwise.copy, [permuted(x, order)], attrs)[0])
    return tt.Tensor._wrap(dense.restride(layout))


def overwrite(target: tt.Tensor, source: tt.Tensor) -> tt.Tensor:
    if _tensors.backing(target).layout.overlaps_itself():
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )
    order = memory_order(target.shape, target.stride())
    permuted(target, order).copy_(permuted(source, order))
    return target
