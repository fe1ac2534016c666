"""What the launches of a nearest-neighbour search share. See neighbours.cuh."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.cuda.kernel import VECTOR_BYTES, Kernel, Late, c_type
from teletensor_worker.backends.cuda.space import ceil_div

# Fixed by the kernels.
THREADS = 256
TEAM = 8

QUERY_MULTIPLE = 8  # Aligns each row of products, for the tensor cores and for vector loads.


MASK = Late("4q")  # The `Mask` of neighbours.cuh, which is its address and `mask_fields`.
_ALIGNMENT = 256


class Measured(NamedTuple):
    """The addresses of a `Queries`."""

    points: int
    squares: int
    norms: int


@functools.cache
def kernel(source: str, name: str, *arguments: DType | int) -> Kernel:
    words = (str(each) if isinstance(each, int) else c_type(each) for each in arguments)
    return Kernel(source, f"{name}<{', '.join(words)}>" if arguments else name)


def mask_fields(mask: Layout | None) -> tuple[int, ...]:
    """Those that follow its address."""
    return (0, 0, 0) if mask is None else (mask.shape[0], *mask.strides)


def is_in_vectors(x: Layout) -> bool:
    """Whether each row is a run of whole, aligned vectors."""
    spans = (x.offset, x.strides[0], x.shape[1])
    return x.strides[1] == 1 and not any(n * x.dtype.itemsize % VECTOR_BYTES for n in spans)


def side_by_side(*sizes: int) -> list[int]:
    """Where runs of so many bytes start in one piece of scratch, and where that ends."""
    rounded = (ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in sizes)
    return list(itertools.accumulate(rounded, initial=0))
