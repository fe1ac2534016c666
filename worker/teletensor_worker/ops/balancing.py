"""Scales matrices by powers of two, for cuBLAS's batched LU.

That squares the parts of a complex pivot, which leaves the range long before the pivot does.
"""

from teletensor_protocol import dtypes
from teletensor_worker.backends.base import Array, Backend

_OF_ZERO = -(1 << 12)  # An exponent below any number's.


def is_needed(backend: Backend, a: Array) -> bool:
    return backend.gpu is not None and a.dtype in dtypes.COMPLEX and a.size > 0


def balance(backend: Backend, a: Array) -> tuple[Array, Array, Array]:
    """`a` with a greatest element near 1 in each row and column, and the exponents taken out."""
    xp = backend.xp
    sizes = xp.maximum(xp.abs(a.real), xp.abs(a.imag))
    exponents = xp.where(sizes == 0, _OF_ZERO, xp.frexp(sizes)[1])
    of_rows = exponents.max(-1, keepdims=True)
    of_columns = (exponents - of_rows).max(-2, keepdims=True)
    return shrunk(backend, a, of_rows + of_columns), of_rows, of_columns


def shrunk(backend: Backend, x: Array, exponents: Array) -> Array:
    """`x / 2**exponents`, where the power itself may be out of range."""
    xp = backend.xp
    real = xp.ldexp(x.real, -exponents)
    result = xp.empty(real.shape, x.dtype)
    result.real, result.imag = real, xp.ldexp(x.imag, -exponents)
    return result
