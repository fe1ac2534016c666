import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, sample

COUNTABLE = dtypes.INTEGER + dtypes.FLOATING


def shapes(*values):
    sizes = [(3, 5), (), (2, 0, 3)]
    return lambda make: [sample(size, *values, dtype=make.dtype) for size in sizes]


def bad_shapes(*values):
    return lambda make: [
        (ValueError, sample((2, -1), *values)),
        (ValueError, sample((2**40, 2**40), *values)),
        (ValueError, sample((1,) * 33, *values)),
        (TypeError, sample((2.0,), *values)),
        (TypeError, sample((2,), *values, dtype=object)),
        (TypeError, sample((2,), *values, device="cuda")),
    ]


def ranges(make):
    for bounds in [(7,), (0,), (2, 11, 3), (9, 1, -2)]:
        yield sample(*bounds, dtype=make.dtype)
    if make.dtype in dtypes.FLOATING:
        yield sample(-1.0, 1.0, 0.25, dtype=make.dtype)


def bad_ranges(make):
    for bounds in [(0, 5, 0), (5, 0), (float("inf"),)]:
        yield ValueError, sample(*bounds)
    yield ValueError, sample(300, dtype=dtypes.uint8)


def arange(*bounds, dtype):
    return np.arange(*bounds).astype(dtype)


CASES = [
    Case("zeros", "zeros", dtypes.ALL, shapes(), np.zeros, bad=bad_shapes()),
    Case("empty", "zeros", dtypes.ALL, shapes(), np.zeros, bad=bad_shapes()),
    Case("ones", "copy", dtypes.ALL, shapes(), np.ones, bad=bad_shapes()),
    Case("full", "copy", dtypes.ALL, shapes(7), np.full, bad=bad_shapes(7)),
    Case("arange", "arange", COUNTABLE, ranges, arange, bad=bad_ranges),
]
