"""Arrow's columns as tensors, for Parquet and Arrow files alike.

A column of numbers is a vector, and each level of lists adds a dimension.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from teletensor_protocol.dtypes import DType
from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import (
    Container,
    FormatError,
    IncompleteError,
    NotNumericError,
)

# pyarrow has no annotations.
ArrowArray: TypeAlias = Any
ArrowField: TypeAlias = Any
ArrowType: TypeAlias = Any

NULLS = "it has nulls, which no tensor can; fill or drop them first"
RAGGED = "it is ragged: its lists differ in length"


class Table(Container):
    def __init__(self, fields: Sequence[ArrowField]) -> None:
        self._fields = fields
        self._numbers = {field.name: at for at, field in enumerate(fields)}
        self._uses = Counter(field.name for field in fields)
        self.names = list(self._numbers)

    def column(self, name: str) -> tuple[int, DType, list[int | None]]:
        """Its number, its dtype, and the length of each level of lists where the type fixes it."""
        dtype, widths = _element_type(self._fields[self._numbers[name]])
        if self._uses[name] > 1:
            raise FormatError("several columns have this name")
        return self._numbers[name], dtype, widths


def _element_type(field: ArrowField) -> tuple[DType, list[int | None]]:
    pa, kind = common.LIBRARIES[common.ARROW].load(), field.type
    if isinstance(kind, pa.BaseExtensionType) or b"ARROW:extension:name" in (field.metadata or ()):
        raise IncompleteError("it has an Arrow extension type, which is not loaded")
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        dtype, widths = _element_type(kind.value_field)
        return dtype, [getattr(kind, "list_size", None), *widths]
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype()), []
    if pa.types.is_dictionary(kind) and pa.types.is_primitive(kind.value_type):
        raise IncompleteError(f"it is categorical; cast it to {kind.value_type} first")
    what = f"text ({kind})" if "string" in str(kind) else str(kind)
    raise NotNumericError(f"it holds {what[:100]}, which no tensor can")
