"""Reductions run on our own kernels, which take real numbers. Complex ones are taken apart here."""

from functools import partial

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import reduction as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.registry import implements

_CONVERTED_AT_ONCE = 1 << 22


def reduced(backend: Backend, op: str, x: Array, dims: Shape, dtype: DType | None = None) -> Array:
    """`backend.reduce` into a new array, which keeps `dims` with size 1."""
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    out = backend.xp.empty(shape, x.dtype if dtype is None else dtype)
    backend.reduce(x, out, op=op, dims=dims)
    return out


def extremes(backend: Backend, x: Array) -> list[float]:
    """The least and the greatest element, as Python numbers. It waits for the device."""
    both = backend.xp.empty(2, x.dtype)
    for at, op in enumerate(("amin", "amax")):
        backend.reduce(x, both[at : at + 1], op=op, dims=tuple(range(x.ndim)))
    return list(backend.download(both).tolist())


def wide_total(backend: Backend, op: str, x: Array, dims: Shape) -> Array:
    """The sum, mean or prod in double precision, keeping `dims`."""
    if x.dtype.kind != "c":
        return reduced(backend, op, x, dims, dtypes.float64)
    if op == "prod":
        return backend.xp.asarray(x.prod(axis=dims, dtype=dtypes.complex128, keepdims=True))
    total = wide_total(backend, op, x.real, dims).astype(dtypes.complex128)
    total.imag = wide_total(backend, op, x.imag, dims)
    return total


def _integer_total(backend: Backend, op: str, x: Array, dims: Shape, dtype: DType) -> Array:
    """Floats must become integers before the arithmetic. Halving keeps that copy small."""
    if x.size <= _CONVERTED_AT_ONCE:
        return reduced(backend, op, x.astype(dtype), dims)
    xp, dim = backend.xp, x.shape.index(max(x.shape))
    halves = [_integer_total(backend, op, half, dims, dtype) for half in xp.array_split(x, 2, dim)]
    if dim not in dims:
        return xp.concatenate(halves, dim)
    return (xp.multiply if op == "prod" else xp.add)(*halves)


def _accumulate(
    op: str, backend: Backend, outputs: list[Array], x: Array, *, dims: Shape, **attrs: object
) -> None:
    (out,) = outputs
    if out.dtype == dtypes.bool_:
        backend.reduce(x, out, op="all" if op == "prod" else "any", dims=dims)
    elif out.dtype.kind == "c":
        store(backend, out, wide_total(backend, op, x, dims).reshape(out.shape))
    elif dtypes.KINDS[x.dtype] > dtypes.KINDS[out.dtype]:
        store(backend, out, _integer_total(backend, op, x, dims, out.dtype).reshape(out.shape))
    else:
        backend.reduce(x, out, op=op, dims=dims)


@implements(rows.scaled_sum)
def scaled_sum(
    backend: Backend, outputs: list[Array], x: Array, *, dims: Shape, keepdim: bool
) -> None:
    total, scaled = outputs
    _accumulate("sum", backend, [total], x, dims=dims)
    count = x.size // max(total.size, 1)
    if not count or (isinstance(total, np.ndarray) and np.isfinite(total).all()):
        scaled[...] = total / rows.HEADROOM
    else:
        _accumulate("mean", backend, [scaled], x, dims=dims)
        scaled *= count / rows.HEADROOM


def _select(
    op: str, backend: Backend, outputs: list[Array], x: Array, *, dims: Shape, keepdim: bool
) -> None:
    backend.reduce(real_truth(backend, x), outputs[0], op=op, dims=dims)


def _locate(
    largest: bool, backend: Backend, outputs: list[Array], x: Array, *, dims: Shape, keepdim: bool
) -> None:
    backend.arg_reduce(x, *outputs, largest=largest, dims=dims)


def real_truth(backend: Backend, x: Array) -> Array:
    """A real array that is zero where `x` is."""
    if x.dtype.kind != "c":
        return x
    # By their bits, less the sign, since CuPy would take subnormals for zeros.
    unsigned = dtypes.uint32 if x.dtype == dtypes.complex64 else dtypes.uint64
    return backend.xp.asarray((x.real.view(unsigned) | x.imag.view(unsigned)) << 1)


@implements(rows.var)
@implements(rows.var_mean)
def moments(
    backend: Backend,
    outputs: list[Array],
    x: Array,
    *,
    dims: Shape,
    correction: float,
    root: bool,
    **attrs: object,
) -> None:
    var, mean = outputs[0], outputs[1] if len(outputs) > 1 else None
    if x.dtype.kind != "c" and dtypes.promote(x.dtype, var.dtype) == var.dtype:
        backend.moments(x, var, mean, dims=dims, correction=correction, root=root)
        return
    total = centre = backend.xp.zeros(())
    for part, unit in [(x.real, 1), (x.imag, 1j)] if x.dtype.kind == "c" else [(x, 1)]:
        part_var, part_mean = (backend.xp.empty(var.shape, dtypes.float64) for _ in range(2))
        backend.moments(part, part_var, part_mean, dims=dims, correction=correction, root=root)
        total = backend.xp.hypot(total, part_var) if root else total + part_var
        centre = centre + part_mean * unit
    store(backend, var, total)
    if mean is not None:
        store(backend, mean, centre)


for _op in (rows.sum_, rows.mean, rows.prod):
    implements(_op)(partial(_accumulate, _op.name))
for _op in (rows.amin, rows.amax, rows.any_, rows.all_, rows.count_nonzero):
    implements(_op)(partial(_select, _op.name))
implements(rows.min_)(partial(_locate, False))
implements(rows.max_)(partial(_locate, True))
