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
    exponents = _exponents(backend, a)
    of_rows = exponents.max(-1, keepdims=True)
    of_columns = (exponents - of_rows).max(-2, keepdims=True)
    return shrunk(backend, a, of_rows + of_columns), of_rows, of_columns


def lift(backend: Backend, b: Array, of_rows: Array) -> tuple[Array, Array]:
    """A right-hand side for `balance`'s matrix, and the exponents taken out of its columns.

    A small column would underflow. A large one is left, or its small elements would.
    """
    greatest = (_exponents(backend, b) - of_rows).max(-2, keepdims=True)
    of_columns = backend.xp.minimum(greatest, 0)
    return shrunk(backend, b, of_rows + of_columns), of_columns


def shrunk(backend: Backend, x: Array, exponents: Array) -> Array:
    """`x / 2**exponents`, where the power itself may be out of range."""
    xp = backend.xp
    real = xp.ldexp(x.real, -exponents)
    result = xp.empty(real.shape, x.dtype)
    result.real, result.imag = real, xp.ldexp(x.imag, -exponents)
    return result


def _exponents(backend: Backend, x: Array) -> Array:
    xp = backend.xp
    sizes = xp.maximum(xp.abs(x.real), xp.abs(x.imag))
    return xp.where(sizes == 0, _OF_ZERO, xp.frexp(sizes)[1])
