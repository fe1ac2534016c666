"""Ranking. NaN ranks above infinity, and among equal values the lowest index comes first."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from teletensor._base import host
from teletensor._base.args import as_bool, as_dim, as_int, public
from teletensor._core.dispatch import Value, call, deliver
from teletensor._ops.creation import full
from teletensor._ops.indexing import with_dim
from teletensor._sharded.argsort import in_little_room
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import order

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

__all__ = ["argsort", "searchsorted", "sort", "topk"]


class Selection(NamedTuple):
    """Elements, and their int64 indices along the dimension that they were picked from."""

    values: Tensor
    indices: Tensor


@public
def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> Selection:
    """The `k` largest or smallest elements along `dim`, best first whatever `sorted` says.

    NaN ranks above infinity and the two zeros tie. Among equal values the lowest index wins.
    """
    rank = len(input._data.layout.shape)
    as_bool(sorted, "sorted")
    attrs = {"k": as_int(k, "k"), "dim": as_dim(dim, rank), "largest": as_bool(largest, "largest")}
    results = call(order.topk, [input if rank else input.reshape(1)], attrs)
    return Selection(*deliver(results if rank else [each.squeeze() for each in results], out))


@public
def sort(
    input: Tensor,
    dim: int = -1,
    descending: bool = False,
    stable: bool = False,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> Selection:
    """The elements in order along `dim`. Equal ones keep their order, whatever `stable` says."""
    lifted, dim = with_dim(input, dim)
    as_bool(stable, "stable")
    return topk(input, lifted.shape[dim], dim, as_bool(descending, "descending"), out=out)


@public
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The indices that `sort` gives."""
    if input.sharded_dim is not None and input.dtype in dtypes.REAL:
        as_bool(stable, "stable")
        at, backwards = as_dim(dim, input.ndim), as_bool(descending, "descending")
        if (indices := in_little_room(input, at, backwards)) is not None:
            return indices
    return sort(input, dim, descending, stable).indices


@public
def searchsorted(
    sorted_sequence: Tensor,
    input: Value,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Literal["left", "right"] | None = None,
    out: Tensor | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each element of `input` would go in a sorted vector: before its equals, or after.

    A sequence of higher rank is searched along its last dimension, row by row. `sorter` holds the
    indices that sort it, if it is not in order itself.
    """
    dtype, _, shape, _ = sorted_sequence._data.layout
    if side not in (None, "left", "right") or (as_bool(right, "right") and side == "left"):
        raise ValueError(f"side must be 'left' or 'right' and agree with right, not {side!r}")
    if sorter is not None:
        if sorter._data.layout.shape != shape:
            raise ValueError(f"the sorter must have shape {shape}, not {sorter.shape}")
        sorted_sequence = sorted_sequence.gather(-1, sorter)
    if isinstance(input, Number | np.generic):
        number = host.as_number(input)
        own = dtypes.promote_number(dtype, dtypes.KINDS[host.as_scalar(number).dtype])
        narrow = own in dtypes.INTEGER and own != dtypes.uint64  # The number may not fit it.
        input = full(
            (), number, dtype=dtypes.int64 if narrow else own, device=sorted_sequence.device
        )
    attrs = {"right": bool(right) or side == "right"}
    found = call(order.searchsorted, [sorted_sequence, input], attrs)[0]
    return deliver([found.int() if as_bool(out_int32, "out_int32") else found], out)[0]


class Methods:
    __slots__ = ()

    argsort = argsort
    sort = sort
    topk = topk
