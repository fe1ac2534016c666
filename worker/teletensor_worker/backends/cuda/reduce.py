"""Reductions on the GPU: var, sum, prod, the extremes and the counts, all through one kernel.

`dims` is always a sorted tuple of distinct dimensions. If it is empty, each element is a group of
its own. Outputs are contiguous and hold the kept dimensions in order.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVarTuple

import ml_dtypes
import numpy as np
import numpy.typing as npt

from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda import reduce_plan
from teletensor_worker.backends.cuda.kernel import Kernel, c_type

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_FLOATS = (np.dtype("f2"), _BFLOAT16, np.dtype("f4"), np.dtype("f8"))
_INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))

Settings = TypeVarTuple("Settings")


def moments(
    gpu: Gpu,
    x: Array,
    var: Array,
    mean: Array | None,
    *,
    dims: tuple[int, ...],
    correction: float,
    root: bool,
) -> None:
    """Writes the variance, or its root, and the mean unless `mean` is None."""
    _run(gpu, x, dims, var, mean, _moments, var.dtype, correction, root)


def reduce(gpu: Gpu, x: Array, out: Array, *, op: str, dims: tuple[int, ...]) -> None:
    """`op` is sum, mean, prod, amin, amax, count_nonzero, any or all. A mean's `out` is a float."""
    _run(gpu, x, dims, out, None, _REDUCTIONS[op], out.dtype, op)


def arg_reduce(
    gpu: Gpu,
    x: Array,
    values: Array | None,
    indices: Array,
    *,
    largest: bool,
    dims: tuple[int, ...],
) -> None:
    """Finds the first extreme or the first NaN. Indices count through `dims`, row-major."""
    _run(gpu, x, dims, indices, values, _arg_extreme, largest)


class _Op(NamedTuple):
    """An op of kernels/reduce_ops.cuh or reduce_sums.cuh. A narrow one has a short twin."""

    name: str
    element: str  # The C++ type that it reads the input as.
    fields: bytes
    indexed: bool = False
    plain: str = ""  # The plain op in double precision, if this is its narrow form.

    def first_pass(self, access: reduce_plan.Access) -> Kernel:
        name = self.name.replace("Narrow", "Short") if access.spread > 1 else self.name
        return _kernel(name, self.element, access)

    def second_pass(self) -> Kernel:
        name = self.plain or self.name
        return _kernel(f"Merging<{name}>", f"{name}::State", reduce_plan.MERGE_ACCESS)


def _kernel(op: str, element: str, access: reduce_plan.Access) -> Kernel:
    run, width, depth, spread = access
    if spread > 1:
        return Kernel("reduce.cu", f"reduce_short<{op}, {element}, {spread}, {depth}>")
    return Kernel("reduce.cu", f"reduce<{op}, {element}, {run}, {width}, {depth}>")


# Each function below makes an op from the input's dtype, the size of a group and its own settings.


def _moments(dtype: DType, n: int, out: DType, correction: float, root: bool) -> _Op:
    divisor = max(0, n - correction) if n else 0
    fields = struct.pack("d", divisor) + _output_type(out) + struct.pack("q", root)
    return _by_precision("Moments", "Moments", dtype, out, fields)


def _arithmetic(dtype: DType, n: int, out: DType, op: str) -> _Op:
    wide = "double" if out in _FLOATS else "u64"
    # An integer's sign matters only where it is widened.
    unsigned = dtype.kind == "b" or (wide == "u64" and dtype.itemsize == 8)
    element = _bits(dtype) if unsigned else c_type(dtype)
    if op == "prod" and dtype in _FLOATS[:3] and out in _FLOATS[:3]:
        return _Op("NarrowProduct", element, _output_type(out), plain="Product<double>")
    if op == "prod":
        return _Op(f"Product<{wide}>", element, _output_type(out))
    divisor = struct.pack("d", n if op == "mean" else 1)
    if dtype in _FLOATS and out in _FLOATS:
        return _by_precision("Sum", "Sum<double>", dtype, out, divisor + _output_type(out))
    return _Op(f"Sum<{wide}>", element, divisor + _output_type(out))


def _by_precision(family: str, plain: str, dtype: DType, out: DType, fields: bytes) -> _Op:
    """The ops of reduce_sums.cuh. Narrow elements are summed as doubles only to give a double."""
    if dtype.itemsize == 8:
        return _Op(f"Wide{family}", c_type(dtype), fields)
    return _Op(
        plain if out.itemsize == 8 else f"Narrow{family}", c_type(dtype), fields, plain=plain
    )


