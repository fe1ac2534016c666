"""Chooses how attention runs, and launches the two ways that are our own.

| Way | For |
|---|---|
| attention_rows.cu | Few queries, or so little work that a plan would never pay for itself |
| cuDNN | The rest, in half precision |
| attention_tiles.cu | Whatever neither takes |
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda import cudnn_attention
from teletensor_worker.backends.cuda.kernel import VECTOR_BYTES, Kernel, c_type
from teletensor_worker.backends.layers import Attending, Gradients, Scoring

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_FEW_QUERIES = 4
_LITTLE_WORK = 1 << 25  # In multiplications. It takes about as long as one of cuDNN's calls.
_ROW_THREADS, _KEYS_IN_FLIGHT = 128, 4
_ROW_BLOCKS = 8  # On each multiprocessor, to keep the memory busy.
_MIN_PART_TURNS = 4  # A shorter part of the keys gains less than joining it costs.
_TILE_THREADS, _TILE_ROWS, _TILE_COLUMNS = 256, 64, 128

_SOURCES = {
    "attend_rows": "attention_rows.cu",
    "join_parts": "attention_rows.cu",
    "attend_tiles": "attention_tiles.cu",
    "differentiate_queries": "attention_tiles.cu",
    "differentiate_keys": "attention_tiles.cu",
}
_KERNELS = {
    (name, dtype): Kernel(source, f"{name}<{c_type(dtype)}>")
    for name, source in _SOURCES.items()
    for dtype in dtypes.FLOATING
}
_PROBLEM, _GRADIENTS = struct.Struct("=44q2d"), struct.Struct("=20q")


def variants() -> list[Kernel]:
    return list(_KERNELS.values())


def _operands(gpu: Gpu, arrays: Iterable[Array | None]) -> list[int]:
    """The fields of an `Operand` for each. A dimension of size 1 broadcasts."""
    fields = []
    for x in arrays:
        if x is None:
            fields += [0] * 5
        else:
            steps = [s // x.itemsize * (n > 1) for n, s in zip(x.shape, x.strides, strict=True)]
            fields += [gpu.address(x), *steps, *[0] * (4 - x.ndim)]
    return fields


def _by_value(packed: bytes) -> Array:
    return np.frombuffer(packed, f"V{len(packed)}")


def _problem(operands: list[int], arrays: Attending, scoring: Scoring) -> Array:
    (batch, heads, queries, width), (_, shared, keys, value_width) = (
        arrays.query.shape,
        arrays.value.shape,
    )
    sizes = batch, heads, heads // shared, queries, keys, width, value_width, scoring.causal
    numbers = scoring.threshold, scoring.scale, scoring.survival
    return _by_value(_PROBLEM.pack(*operands, *sizes, *numbers))


def _is_small(arrays: Attending) -> bool:
    work = arrays.query.size * arrays.key.shape[2]
    return bool(arrays.query.shape[2] <= _FEW_QUERIES or work <= _LITTLE_WORK)


def _team_lanes(operands: list[int], arrays: Attending) -> int:
    """How many lanes read one key in `attend_rows`, or 0 if it cannot read these arrays."""
    vector, widths = VECTOR_BYTES // arrays.key.itemsize, (arrays.key.shape[3], arrays.out.shape[3])
    for at in range(0, 15, 5):
        address, *steps, column_step = operands[at : at + 5]
        if column_step != 1 or address % VECTOR_BYTES or math.gcd(*steps, *widths) % vector:
            return 0
    lanes: int = 1 << (max(widths) // vector - 1).bit_length()
    return lanes if lanes <= 32 else 0


def _by_rows(gpu: Gpu, problem: Array, arrays: Attending, lanes: int) -> None:
    dtype: DType = arrays.out.dtype
    rows, turn = math.prod(arrays.out.shape[:3]), _ROW_THREADS // lanes * _KEYS_IN_FLIGHT
    room = gpu.multiprocessors * _ROW_BLOCKS // rows
    parts = max(min(room, arrays.key.shape[2] // (turn * _MIN_PART_TURNS)), 1)
    partials = None
    if parts > 1:
        partials = gpu.empty(rows * parts * (2 + arrays.out.shape[3]), dtypes.widen_half(dtype))
    arguments = problem, np.int32(lanes), np.int64(parts), partials
    gpu.launch(_KERNELS["attend_rows", dtype], rows * parts, _ROW_THREADS, *arguments)
    if parts > 1:
        gpu.launch(_KERNELS["join_parts", dtype], rows, _ROW_THREADS, problem, *arguments[2:])


def _by_tiles(gpu: Gpu, name: str, written: list[Array], *arguments: Array) -> None:
    batch, heads, rows, _ = written[0].shape
    columns = max(1, *(x.shape[3] for x in written))
    blocks = batch * heads * -(-rows // _TILE_ROWS) * -(-columns // _TILE_COLUMNS)
    gpu.launch(_KERNELS[name, written[0].dtype], blocks, _TILE_THREADS, *arguments)


def forward(gpu: Gpu, arrays: Attending, scoring: Scoring) -> None:
    small = _is_small(arrays)
    if small or not cudnn_attention.run(gpu, arrays, None, scoring):
        operands = _operands(gpu, arrays)
        problem = _problem(operands, arrays, scoring)
        if small and (lanes := _team_lanes(operands, arrays)):
            _by_rows(gpu, problem, arrays, lanes)
        else:
            _by_tiles(gpu, "attend_tiles", [arrays.out], problem)


def backward(gpu: Gpu, arrays: Attending, grads: Gradients, scoring: Scoring) -> None:
    if _is_small(arrays) or not cudnn_attention.run(gpu, arrays, grads, scoring):
        problem = _problem(_operands(gpu, arrays), arrays, scoring)
        pulls = gpu.empty(math.prod(arrays.out.shape[:3]), dtypes.widen_half(arrays.out.dtype))
        arguments = problem, _by_value(_GRADIENTS.pack(*_operands(gpu, grads))), pulls
        _by_tiles(gpu, "differentiate_queries", [grads.query], *arguments)
        _by_tiles(gpu, "differentiate_keys", [grads.key, grads.value], *arguments)
