"""Arrow's columns as tensors, for Parquet and Arrow files alike.

A column of numbers is a vector, and each level of lists adds a dimension.
"""

import abc
import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from teletensor_protocol.blocks import Block, shape_of
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import (
    Container,
    FormatError,
    IncompleteError,
    NotNumericError,
    Tiles,
)
from teletensor_protocol.layout import Shape

# pyarrow has no annotations.
ArrowArray: TypeAlias = Any
ArrowField: TypeAlias = Any

NULLS = "it has nulls, which no tensor can; fill or drop them first"
RAGGED = "it is ragged: its lists differ in length"


class Table(Container):
    """Its rows are stored in groups, each of which can only be read from its start."""

    def __init__(self, fields: Sequence[ArrowField], group_rows: Sequence[int]) -> None:
        self._fields = fields
        self._numbers = {field.name: at for at, field in enumerate(fields)}
        self._uses = Counter(field.name for field in fields)
        self._starts = [0, *itertools.accumulate(group_rows)]
        self.names = list(self._numbers)

    @abc.abstractmethod
    def count_values(self, column: int) -> int:
        """How many numbers the metadata says that it has. Raises if that tells of nulls."""

    @abc.abstractmethod
    def batches(self, column: int, group: int) -> Iterator[ArrowArray]:
        """The column, from the start of that group to the end of the file."""

    def locate(self, name: str) -> Tiles:
        column, rows = self._numbers[name], self._starts[-1]
        with common.parsing():
            dtype, widths = _element_type(self._fields[column])
            if self._uses[name] > 1:
                raise FormatError("several columns have this name")
            values = self.count_values(column)
            row = tuple(width or 0 for width in widths)
            if None in widths and rows:
                first = next(batch for batch in self.batches(column, 0) if len(batch))
                row = _as_rows(first, dtype, len(widths)).shape[1:]
            if row and 0 not in row and values != rows * np.prod(row):
                raise IncompleteError(f"{RAGGED}, or it has nulls")
        common.check_fits(dtype, (rows, *row), None)
        return Tiles(dtype, (rows, *row), (), _Cursor(self, column, dtype, row).read)

    def group_at(self, row: int) -> tuple[int, int]:
        """The group that has a row, and that group's first row."""
        group = bisect.bisect_right(self._starts, row) - 1
        return group, self._starts[group]


class _Cursor:
    """Reads on through a column, and starts again only to go back or to pass over whole groups."""

    def __init__(self, table: Table, column: int, dtype: DType, row: Shape) -> None:
        self._table, self._column = table, column
        self._none = np.empty((0, *row), dtype)
        self._batches: Iterator[ArrowArray] | None = None
        self._rows, self._start = self._none, 0

    def read(self, block: Block) -> HostArray:
        start, stop, pieces = block[0].start, block[0].stop, []
        group, first = self._table.group_at(start)
        if self._batches is None or start < self._start or first > self._start + len(self._rows):
            self._batches = self._table.batches(self._column, group)
            self._rows, self._start = self._none, first
        while start < stop:
            if start >= self._start + len(self._rows):
                self._advance(self._batches)
                continue
            piece = self._rows[(slice(start - self._start, stop - self._start), *block[1:])]
            start += len(piece)
            if piece.shape == shape_of(block):
                return piece
            pieces.append(piece.copy())  # A view would keep its whole batch.
            del piece
        return np.concatenate(pieces)

    def _advance(self, batches: Iterator[ArrowArray]) -> None:
        self._rows, self._start = self._none, self._start + len(self._rows)
        with common.parsing():
            rows = _as_rows(next(batches), self._none.dtype, self._none.ndim - 1)
        if len(rows) and rows.shape[1:] != self._none.shape[1:]:
            raise IncompleteError(RAGGED)
        self._rows = rows


def _element_type(field: ArrowField) -> tuple[DType, list[int | None]]:
    """Also the length of each level of lists, where the type fixes it."""
    pa, kind = common.LIBRARIES[common.ARROW].load(), field.type
    if isinstance(kind, pa.BaseExtensionType) or b"ARROW:extension:name" in (field.metadata or ()):
        raise IncompleteError("it has an Arrow extension type, which is not loaded")
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        dtype, widths = _element_type(kind.value_field)
        return dtype, [getattr(kind, "list_size", None), *widths]
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype()), []
    what = f"text ({kind})" if "string" in str(kind) else str(kind)
    raise NotNumericError(f"it holds {what[:100]}, which no tensor can")


def _as_rows(array: ArrowArray, dtype: DType, depth: int) -> HostArray:
    array.validate()
    shape = [len(array)]
    for _ in range(depth):
        if array.null_count:
            raise IncompleteError(NULLS)
        width = getattr(array.type, "list_size", None)
        if width is None:
            lengths = np.diff(array.offsets.to_numpy()) if len(array) else np.zeros(1, int)
            if (lengths != (width := int(lengths[0]))).any():
                raise IncompleteError(RAGGED)
        shape.append(width)
        array = array.flatten()
    if array.null_count:
        raise IncompleteError(NULLS)
    return np.asarray(array.to_numpy(zero_copy_only=False), dtype).reshape(shape)
