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


def spans(make):
    for args in [(0, 8, 5), (9, 1, 3), (3, 7, 1), (3, 7, 0), (1, 2, 9)]:
        yield sample(*args, dtype=make.dtype)
    if make.dtype in dtypes.INEXACT:
        yield sample(-0.1, 0.7, 12, dtype=make.dtype)
    if make.dtype in dtypes.COMPLEX:
        yield sample(1j, 2 - 1j, 4, dtype=make.dtype)


def bad_spans(make):
    yield ValueError, sample(0, 1, -1)
    yield TypeError, sample(0, 1, 2.0)
    yield TypeError, sample(0, 1j, 2, dtype=make.dtype)


def powers(make):
    yield sample(0, 2, 3, dtype=make.dtype)
    yield sample(0, 6, 7, 2, dtype=make.dtype)
    yield sample(0, 2, 0, dtype=make.dtype)
    if make.dtype in dtypes.INEXACT:
        yield sample(-1, 0.5, 4, dtype=make.dtype)


def in_double_precision(function):
    return lambda *args, dtype: function(*args).astype(dtype)


def logspace(start, end, steps, base=10):
    return np.logspace(start, end, steps, base=base)


def eyes(make):
    return [sample(*sizes, dtype=make.dtype) for sizes in [(3,), (2, 5), (5, 2), (0,), (0, 3)]]


def bad_eyes(make):
    return [(ValueError, sample(-1)), (ValueError, sample(2, -1)), (TypeError, sample(2.0))]


def strided(make):
    for size, stride in [((2, 3), (1, 2)), ((2, 3), (0, 5)), ((), ()), ((0, 3), (3, 1))]:
        yield sample(size, stride, dtype=make.dtype)


def bad_strided(make):
    return [(ValueError, sample((2, 3), stride)) for stride in [(1,), (-1, 1), (2**62, 1)]]


def models(*values):
    def samples(make):
        for shape in [(3, 5), (), (0, 3)]:
            yield sample(make(*shape), *values)
        yield sample(make(2), *values, dtype=dtypes.int16)

    return samples


def cleared(name):
    """PyTorch leaves whatever was in memory."""
    return lambda torch, *args, **kwargs: getattr(torch, name)(*args, **kwargs).zero_()


def filling(name, row, samples, reference, **options):
    pytorch = cleared(name) if name.startswith("empty") else None
    return Case(name, row, dtypes.ALL, samples, reference, pytorch=pytorch, **options)


def spacing(name, samples, reference, ulps):
    options = {"ulps": ulps, "scale": 1, "refuses": (dtypes.bool_,), "bad": bad_spans}
    return Case(
        name, "linspace", dtypes.NUMERIC, samples, in_double_precision(reference), **options
    )


CASES = [
    filling("zeros", "zeros", shapes(), np.zeros, bad=bad_shapes()),
    filling("empty", "zeros", shapes(), np.zeros, bad=bad_shapes()),
    filling("ones", "copy", shapes(), np.ones, bad=bad_shapes()),
    filling("full", "copy", shapes(7), np.full, bad=bad_shapes(7)),
    filling("zeros_like", "zeros", models(), np.zeros_like),
    filling("empty_like", "zeros", models(), np.zeros_like),
    filling("ones_like", "copy", models(), np.ones_like),
    filling("full_like", "copy", models(7), np.full_like),
    filling("eye", None, eyes, np.eye, bad=bad_eyes),
    filling(
        "empty_strided",
        None,
        strided,
        lambda size, stride, dtype: np.zeros(size, dtype),
        bad=bad_strided,
    ),
    Case("arange", "arange", COUNTABLE, ranges, arange, bad=bad_ranges),
    spacing("linspace", spans, np.linspace, 1),
    spacing("logspace", powers, logspace, 4),
]
