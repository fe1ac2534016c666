"""Runs a call on huge and tiny data, and compares it with the same call where nothing overflows.

For narrow dtypes that is in double precision. Doubles are scaled to about 1 by a power of two.
"""

import math

import ml_dtypes
import numpy as np

import teletensor as tt
import teletensor.array_api as xp
from teletensor_protocol import dtypes
from tests.extremes.cases import BY_SINGULAR_VECTORS, DEGREES, NEEDS_ROOM
from tests.support.arrays import wide

SHAPE = (6, 12)


def square(x):
    corner = x[:, :6]
    return corner.where(tt.eye(6, dtype=tt.bool, device=x.device), corner * 0.0625)


def definite(x):
    upper = square(x).triu(1)
    return upper + upper.mH + x.real.diagonal().abs().diag()


def running_statistics(x):
    """A hundredth of a variance may be in range where the whole is not."""
    mean, var = x.new_zeros(6), x.new_zeros(6)
    tt.nn.functional.batch_norm(x.T, mean, var, training=True, momentum=0.01)
    return mean, var


NAMES = {
    "tt": tt,
    "xp": xp,
    "F": tt.nn.functional,
    "L": tt.linalg,
    "S": tt.special,
    "inf": math.inf,
    "square": square,
    "definite": definite,
    "image": lambda x: x.reshape(1, 2, 3, 12),
    "running_statistics": running_statistics,
    "bins": lambda x: tt.arange(12, device=x.device) % 2,
    "steps": lambda x: (x[0].real.abs() * 0.0625).cumsum(0),
}


def function(call):
    return eval(f"lambda x, y, u: {call}", NAMES)


def exponents(call, dtype):
    """The greatest, where squares are far out of range and just so, and near the least."""
    top = ml_dtypes.finfo(dtype).maxexp
    if call in BY_SINGULAR_VECTORS and dtype != dtypes.float16:
        return [top - 28, top // 2 + 1, -top // 2 - 8, -top + 28]
    if call in NEEDS_ROOM or dtype.kind == "c":
        large = [top // 2 - 4] if DEGREES[call] == 2 else [top - 8, top // 2 + 1]
    else:
        large = [top, top * 4 // 5, top // 2 + 1, top // 2]
    small = [] if dtype == dtypes.float16 else [-top // 2 - 8, -top * 4 // 5]
    return [*large, *small, -top + 12]


def operands(dtype):
    """Below 1. Rows have one sign, halves that cancel, an element that stands out, or no order."""
    rng = np.random.default_rng(0)

    def parts():
        signs = rng.choice([-1, 1], SHAPE)
        signs[0], signs[1], signs[2] = 1, np.repeat([1, -1], 6), [-1, *[1] * 11]
        sizes = rng.uniform(0.55, 0.98, SHAPE)
        sizes[3, 1:] /= 16
        sizes[3, 3] *= 16
        return signs * sizes

    return [(parts() + 1j * parts() if dtype.kind == "c" else parts()).astype(dtype) for _ in "xyu"]


def scaled(values, exponent):
    with np.errstate(all="ignore"):
        values, exponent = np.asarray(wide(values)) * 2.0 ** (exponent % 1), math.floor(exponent)
        if values.dtype.kind != "c":
            return np.ldexp(values, exponent)
        parts = np.stack([values.real, values.imag], -1)
        return np.ldexp(parts, exponent).view(values.dtype)[..., 0]


def results(function, arrays, device):
    found = function(*(tt.tensor(x, device=device) for x in arrays))
    return [x.numpy() for x in (found if isinstance(found, tuple | list) else [found])]


def wrong(actual, expected, dtype, *, by_element=False):
    """Where the answer is in range, and is missed by far more than rounding would."""
    limits = ml_dtypes.finfo(dtype)
    tolerance = max(8 * float(limits.eps), 1e-3)
    actual, expected = (np.stack([x.real, x.imag]) * 1.0 for x in map(wide, (actual, expected)))
    with np.errstate(all="ignore"):
        sizes = np.abs(expected).max(0)
        counts = sizes < float(limits.max) * (1 - tolerance)
        sizes = sizes if by_element else sizes.max(initial=0, where=counts)
        allowed = np.maximum(tolerance * sizes, float(limits.tiny))
        return counts & ~(np.abs(actual - expected) <= allowed).all(0)


def misses(call, dtype, plain, ways):
    """`ways` has a wrapper and a device for each name. Dtypes that the call refuses have none."""
    is_widest, degree = dtypes.real_part(dtype) == dtypes.float64, DEGREES[call]
    if is_widest and degree is None:
        return []
    reference, (*units, u), found = function(call), operands(dtype), []
    try:
        at_one = results(reference, [*units, u], plain)
    except TypeError:
        if dtype == dtypes.float32:
            raise
        return []
    functions = {name: wrap(reference) for name, (wrap, _) in ways.items()}
    for exponent in exponents(call, dtype):
        given = [*(scaled(x, exponent).astype(dtype) for x in units), u]
        if is_widest:
            expected = [scaled(x, exponent * degree) for x in at_one]
        else:
            expected = results(reference, map(wide, given), plain)
        for name, (_, device) in ways.items():
            for ours, right in zip(results(functions[name], given, device), expected, strict=True):
                if (bad := wrong(ours, right, dtype)).any():
                    values = f"{wide(ours)[bad][0]:.3g} for {right[bad][0]:.3g}"
                    found.append(f"{call} in {dtype}, {name}, at 2 ** {exponent}: {values}")
    return found
