"""One call on sharded tensors, and the register of ops that work across shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from teletensor._sharded.cuts import Pieces, reachable
from teletensor_protocol.ops import Attrs, Op, Spec

if TYPE_CHECKING:
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor


class Job(NamedTuple):
    """The op's rule has accepted it."""

    workers: tuple[Device, ...]
    op: Op
    inputs: list[Any]  # Tensors and Python numbers.
    attrs: Attrs
    outputs: tuple[Spec, ...]
    target: Tensor | None

    @property
    def helpers(self) -> Sequence[Device]:
        """The workers to use when the choice is ours. One of an older release may lack the op."""
        able = [device for device in self.workers if self.op.name in device._link.channel.ops]
        return reachable(able or self.workers)


# Returns the results, nothing if it wrote to the target, or None to have the inputs gathered.
Across: TypeAlias = Callable[[Job], list[Pieces] | None]

ACROSS: dict[Op, Across] = {}


def across(*ops: Op) -> Callable[[Across], Across]:
    """Registers how ops run when they cannot simply run on each shard."""

    def register(function: Across) -> Across:
        ACROSS.update(dict.fromkeys(ops, function))
        return function

    return register
