"""Inside a program, a product with a vector is a reduction like any other.

It is bound by memory, so cuBLAS has no edge, and as a reduction it joins the steps around it.
"""

import math
from collections.abc import Sequence

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout, Shape
from teletensor_protocol.ops import linalg as rows
from teletensor_worker.backends.symbols import traced
from teletensor_worker.ops.groups import SymbolGroups
from teletensor_worker.ops.lowering import Builder, NotGeneratedError, Operand, lowers, setting


def _with_axis(x: Operand, at: int) -> Operand:
    """Adds a dimension of size 1, with `at` others after it."""
    dtype, offset, shape, strides = x.layout
    cut = len(shape) - at
    layout = Layout(
        dtype, offset, (*shape[:cut], 1, *shape[cut:]), (*strides[:cut], 0, *strides[cut:])
    )
    return x._replace(layout=layout)


def _expanded(x: Operand, shape: Shape) -> Operand:
    return x._replace(layout=x.layout._replace(shape=shape, strides=x.access(shape).strides))


@lowers(rows.matmul, rows.affine)
def _lower(
    build: Builder,
    outputs: Sequence[Operand],
    a: Operand,
    b: Operand,
    *addends: Operand,
    alpha: float = 1,
    activation: str = "none",
    tf32: bool = False,
) -> None:
    (out,) = outputs
    if out.dtype not in dtypes.FLOATING or activation not in ("none", "relu"):
        raise NotGeneratedError
    # The loop's dimensions are the batch's, the rows, the inner one and the columns.
    results = [out, *(_expanded(x, out.shape) for x in addends)]
    if len(b.shape) == 1:
        b, results = _with_axis(b, 0), [_with_axis(x, 0) for x in results]
    if len(a.shape) == 1:
        a, results = _with_axis(a, 1), [_with_axis(x, 1) for x in results]
    out, *others = (_with_axis(x, 1) for x in results)
    shape = (*out.shape[:-2], a.shape[-1], out.shape[-1])
    factors = _with_axis(a, 0), _with_axis(b, 2)
    if max(x.access(shape).count(shape) for x in factors) < math.prod(shape):
        raise NotGeneratedError  # Both factors would be read more than once.

    left, right = (build.read(x, shape).astype(out.dtype) for x in factors)
    groups = SymbolGroups(build, shape, (len(shape) - 2,))
    total = groups.sum(left * right).astype(dtypes.widen_half(out.dtype))
    if alpha != 1:
        total *= setting(total.dtype, alpha)
    for addend in others:
        total += build.read(addend, out.shape)
    build.write(out, traced(np.maximum, total, 0) if activation == "relu" else total)
