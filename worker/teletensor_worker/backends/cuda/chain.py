"""Makes one launch of several that follow each other, and that share operands and scratch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from teletensor_worker.backends.cuda.kernel import Launch

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

# The slots of a null address and of the two kinds of scratch. The operands' count from 0.
NULL, ZEROS, EMPTY = -3, -2, -1

Places: TypeAlias = Sequence[tuple[int, int]]  # Each is a slot, and the bytes from its start.


def chain(
    gpu: Gpu, steps: Sequence[tuple[Launch, Places]], empty_bytes: int, zero_bytes: int = 0
) -> Launch:
    """Returns a function of the operands' addresses."""
    bound = [(launch, _picker(places)) for launch, places in steps]

    def run(*addresses: int) -> None:
        zeros = gpu.scratch(zero_bytes, zeroed=True) if zero_bytes else None
        empty = gpu.scratch(empty_bytes) if empty_bytes else None
        bases = (*addresses, 0, getattr(zeros, "ptr", 0), getattr(empty, "ptr", 0))
        for launch, pick in bound:
            launch(*pick(bases))

    return run


def _picker(places: Places) -> Callable[[Sequence[int]], Sequence[int]]:
    if len(places) > 1 and not any(start for _, start in places):
        return operator.itemgetter(*[slot for slot, _ in places])
    return lambda bases: [bases[slot] + start for slot, start in places]
