from collections.abc import Iterator
from typing import Any

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops import creation as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.convert import number_as, store
from teletensor_worker.ops.registry import implements

_BLOCK = 1 << 22


def blocks(vector: Array) -> Iterator[tuple[int, Array]]:
    """Cuts an output into runs, each with its position, to keep scratch small."""
    for start in range(0, vector.size, _BLOCK):
        yield start, vector[start : start + _BLOCK]


@implements(rows.zeros, zeroed=True)
def zeros(backend: Backend, outputs: list[Array], **attrs: Any) -> None:
    """Allocating it was all there is to do."""


@implements(rows.arange)
def arange(backend: Backend, outputs: list[Array], start: float, step: float, **attrs: Any) -> None:
    dtype = dtypes.int64 if isinstance(start + step, int) else dtypes.float64
    for first, block in blocks(outputs[0]):
        counts = backend.xp.arange(first, first + block.size, dtype=dtype)
        store(backend, block, counts * number_as(step, dtype) + number_as(start, dtype))


@implements(rows.linspace)
def linspace(
    backend: Backend, outputs: list[Array], start: Number, end: Number, *, count: int, dtype: DType
) -> None:
    """Measures from the nearer end, so that a symmetric range gives symmetric values."""
    xp, (out,) = backend.xp, outputs
    wide = dtypes.promote(dtype, dtypes.float64)
    low, high = number_as(start, wide), number_as(end, wide)
    step = (high / 2 - low / 2) / max(count - 1, 1) * 2  # Halved, lest the difference overflow.
    for first, block in blocks(out):
        at = xp.arange(first, first + block.size, dtype=dtypes.float64)
        values = xp.where(at < count // 2, low + at * step, high - (count - 1 - at) * step)
        store(backend, block, values)
    # A double cannot hold every integer, and a single step is `start`.
    out[-1:].fill(number_as(end, dtype))
    out[:1].fill(number_as(start, dtype))
