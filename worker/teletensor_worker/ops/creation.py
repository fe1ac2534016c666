from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops import creation as rows
from teletensor_worker.backend import Array, Backend
from teletensor_worker.ops.convert import number_as, store
from teletensor_worker.ops.registry import implements

_BLOCK = 1 << 22


def _blocks(out: Array) -> Iterator[tuple[int, Array]]:
    """A new output as runs of real numbers, each with its position, to keep scratch small."""
    flat = out.reshape(-1).view(dtypes.real_part(out.dtype))
    for start in range(0, flat.size, _BLOCK):
        yield start, flat[start : start + _BLOCK]


@implements(rows.zeros, zeroed=True)
def zeros(backend: Backend, outputs: list[Array], **attrs: Any) -> None:
    """Allocating it was all there is to do."""


@implements(rows.arange)
def arange(backend: Backend, outputs: list[Array], start: float, step: float, **attrs: Any) -> None:
    dtype = dtypes.int64 if isinstance(start + step, int) else dtypes.float64
    for first, block in _blocks(outputs[0]):
        counts = backend.xp.arange(first, first + block.size, dtype=dtype)
        store(backend, block, counts * number_as(step, dtype) + number_as(start, dtype))


@implements(rows.linspace)
def linspace(
    backend: Backend, outputs: list[Array], start: Number, end: Number, *, count: int, dtype: DType
) -> None:
    """Measures from the nearer end, so that both ends are exact."""
    xp, (out,) = backend.xp, outputs
    wide = dtypes.promote(dtype, dtypes.float64)
    low, high = number_as(start, wide), number_as(end, wide)
    step = high / max(count - 1, 1) - low / max(count - 1, 1)
    if np.isfinite(high - low):
        step = (high - low) / max(count - 1, 1)
    for first in range(0, count, _BLOCK):
        at = xp.arange(first, min(first + _BLOCK, count), dtype=dtypes.float64)
        values = xp.where(at < count // 2, low + at * step, high - (count - 1 - at) * step)
        store(backend, out[first : first + _BLOCK], values)
    # A double cannot hold every integer, and one step is `start` alone.
    out[-1:].fill(number_as(end, dtype))
    out[:1].fill(number_as(start, dtype))


@implements(rows.rand)
def rand(backend: Backend, outputs: list[Array], seed: int, **attrs: Any) -> None:
    generator = backend.random_generator(seed % 2**64)
    for _, block in _blocks(outputs[0]):
        # Cut to the dtype's precision, since rounding to it could give 1.
        steps = 2.0 ** (ml_dtypes.finfo(block.dtype).nmant + 1)  # type: ignore[no-untyped-call]
        store(
            backend, block, backend.xp.floor(generator.random(block.size) * steps) % steps / steps
        )


@implements(rows.randn)
def randn(backend: Backend, outputs: list[Array], seed: int, **attrs: Any) -> None:
    generator = backend.random_generator(seed % 2**64)
    for _, block in _blocks(outputs[0]):
        draws = generator.standard_normal(block.size, dtype=dtypes.widen_half(block.dtype))
        if outputs[0].dtype in dtypes.COMPLEX:
            draws *= draws.dtype.type(np.sqrt(0.5))
        store(backend, block, draws)
