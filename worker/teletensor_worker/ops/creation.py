from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from teletensor_protocol import dtypes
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