def _count(dtype: DType, n: int, out: DType, op: str) -> _Op:
    mask = 2 ** (8 * dtype.itemsize - (dtype in _FLOATS)) - 1
    needed = {"count_nonzero": -1, "any": 1, "all": n}[op]
    return _Op("Count", _bits(dtype), struct.pack("Qq", mask, needed))


def _extreme(dtype: DType, n: int, out: DType, op: str) -> _Op:
    order = _order(dtype, largest=op == "amax")
    return order._replace(name=f"Extreme<{order.name}>")


def _arg_extreme(dtype: DType, n: int, largest: bool) -> _Op:
    order = _order(dtype, largest)
    return order._replace(name=f"ArgExtreme<{order.name}>", indexed=True)


_REDUCTIONS = {
    **dict.fromkeys(("sum", "mean", "prod"), _arithmetic),
    **dict.fromkeys(("count_nonzero", "any", "all"), _count),
    **dict.fromkeys(("amin", "amax"), _extreme),
}


def _order(dtype: DType, largest: bool) -> _Op:
    if dtype in _FLOATS:
        element, key = c_type(dtype), "double" if dtype.itemsize == 8 else "float"
        return _Op(f"FloatOrder<{element}, {key}>", element, struct.pack("d", 1 if largest else -1))
    element, key = _bits(dtype), "u64" if dtype.itemsize == 8 else "u32"
    top = 2 ** (8 * dtype.itemsize - 1)
    flip = (top if dtype.kind == "i" else 0) ^ (0 if largest else 2 * top - 1)
    return _Op(f"IntegerOrder<{element}, {key}>", element, struct.pack("Q", flip))


def _bits(dtype: DType) -> str:
    return f"u{8 * dtype.itemsize}"


def _output_type(dtype: DType) -> bytes:
    return struct.pack("ii", dtype.itemsize, dtype == _BFLOAT16)


class _Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    scratch_bytes: int
    plan: npt.NDArray[np.void]
    op: npt.NDArray[np.void]


@functools.lru_cache(maxsize=1024)
def _launches(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: DType,
    dims: tuple[int, ...],
    address: int,
    multiprocessors: int,
    make_op: Callable[[DType, int, *Settings], _Op],
    settings: tuple[*Settings],
) -> tuple[_Launch, ...]:
    op = make_op(dtype, math.prod(shape[d] for d in dims), *settings)
    fields = np.frombuffer(op.fields, [("words", "u8", (len(op.fields) // 8,))])
    passes = reduce_plan.plan(
        shape,
        [stride // dtype.itemsize for stride in strides],
        dims,
        itemsize=dtype.itemsize,
        address=address,
        indexed=op.indexed,
        multiprocessors=multiprocessors,
    )
    return tuple(
        _Launch(
            op.second_pass() if number else op.first_pass(launch.access),
            launch.blocks(multiprocessors),
            launch.scratch_bytes,
            reduce_plan.pack(launch),
            fields,
        )
        for number, launch in enumerate(passes)
    )


def _run(
    gpu: Gpu,
    x: Array,
    dims: tuple[int, ...],
    first: Array,
    second: Array | None,
    make_op: Callable[[DType, int, *Settings], _Op],
    *settings: *Settings,
) -> None:
    address = gpu.address(x) % reduce_plan.VECTOR_BYTES
    for kernel, blocks, scratch_bytes, plan, op in _launches(
        x.shape, x.strides, x.dtype, dims, address, gpu.multiprocessors, make_op, settings
    ):
        partials = gpu.empty(scratch_bytes, np.uint8) if scratch_bytes else None
        gpu.launch(kernel, blocks, reduce_plan.THREADS, x, partials, first, second, plan, op)
        x = x if partials is None else partials


def variants() -> Iterator[Kernel]:
    """Every kernel that this module can launch."""
    kernels: dict[Kernel, None] = {}
    for dtype in _FLOATS + _INTEGERS:
        outs = (_FLOATS[0], _FLOATS[-1] if dtype in _FLOATS else dtype)
        ops = [_arithmetic(dtype, 1, out, op) for out in outs for op in ("sum", "prod")]
        ops += [_count(dtype, 1, dtype, "any"), _extreme(dtype, 1, dtype, "amax")]
        ops += [_arg_extreme(dtype, 1, True)]
        if dtype in _FLOATS:
            ops += [_moments(dtype, 1, out, 1, False) for out in outs]
        for op in ops:
            kernels |= dict.fromkeys(map(op.first_pass, reduce_plan.accesses(dtype.itemsize)))
            kernels |= dict.fromkeys((op.first_pass(reduce_plan.SHORT_ACCESS), op.second_pass()))
    yield from kernels
