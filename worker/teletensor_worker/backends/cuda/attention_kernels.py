"""Prepares the launches of our own attention kernels."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.cuda.kernel import ADDRESS, VECTOR_BYTES, Kernel, Late, c_type
from teletensor_worker.backends.layers import Attending, Gradients, Scoring

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu, Launch

Start: TypeAlias = Callable[[Attending[int], Gradients[int] | None], None]

HALF_CORES = 80  # The first capability whose tensor cores take both kinds of half.

_THREADS = 256
_KEYS_IN_FLIGHT = 4
_ROW_BLOCKS = 4  # On each multiprocessor, to keep the memory busy.
_MIN_PART_TURNS = 4  # A shorter part of the keys gains less than joining it costs.
_CORE_ROWS, _MIN_CORE_KEYS = 16, 256
_TILE, _MAX_BANDS = 64, 2
_UNITS = {2: "u16", 4: "u32", 8: "u64", VECTOR_BYTES: "Vector<u32, 4>"}


def _rows_kernel(name: str, element: str) -> Kernel:
    return Kernel("attention_rows.cu", f"{name}<{element}>")


def _cores_kernel(dtype: DType, bands: int) -> Kernel:
    return Kernel("attention_cores.cu", f"attend_on_cores<{c_type(dtype)}, {bands}>")


def _tiles_kernel(name: str, dtype: DType, bands: int, masks: bool, drops: bool) -> Kernel:
    return Kernel("attention_tiles.cu", f"{name}<{c_type(dtype)}, {bands}, {masks:d}, {drops:d}>")


def variants() -> list[Kernel]:
    """The kernels of tiles take seconds each, so every dtype tries just one number of bands."""
    found = [_rows_kernel("copy_padded", unit) for unit in _UNITS.values()]
    found += [_cores_kernel(dtype, bands) for dtype in dtypes.HALF for bands in (1, _MAX_BANDS)]
    for at, dtype in enumerate(dtypes.FLOATING):
        found += [_rows_kernel(name, c_type(dtype)) for name in ("attend_rows", "join_parts")]
        names = "attend_tiles", "differentiate_queries", "differentiate_keys"
        found += [_tiles_kernel(name, dtype, 1 + at % _MAX_BANDS, at > 1, at > 2) for name in names]
    return found


def _steps(layout: Layout | None) -> list[int]:
    """As an `Operand` has them. A dimension of size 1 broadcasts."""
    pairs = zip(layout.shape, layout.strides, strict=True) if layout else ()
    return [*(stride * (size > 1) for size, stride in pairs), 0, 0, 0, 0][:4]


class _Operands:
    """A struct that starts with an `Operand` for each layout, whose addresses each call gives."""

    def __init__(self, layouts: Sequence[Layout | None], *rest: int | float) -> None:
        fields = [field for layout in layouts for field in (0, *_steps(layout))]
        self._fields, self._addresses = [*fields, *rest], slice(0, len(fields), 5)
        self._struct = struct.Struct(
            "".join("d" if type(x) is float else "q" for x in self._fields)
        )
        self.late = Late(f"{self._struct.size}s")

    def at(self, addresses: Iterable[int | None]) -> bytes:
        self._fields[self._addresses] = [address or 0 for address in addresses]
        return self._struct.pack(*self._fields)


def _problem(layouts: Attending[Layout], scoring: Scoring) -> _Operands:
    batch, heads, queries, width = layouts.query.shape
    _, shared, keys, value_width = layouts.value.shape
    sizes = batch, heads, heads // shared, queries, keys, width, value_width, scoring.causal
    return _Operands(layouts, *sizes, scoring.threshold, float(scoring.scale), scoring.survival)


def _has_vectors(layout: Layout) -> bool:
    *steps, column_step = _steps(layout)
    vector = VECTOR_BYTES // layout.dtype.itemsize
    return column_step == 1 and not math.gcd(layout.offset, layout.shape[-1], *steps) % vector


def by_rows(gpu: Gpu, layouts: Attending[Layout], scoring: Scoring) -> Start | None:
    """None unless a warp can read a key or a value in one load."""
    dtype, _, (*_, keys, value_width), _ = layouts.value
    vectors = max(layouts.key.shape[3], value_width) * dtype.itemsize // VECTOR_BYTES
    if vectors > 32 or not all(map(_has_vectors, layouts[:3])):
        return None
    rows, lanes = math.prod(layouts.out.shape[:3]), 1 << (vectors - 1).bit_length()
    longest = _THREADS // lanes * _KEYS_IN_FLIGHT * _MIN_PART_TURNS
    parts = max(min(gpu.multiprocessors * _ROW_BLOCKS // rows, keys // longest), 1)
    kernel = _rows_kernel("attend_rows", c_type(dtype))
    return _in_parts(gpu, kernel, layouts, scoring, rows, parts, np.int32(lanes))


def on_cores(gpu: Gpu, layouts: Attending[Layout], scoring: Scoring) -> Start | None:
    """None unless tensor cores can take these operands as they are."""
    dtype, _, (batch, shared, keys, value_width), _ = layouts.value
    bands = -(-max(layouts.key.shape[3], value_width, 1) // _TILE)
    rows = math.prod(layouts.out.shape[:3])
    fits = dtype in dtypes.HALF and bands <= _MAX_BANDS and rows < 2**31 and not scoring.dropout
    if not fits or gpu.capability < HALF_CORES or not all(map(_has_vectors, layouts[:3])):
        return None
    jobs = batch * shared * -(-rows // (batch * shared * _CORE_ROWS))
    parts = max(min(gpu.multiprocessors * _MAX_BANDS // bands // jobs, keys // _MIN_CORE_KEYS), 1)
    return _in_parts(gpu, _cores_kernel(dtype, bands), layouts, scoring, jobs, parts)


def _in_parts(
    gpu: Gpu,
    kernel: Kernel,
    layouts: Attending[Layout],
    scoring: Scoring,
    jobs: int,
    parts: int,
    *numbers: np.generic,
) -> Start:
    """Each of the kernel's jobs is split along the keys, so that few of them still fill the GPU."""
    dtype, _, (*_, keys, value_width), _ = layouts.value
    problem, rows = _problem(layouts, scoring), math.prod(layouts.out.shape[:3])
    numbers += np.int64(parts), np.int64(-(-keys // parts))
    attend = gpu.prepare(kernel, jobs * parts, _THREADS, problem.late, *numbers, ADDRESS)
    if parts == 1:
        return lambda addresses, _: attend(problem.at(addresses), 0)
    kernel = _rows_kernel("join_parts", c_type(dtype))
    join = gpu.prepare(kernel, rows, _THREADS, problem.late, np.int64(parts), ADDRESS)

    def start(addresses: Attending[int], _: Gradients[int] | None) -> None:
        partials = gpu.empty(rows * parts * (2 + value_width), dtypes.widen_half(dtype))
        for launch in (attend, join):
            launch(problem.at(addresses), gpu.address(partials))

    return start


def _tiled(
    gpu: Gpu, name: str, layouts: Attending[Layout], written: Sequence[Layout], *arguments: Late
) -> Launch:
    batch, heads, rows, _ = written[0].shape
    bands = -(-max(1, *(layout.shape[3] for layout in written)) // _TILE)
    blocks = batch * heads * -(-rows // _TILE) * -(-bands // _MAX_BANDS)
    extras = layouts.mask is not None, layouts.seeds is not None
    kernel = _tiles_kernel(name, written[0].dtype, min(bands, _MAX_BANDS), *extras)
    return gpu.prepare(kernel, blocks, _THREADS, *arguments)


def by_tiles(gpu: Gpu, layouts: Attending[Layout], scoring: Scoring) -> Start:
    problem = _problem(layouts, scoring)
    attend = _tiled(gpu, "attend_tiles", layouts, [layouts.out], problem.late)
    return lambda addresses, _: attend(problem.at(addresses))


def backward(
    gpu: Gpu, layouts: Attending[Layout], grads: Gradients[Layout], scoring: Scoring
) -> Start:
    problem, gradients = _problem(layouts, scoring), _Operands(grads)
    launches = [
        _tiled(
            gpu, f"differentiate_{name}", layouts, written, problem.late, gradients.late, ADDRESS
        )
        for name, written in [("queries", [grads.query]), ("keys", [grads.key, grads.value])]
    ]

    def start(addresses: Attending[int], of_grads: Gradients[int] | None) -> None:
        assert of_grads is not None
        pulls = gpu.empty(math.prod(grads.out.shape[:3]), dtypes.widen_half(grads.out.dtype))
        for launch in launches:
            launch(problem.at(addresses), gradients.at(of_grads), gpu.address(pulls))

    return start


def padded_copy(gpu: Gpu, to: Layout, source: Layout) -> Callable[[int, int], None]:
    """Takes their addresses. Both have 4 dimensions, and where `source` ends `to` gets zeros."""
    unit = to.dtype.itemsize
    if _has_vectors(to) and _has_vectors(source):
        count, unit = VECTOR_BYTES // unit, VECTOR_BYTES
        to, source = (
            x._replace(
                shape=(*x.shape[:3], x.shape[3] // count),
                strides=(*(s // count for s in x.strides[:3]), 1),
            )
            for x in (to, source)
        )
    first, second, total = _Operands([to]), _Operands([source]), math.prod(to.shape)
    extent = np.array([*to.shape[1:], total], np.uint64).view("V32")
    arguments = first.late, second.late, extent, *map(np.uint64, source.shape[2:])
    launch = gpu.prepare(
        _rows_kernel("copy_padded", _UNITS[unit]), -(-total // _THREADS), _THREADS, *arguments
    )
    return lambda *addresses: launch(first.at(addresses[:1]), second.at(addresses[1:]))
