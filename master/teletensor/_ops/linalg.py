"""Products of vectors and matrices."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teletensor._args import public
from teletensor._dispatch import Value, call
from teletensor._ops.operators import operator
from teletensor_protocol.ops import linalg as rows

if TYPE_CHECKING:
    from teletensor._tensor import Tensor

__all__ = ["matmul"]


@public
def matmul(input: Value, other: Value) -> Tensor:
    """`input @ other`. Vectors act as a row or a column, and leading dimensions broadcast."""
    return call(rows.matmul, [input, other])[0]


class Methods:
    __slots__ = ()

    matmul = matmul
    __matmul__ = operator(rows.matmul)
    __rmatmul__ = operator(rows.matmul, reflected=True)
