"""Ranking. NaN ranks above infinity, and among equal values the lowest index comes first."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from teletensor._args import as_bool, as_dim, as_int, public
from teletensor._dispatch import call, deliver
from teletensor_protocol.ops import order

if TYPE_CHECKING:
    from teletensor._tensor import Tensor

__all__ = ["topk"]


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


class Methods:
    __slots__ = ()

    topk = topk
