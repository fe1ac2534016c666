"""The coordinates of the nonzero elements."""

from collections.abc import Callable

import numpy as np

from teletensor_protocol.blocks import Block, blocks
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cpu.elements import is_nonzero

BLOCK = 1 << 17


def nonzero(x: Array, allocate: Callable[[int], Array]) -> None:
    """Fill `allocate(rows)`, an int64 array of shape (rows, x.ndim), in row-major order."""
    if x.ndim == 0 or x.size == 0:
        allocate(int(np.count_nonzero(x)))
        return

    # The input is read once. One bit per element is all that the second pass needs.
    found = []
    rows = 0
    for block in blocks(x.shape, BLOCK):
        mask = is_nonzero(x[block])
        if count := int(np.count_nonzero(mask)):
            found.append((block, mask.shape, np.packbits(mask)))
            rows += count

    out = allocate(rows)
    row = 0
    for block, shape, bits in found:
        (flat,) = np.unpackbits(bits).view(np.bool_).nonzero()
        _write_coordinates(flat, block, shape, out[row : row + flat.size])
        row += flat.size


def _write_coordinates(flat: Array, block: Block, shape: tuple[int, ...], out: Array) -> None:
    """Turn positions within a block into coordinates within the array."""
    for axis in reversed(range(len(shape))):
        start, size = block[axis].start, shape[axis]
        if size == 1:
            out[:, axis] = start
        elif max(shape[:axis], default=1) == 1:
            np.add(flat, start, out=out[:, axis])
        else:
            # NumPy turns division by a scalar into a multiplication, but not `%` or `divmod`.
            quotient = flat // size
            np.subtract(flat, quotient * size, out=out[:, axis])
            flat = quotient
