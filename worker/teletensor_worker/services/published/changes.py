"""Checks a client's edits and makes revisions of them, and looks keys up."""

import functools

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout, check_shape
from teletensor_worker.backends.base import Array
from teletensor_worker.errors import InvalidError
from teletensor_worker.services.published.keys import RUN_ROWS, Integers, KeyIndex
from teletensor_worker.services.published.revisions import Heap, Revision, with_length


def rows_for(layout: Layout, length: int, positions: Integers) -> Layout:
    """Those that an edit must give, or a ValueError. Fewer would show another client's old data."""
    if not layout.shape:
        raise ValueError("a tensor of rank 0 has no rows")
    check_shape(with_length(layout, length).shape, layout.dtype)
    kept = min(length, layout.shape[0])
    if (positions[1:] <= positions[:-1]).any() or ((positions < 0) | (positions >= kept)).any():
        raise ValueError("the positions must rise, and lie within the part")
    return with_length(layout, len(positions) + length - kept)


def edit(
    heap: Heap, base: Revision, length: int, positions: Integers, rows: Array | None
) -> Revision:
    """The part after the edit. The caller must drop it."""
    try:
        given = rows_for(base.layout, length, positions)
    except ValueError as error:
        raise InvalidError(str(error)) from None
    if given.shape[0] if rows is None else (rows.shape, rows.dtype) != (given.shape, given.dtype):
        raise InvalidError(f"the rows must be {given.dtype} of shape {given.shape}")
    if not given.shape[0] and length == base.layout.shape[0]:
        return base.hold()
    keys = _keys_after(heap, base, length, positions, rows)
    block = heap.allocator.new_block(0) if rows is None else heap.copy(rows, given.nbytes)
    try:
        revision = base.edited(length, positions, block)
    except Exception:
        block.drop()
        raise
    revision.keys = keys
    return revision


def find_keys(heap: Heap, column: Revision, keys: Array) -> Integers | None:
    """Positions in `keys`, over the rows that have them. None while the index is being made."""
    dtype, _, shape, _ = column.layout
    if len(shape) != 1 or dtype not in dtypes.INTEGER or (keys.ndim, keys.dtype) != (1, dtype):
        raise InvalidError("the column and the keys must be vectors of one integer dtype")
    index = column.keys or KeyIndex()
    if index.covered < shape[0]:
        more = column.array()[index.covered : index.covered + RUN_ROWS]
        index = index.extended(integers(heap, more))
    column.keys = index
    if index.covered < shape[0]:
        return None
    return index.find(integers(heap, keys), functools.partial(_read, heap, column))


def integers(heap: Heap, array: Array) -> Integers:
    return heap.backend.download(array).astype(np.int64)


def _read(heap: Heap, column: Revision, rows: Integers) -> Integers:
    return integers(heap, column.array()[heap.backend.xp.asarray(rows)]) if len(rows) else rows


def _keys_after(
    heap: Heap, base: Revision, length: int, positions: Integers, rows: Array | None
) -> KeyIndex | None:
    """Rows that are added, or too many for one step, are left for the next search to index."""
    if base.keys is None:
        return None
    covered = min(base.keys.covered, length)
    positions = positions[positions < covered]
    if len(positions) > RUN_ROWS:
        return base.keys._replace(covered=int(positions[0]))
    keys = positions if rows is None else integers(heap, rows[: len(positions)])
    is_new = _read(heap, base, positions) != keys
    return base.keys.changed(keys[is_new], positions[is_new], covered)
