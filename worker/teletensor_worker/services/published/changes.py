"""Checks a client's edits and makes revisions of them, and looks keys up."""

import functools

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout, check_shape
from teletensor_worker.backends.base import Array
from teletensor_worker.errors import InvalidError
from teletensor_worker.services.published.keys import RUN_ROWS, Integers, KeyIndex
from teletensor_worker.services.published.revisions import Heap, Patch, Revision, with_length


def check_edit(layout: Layout, length: int, positions: Integers) -> None:
    """Raises ValueError. Rows that no patch has written would show another client's old data."""
    if not layout.shape:
        raise ValueError("a tensor of rank 0 has no rows")
    check_shape(with_length(layout, length).shape, layout.dtype)
    added = max(length - layout.shape[0], 0)
    if (np.diff(positions, prepend=-1, append=length) <= 0).any() or (positions < 0).any():
        raise ValueError("the positions must rise, and lie within the part")
    if np.count_nonzero(positions >= layout.shape[0]) != added:
        raise ValueError("every new row must be given")


def edit(
    heap: Heap, base: Revision, length: int, positions: Integers, rows: Array | None
) -> Revision:
    """The part after the edit. The caller must drop it."""
    layout = base.layout
    try:
        check_edit(layout, length, positions)
    except ValueError as error:
        raise InvalidError(str(error)) from None
    given = with_length(layout, len(positions))
    if rows is None and length == layout.shape[0]:
        return base.hold()
    if rows is not None and (rows.shape, rows.dtype) != (given.shape, given.dtype):
        raise InvalidError(f"the rows must be {given.dtype} of shape {given.shape}")
    keys = _keys_after(heap, base, length, positions, rows)
    block = heap.allocator.new_block(0) if rows is None else heap.copy(rows, given.nbytes)
    try:
        revision = base.edited(length, Patch(positions, block))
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
    """A change that is too large for one step leaves its rows for the next search to index."""
    if base.keys is None:
        return None
    covered = min(base.keys.covered, length)
    if rows is None:
        return base.keys.changed(positions, positions, covered)
    if len(positions) > RUN_ROWS:
        return base.keys._replace(covered=min(covered, int(positions[0])))
    keys, is_new = integers(heap, rows), positions >= covered
    is_new[~is_new] = _read(heap, base, positions[~is_new]) != keys[~is_new]
    is_whole = base.keys.covered == base.layout.shape[0]
    return base.keys.changed(keys[is_new], positions[is_new], length if is_whole else covered)
