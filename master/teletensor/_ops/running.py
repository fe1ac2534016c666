"""Running extremes, running sums of exponentials, and the differences that undo a running sum."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teletensor._base.args import as_dim, as_int, public
from teletensor._core.dispatch import call, deliver
from teletensor._ops.indexing import cat, with_dim
from teletensor._ops.order import Selection
from teletensor_protocol import dtypes
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import running as rows

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

__all__ = ["cummax", "cummin", "diff", "logcumsumexp"]


def _along(op: Op, input: Tensor, dim: int) -> list[Tensor]:
    lifted, dim = with_dim(input, dim)
    results = call(op, [lifted], {"dim": dim})
    return results if lifted is input else [each.reshape(()) for each in results]


@public
def cummax(input: Tensor, dim: int, *, out: tuple[Tensor, Tensor] | None = None) -> Selection:
    """The greatest element so far along `dim`, and its index. NaN wins, then the latest."""
    return Selection(*deliver(_along(rows.cummax, input, dim), out))


@public
def cummin(input: Tensor, dim: int, *, out: tuple[Tensor, Tensor] | None = None) -> Selection:
    """The least element so far along `dim`, and its index. NaN wins, then the latest."""
    return Selection(*deliver(_along(rows.cummin, input, dim), out))


@public
def logcumsumexp(input: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """`log(cumsum(exp(input)))`, with no overflow."""
    return deliver(_along(rows.logcumsumexp, input, dim), out)[0]


@public
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Each element less the one before it along `dim`, `n` times over, after joining the ends."""
    if not (rank := len(input._data.layout.shape)):
        raise ValueError("expected at least 1 dimension")
    dim = as_dim(dim, rank)
    if (n := as_int(n, "n")) < 0:
        raise ValueError(f"n cannot be negative, as {n} is")
    # As in PyTorch, the ends are not joined if there is no difference to take.
    parts = [part for part in (prepend, input, append) if part is not None] if n else [input]
    x = cat(parts, dim) if len(parts) > 1 or n == 0 else input
    for length in range(x.shape[dim] - 1, -1, -1)[:n]:
        later, earlier = x.narrow(dim, 1, length), x.narrow(dim, 0, length)
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return deliver([x], out)[0]


class Methods:
    __slots__ = ()

    cummax = cummax
    cummin = cummin
    diff = diff
    logcumsumexp = logcumsumexp
