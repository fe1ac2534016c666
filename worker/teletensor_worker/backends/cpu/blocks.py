"""Cutting arrays into blocks that fit the cache.

An op written in NumPy makes several passes over its data, each with a temporary. Over a whole
array, every pass goes to main memory and the temporaries outweigh the input. Over one block at a
time, only the first pass does, and scratch memory does not grow with the input.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def memory_order(strides: Sequence[int], axes: Iterable[int]) -> list[int]:
    """Sort `axes` so that a row-major walk over them moves through memory in the smallest steps."""
    return sorted(axes, key=lambda axis: -abs(strides[axis]))
