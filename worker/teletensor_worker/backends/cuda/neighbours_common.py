"""What the launches of a nearest-neighbour search share. See neighbours.cuh."""

from __future__ import annotations

import functools
import struct
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda.kernel import Kernel, c_type

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

# Fixed by the kernels.
THREADS = 256
TEAM = 8
VECTOR_BYTES = 16

QUERY_MULTIPLE = 8  # Aligns each row of products, for the tensor cores and for vector loads.


@functools.cache
def kernel(source: str, name: str, *arguments: DType | int) -> Kernel:
    words = (str(each) if isinstance(each, int) else c_type(each) for each in arguments)
    return Kernel(source, f"{name}<{', '.join(words)}>")


def by_value(codes: str, *fields: float) -> npt.NDArray[np.void]:
    """A struct as a kernel's argument. `codes` are those of the `struct` module."""
    packed = struct.pack(f"={codes}", *fields)
    return np.frombuffer(packed, f"V{len(packed)}")


def mask_argument(gpu: Gpu, mask: Array | None) -> npt.NDArray[np.void]:
    """The `Mask` of neighbours.cuh."""
    if mask is None:
        return by_value("4q", 0, 0, 0, 0)
    return by_value("4q", gpu.address(mask), len(mask), *mask.strides)


def is_in_vectors(gpu: Gpu, x: Array) -> bool:
    """Whether each row is a run of whole, aligned vectors."""
    spans = (gpu.address(x), x.strides[0], x.shape[1] * x.itemsize)
    return x.strides[1] == x.itemsize and not any(span % VECTOR_BYTES for span in spans)
