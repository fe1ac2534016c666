"""How each row of the op table runs, on either backend. Each module here registers one family."""

from teletensor_worker.ops import (
    complex_formulas,
    creation,
    elementwise,
    indexing,
    reduction,
    special,
)
from teletensor_worker.ops.registry import Kernel, prepare, prepare_launch, register_all

# Nearly every program uses these families. For any other, `prepare` calls `register_all`.
__all__ = ["complex_formulas", "creation", "elementwise", "indexing", "reduction", "special"]
__all__ += ["Kernel", "prepare", "prepare_launch", "register_all"]
