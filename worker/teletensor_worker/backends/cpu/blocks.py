"""Cutting arrays into blocks that fit the cache.

An op written in NumPy makes several passes over its data, each with a temporary. Over a whole
array, every pass goes to main memory and the temporaries outweigh the input. Over one block at a
time, only the first pass does, and scratch memory does not grow with the input.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Block: TypeAlias = tuple[slice, ...]


def blocks(shape: Sequence[int], limit: int) -> Iterable[Block]:
    """Cover a non-empty `shape` with blocks of at most `limit` elements, or one if that is 0.

    Each block is an unbroken run of the row-major order, and the blocks come in that order.
    """
    inner = 1
    for cut in reversed(range(len(shape))):
        if inner * shape[cut] > limit:
            break
        inner *= shape[cut]
    else:
        return ((slice(0, None),) * len(shape),)
    step = max(1, limit // inner)
    whole = (slice(0, None),) * (len(shape) - cut - 1)
    return (
        (*(slice(i, i + 1) for i in outer), slice(start, start + step), *whole)
        for outer in itertools.product(*map(range, shape[:cut]))
        for start in range(0, shape[cut], step)
    )


def memory_order(strides: Sequence[int], axes: Iterable[int]) -> list[int]:
    """Sort `axes` so that a row-major walk over them moves through memory in the smallest steps."""
    return sorted(axes, key=lambda axis: -abs(strides[axis]))
