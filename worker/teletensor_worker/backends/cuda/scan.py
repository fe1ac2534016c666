"""Launches `scan.cu`, with tiles whose shape follows the way that the lines lie in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.cuda import space
from teletensor_worker.backends.cuda.divisor import divisor, struct
from teletensor_worker.backends.cuda.kernel import ADDRESS, Kernel, c_type
from teletensor_worker.backends.cuda.space import Axis, ceil_div, power_of_two
from teletensor_worker.backends.cuda.staging import as_real

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

Name: TypeAlias = Literal["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"]

THREADS = 256  # As in scan.cu.
WARP = 32
THREAD_BYTES = 128  # Of shared memory.


class Geometry(NamedTuple):
    """The template arguments that shape a tile."""

    team: int
    items: int
    across_in: int
    across_out: int
    is_packed: int = 0  # Whether neighbours in a line are neighbours in the input and the output.


def takes(name: Name, source: DType, result: DType) -> bool:
    """Elements become `result` first. Only conversions that the sum would make anyway are done."""
    if result in dtypes.COMPLEX:
        return name == "cumsum" and source in dtypes.COMPLEX and source.itemsize <= result.itemsize
    if result in dtypes.INTEGER:
        return source in dtypes.EXACT
    is_wider = source in dtypes.FLOATING and source.itemsize < result.itemsize
    return result in dtypes.FLOATING and (source in (result, dtypes.bool_) or is_wider)


class _Op(NamedTuple):
    name: str  # In scan_ops.cuh.
    cell_bytes: int
    state_bytes: int = 8


def _op(name: Name, source: DType, dtype: DType, length: int = 0) -> _Op:
    if name in ("cummax", "cummin"):
        held = dtypes.int32 if source in dtypes.EXACT and source.itemsize < 4 else source
        width = 8 if source.itemsize == 8 or length >= 2**31 else 4
        types = f"{c_type(dtypes.widen_half(held))}, u{8 * width}, {str(name == 'cummax').lower()}"
        return _Op(f"LatestExtreme<{types}>", width, 2 * width)
    if dtype in dtypes.INTEGER:
        cell = "u64" if dtype.itemsize == 8 else "u32"
    else:
        cell = c_type(dtypes.widen_half(dtype))
    if name == "logcumsumexp":
        op = f"LogSum<{cell}>"
    elif name == "cumsum" and cell == "float":
        op = f"FloatSum<{str(dtype == dtypes.float32).lower()}>"
    elif cell == "float":
        op = "FloatProduct"
    else:
        op = f"{'Sum' if name == 'cumsum' else 'Product'}<{cell}, {cell}>"
    return _Op(op, max(dtype.itemsize, 4))


def geometry(lines: Sequence[Axis], along: Axis, cell_bytes: int) -> Geometry:
    """A warp takes as many lines at once as lie between one element of a line and the next."""

    def across(operand: int) -> int:
        step, count = abs(along.strides[operand]), 1
        for size, strides in reversed(lines):
            if not 0 < abs(strides[operand]) < step:
                break
            count *= size
        return min(power_of_two(count), WARP)

    items = min(THREAD_BYTES // cell_bytes, power_of_two(along.size))
    team = min(THREADS // max(across(0), across(1)), power_of_two(ceil_div(along.size, items)))
    return Geometry(team, items, across(0), across(1), int(along.strides == (1, 1)))


def _kernel(op: str, source: DType, result: DType, shape: Geometry, lines: str) -> Kernel:
    types = f"{op}, {c_type(source)}, {c_type(result)}"
    return Kernel("scan.cu", f"scan<{types}, {', '.join(map(str, shape))}, {lines}>")


def prepare(gpu: Gpu, name: Name, out: Layout, x: Layout, dim: int) -> Callable[[int, int], None]:
    """Returns a function of the addresses of `out` and `x`, which are not empty.

    The result of cummax or cummin is its indices.
    """
    out, x = as_real(out), as_real(x)
    others = space.axes_of(x.shape, x.strides, out.strides)
    along = others.pop(dim)
    lines = space.merged(space.in_memory_order(others), 2)
    op, cell_bytes, state_bytes = _op(name, x.dtype, out.dtype, along.size)
    shape = geometry(lines, along, cell_bytes)
    reach = max(math.prod(x.shape), along.size * max(map(abs, along.strides)))
    packed = space.pack(lines, 2, reach)
    bits = packed.bits
    tiles = ceil_div(along.size, shape.team * shape.items)
    batches = ceil_div(packed.items, THREADS // shape.team)
    course = struct(
        [along.size, *along.strides, *divisor(tiles, bits), *divisor(batches, bits)], bits
    )
    kernel = _kernel(op, x.dtype, out.dtype, shape, packed.type)
    if tiles == 1:
        return gpu.prepare(
            kernel, batches, THREADS, ADDRESS, ADDRESS, None, packed.argument, course
        )
    launch = gpu.prepare(kernel, tiles * batches, THREADS, *[ADDRESS] * 3, packed.argument, course)
    words = 1 + state_bytes // 4 * tiles * batches * THREADS // shape.team

    def run(out: int, x: int) -> None:
        scratch = gpu.zeros(words, np.uint64)
        launch(out, x, gpu.address(scratch))

    return run


def variants() -> Iterator[Kernel]:
    """Each op once, and each kind of tile once."""
    names: list[Name] = ["cumsum", "cumprod"]
    cases = [
        (name, dtype) for name in names for dtype in (*dtypes.FLOATING[1:], *dtypes.SIGNED[2:])
    ]
    cases += [("logcumsumexp", dtypes.float16), ("logcumsumexp", dtypes.float64)]
    for name, dtype in cases:
        yield _kernel(
            _op(name, dtype, dtype).name, dtype, dtype, Geometry(64, 4, 1, 4), "Space<i32, 1, 2>"
        )
    for dtype in (dtypes.bfloat16, dtypes.uint64):
        op = _op("cummax", dtype, dtypes.int64).name
        yield _kernel(op, dtype, dtypes.int64, Geometry(64, 4, 1, 4), "Space<i32, 1, 2>")
    for shape in (Geometry(256, 32, 1, 1, 1), Geometry(8, 32, 32, 1), Geometry(1, 1, 1, 1)):
        yield _kernel("FloatSum<true>", dtypes.float16, dtypes.float32, shape, "Space<i64, 2, 2>")
