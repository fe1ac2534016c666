"""Tensors that follow the other operand to its worker.

Code that is written against the Array API standard often makes an array without naming a device,
and means whichever its data is on. Such an array lands on the default worker and is marked, as is
what that worker computes from it. Where it meets a tensor elsewhere it is copied there. Any other
tensors on two workers still refuse to mix.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from teletensor._core import defaults
from teletensor._core.backing import Backing, Operand
from teletensor._core.dense import Dense

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor


def follower(tensor: Tensor) -> Tensor:
    """Marks a new tensor, if there is another worker to go to."""
    data = tensor._data
    if type(data) is Dense:
        clusters = defaults.open_clusters()
        if sum(len(cluster._devices) for cluster in clusters) > 1:
            data.storage.session.mark_followers([data.storage.id])
    return tensor


def follows(x: Operand | None) -> bool:
    return type(x) is Dense and x.storage.session.has_follower([x.storage.id])


def brought_together(operands: list[Operand], target: Backing | None) -> list[Operand]:
    """A target cannot move, since it may have views. So others come to one that is a follower."""
    tensors = [x for x in (target, *operands) if isinstance(x, Backing)]
    if not any(map(follows, tensors)):
        return operands
    anchor = target or next((x for x in tensors if not follows(x)), tensors[0])
    home = cast(Dense, anchor.parts[0]).device
    near = getattr(anchor.device, "devices", [home])

    def brought(x: Operand) -> Operand:
        if type(x) is Dense and x.device not in near and (follows(x) or follows(target)):
            return home._adopt(x)
        return x

    return [brought(x) for x in operands]
