"""The table of ops. Each module adds the rows of one family to `TABLE`."""

from teletensor_protocol.ops import creation, elementwise, indexing, linalg, order, reduction
from teletensor_protocol.ops.table import TABLE, UNKNOWN, Attrs, Family, Op, Spec

__all__ = [
    "TABLE",
    "UNKNOWN",
    "Attrs",
    "Family",
    "Op",
    "Spec",
    "creation",
    "elementwise",
    "indexing",
    "linalg",
    "order",
    "reduction",
]
