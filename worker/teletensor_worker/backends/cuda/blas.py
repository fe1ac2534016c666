"""Matrix products straight from cuBLAS, which takes more layouts and dtypes than cupy.matmul."""

import cupy
import numpy as np

from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda.gpu import pointer

# From library_types.h and cublas_api.h.
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_AS_IS, _TRANSPOSED = 0, 1
_SUM_IN_FLOAT32, _SUM_IN_FLOAT64 = 68, 70
_ANY_ALGORITHM = -1
_NO_REDUCED_PRECISION = 16  # Else a sum that is split among blocks may be finished in float16.


class Blas:
    """A handle on the current device, for the life of the process."""

    def __init__(self) -> None:
        from cupy_backends.cuda.libs import cublas  # This loads the library.

        self._cublas, self._handle = cublas, cublas.create()
        cublas.setMathMode(self._handle, _NO_REDUCED_PRECISION)

    def operand(self, x: Array, dtype: DType) -> Array:
        """A matrix as `dots` takes it: `x` itself if its rows are runs of `dtype`, else a copy."""
        pitch, step = (stride // x.itemsize for stride in x.strides)
        if x.dtype == dtype and step == 1 and x.shape[1] <= pitch < 2**31:
            return x
        copy: Array = cupy.empty(x.shape, dtype)
        cupy.copyto(copy, x, casting="unsafe")
        return copy

    def dots(self, a: Array, b: Array, out: Array) -> None:
        """out = a @ b.T, summed in float32 or wider. cuBLAS sees each matrix transposed."""
        double = a.dtype == np.float64
        one, zero = (np.array(value, np.float64 if double else np.float32) for value in (1, 0))
        self._cublas.gemmEx(
            *(self._handle, _TRANSPOSED, _AS_IS, len(b), len(a), a.shape[1]),
            *(one.ctypes.data, *_matrix(b), *_matrix(a), zero.ctypes.data, *_matrix(out)),
            *(_SUM_IN_FLOAT64 if double else _SUM_IN_FLOAT32, _ANY_ALGORITHM),
        )


def _matrix(x: Array) -> tuple[int, int, int]:
    return pointer(x).ptr, _TYPES[x.dtype.name], max(x.strides[0] // x.itemsize, x.shape[1])
