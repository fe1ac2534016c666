"""Reductions run on our own kernels, which take real numbers. Complex ones are taken apart here."""

from functools import partial
from typing import Any

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import reduction as rows
from teletensor_worker.backend import Array, Backend
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.registry import implements


def _accumulate(
    op: str, backend: Backend, outputs: list[Array], x: Array, *, dims: Shape, **attrs: Any
) -> None:
    (out,) = outputs
    kind = dtypes.KINDS[out.dtype]
    if kind > dtypes.Kind.BOOL and dtypes.KINDS[x.dtype] <= kind < dtypes.Kind.COMPLEX:
        backend.reduce(x, out, op=op, dims=dims)
        return
    # Complex results, and conversions to an earlier kind, which must come before the arithmetic.
    dtype = dtypes.complex128 if kind is dtypes.Kind.COMPLEX else out.dtype
    if x.dtype == dtypes.bfloat16:
        x = x.astype(dtypes.float32)
    function = backend.xp.prod if op == "prod" else backend.xp.sum
    total = backend.xp.asarray(function(x, axis=dims, dtype=dtype)).reshape(out.shape)
    store(backend, out, total / (x.size // max(out.size, 1)) if op == "mean" else total)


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
    **attrs: Any,
) -> None:
    var, mean = outputs[0], outputs[1] if len(outputs) > 1 else None
    if x.dtype.kind != "c" and dtypes.promote(x.dtype, var.dtype) == var.dtype:
        backend.moments(x, var, mean, dims=dims, correction=correction, root=root)
        return
    total, centre = 0.0, 0.0
    for part, unit in [(x.real, 1), (x.imag, 1j)] if x.dtype.kind == "c" else [(x, 1)]:
        part_var, part_mean = (backend.xp.empty(var.shape, dtypes.float64) for _ in range(2))
        backend.moments(part, part_var, part_mean, dims=dims, correction=correction, root=False)
        total, centre = total + part_var, centre + part_mean * unit
    store(backend, var, backend.xp.sqrt(total) if root else total)
    if mean is not None:
        store(backend, mean, centre)


for _op in (rows.sum_, rows.mean, rows.prod):
    implements(_op)(partial(_accumulate, _op.name))
for _op in (rows.amin, rows.amax, rows.any_, rows.all_, rows.count_nonzero):
    implements(_op)(partial(_select, _op.name))
implements(rows.min_)(partial(_locate, False))
implements(rows.max_)(partial(_locate, True))
