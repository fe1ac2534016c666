"""Checks that the rules of several families share."""

import functools
import itertools
from collections.abc import Sequence

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape, check_shape
from teletensor_protocol.ops.table import Spec

_GROUP_NAMES: dict[tuple[DType, ...], str] = {
    dtypes.REAL: "real",
    dtypes.EXACT: "integer or bool",
    dtypes.INTEGER: "integer",
    dtypes.NUMERIC: "numeric",
    dtypes.INTEGER + dtypes.FLOATING: "integer or real floating-point",
    dtypes.FLOATING: "real floating-point",
    dtypes.INEXACT: "floating-point or complex",
}


def require(dtype: DType, allowed: tuple[DType, ...], what: str = "the dtype") -> None:
    if dtype not in allowed:
        names = _GROUP_NAMES.get(allowed) or " or ".join(each.name for each in allowed)
        raise TypeError(f"{what} must be {names}, not {dtype}")


def require_dim(dim: int, shape: Shape) -> None:
    """On the wire, dims count from the front."""
    if not 0 <= dim < len(shape):
        raise IndexError(f"dim {dim} is out of range for {len(shape)} dimensions")


def require_numbers(*specs: Spec) -> None:
    if not all(spec.scalar for spec in specs):
        raise TypeError("the operands must be numbers, not tensors")


def require_broadcast(source: Shape, shape: Shape) -> None:
    if broadcast(source, shape) != shape:
        raise ValueError(f"shape {source} does not broadcast to {shape}")


def new(shape: Shape, dtype: DType) -> Spec:
    """A result that attributes describe. Checked here, or a size of -1 would pass for UNKNOWN."""
    check_shape(shape, dtype)
    return Spec(shape, dtype)


def resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        distinct = set(sizes) - {1}
        if len(distinct) > 1:
            raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(distinct.pop() if distinct else 1)
    return tuple(reversed(result))


def common_dtype(specs: Sequence[Spec]) -> DType:
    """Promotes tensors with each other, then lets scalars raise the kind."""
    tensors = (spec.dtype for spec in specs if not spec.scalar)
    kinds = (dtypes.KINDS[spec.dtype] for spec in specs if spec.scalar)
    promoted = functools.reduce(dtypes.promote, tensors, dtypes.bool_)
    return functools.reduce(dtypes.promote_number, kinds, promoted)
