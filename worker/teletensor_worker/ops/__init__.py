"""How each row of the op table runs, on either backend. One module for each family."""

from teletensor_worker.ops import creation, elementwise, indexing, linalg, order, reduction
from teletensor_worker.ops.registry import Kernel, prepare

__all__ = [
    "Kernel",
    "creation",
    "elementwise",
    "indexing",
    "linalg",
    "order",
    "prepare",
    "reduction",
]
