"""The formulas of complex numbers. What they build on is NumPy's, or in `complex_functions.cuh`."""

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import COMPLEX
from teletensor_protocol.ops import elementwise as rows
from teletensor_worker.backends import symbols
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.namespace import Namespace
from teletensor_worker.ops.formulas import Formula, formula


def _joined(real: Array, imag: Array) -> Array:
    """`real + 1j * imag` would lose the sign of a zero, and make NaN of an infinity."""
    dtype = dtypes.promote(real.dtype, dtypes.complex64)
    if isinstance(real, symbols.Symbol):
        return symbols.call("joined", dtype, real, imag)
    z = np.empty(real.shape, dtype)
    z.real, z.imag = real, imag
    return z


@formula(rows.sgn, of=COMPLEX)
def direction(xp: Namespace, z: Array) -> Array:
    """Scaled first, since the magnitude may overflow. Complex division could, too."""
    size = xp.maximum(xp.abs(z.real), xp.abs(z.imag))
    size = xp.where(xp.isfinite(size), size, 1)
    z = _joined(z.real / size, z.imag / size)
    return xp.where(size == 0, 0, z / xp.abs(z))


@formula(rows.expm1, of=COMPLEX)
def expm1(xp: Namespace, z: Array) -> Array:
    """`exp(z) - 1` cancels near 0. NumPy's is `near`, which fails at infinity."""
    x, y = z.real, z.imag
    near = _joined(xp.expm1(x) * xp.cos(y) - 2 * xp.square(xp.sin(y / 2)), xp.exp(x) * xp.sin(y))
    return xp.where((xp.abs(z) < 1) & (z != 0), near, xp.exp(z) - 1)


@formula(rows.log1p, of=COMPLEX)
def log1p(xp: Namespace, z: Array) -> Array:
    """NumPy's adds the 1, which loses a small real part."""
    x, y = z.real, z.imag
    far = xp.log(_joined(1 + x, y))
    near = xp.log1p(x * (2 + x) + y * y) / 2
    return _joined(xp.where(xp.abs(z) < 0.5, near, far.real), far.imag)


@formula(rows.tanh, of=COMPLEX, cuda="tanh")
def tanh(xp: Namespace, z: Array) -> Array:
    """At infinity, the Array API standard's zero has the imaginary part's sign. C's does not."""
    value = xp.tanh(z)
    return _joined(value.real, xp.where(xp.isinf(z.real), xp.copysign(0, z.imag), value.imag))


@formula(rows.sigmoid, of=COMPLEX)
def sigmoid(xp: Namespace, z: Array) -> Array:
    small = xp.exp(xp.where(z.real < 0, z, -z))
    return xp.divide(xp.where(z.real < 0, small, 1), 1 + small)


def _on_truths(function: str) -> Formula:
    return lambda xp, *operands: getattr(xp, function)(*(x != 0 for x in operands))


for _op in (rows.logical_not, rows.logical_and, rows.logical_or, rows.logical_xor):
    formula(_op, of=COMPLEX)(_on_truths(_op.name))
