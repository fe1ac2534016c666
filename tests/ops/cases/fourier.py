import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, differing, others, sample

NO_HALVES = tuple(dtype for dtype in dtypes.ALL if dtype not in dtypes.HALF)


def along_one(make):
    yield sample(make(8))
    yield sample(make(3, 7))
    yield sample(make(5, 2, 3), None, 0, "ortho")
    yield sample(make(2, 6), 3, -1, "forward")
    yield sample(make(3, 2), 10, 0, "backward")
    yield sample(make(4), 1)
    yield differing("Fourier transforms", sample(make(0, 4)))


def along_several(make):
    yield sample(make(3, 4, 5))
    yield sample(make(3, 4, 5), (6, 3), (1, 2))
    yield sample(make(3, 4, 5), None, (2, 0), "ortho")
    yield sample(make(3, 4), (-1, 5), (0, 1), "forward")


def bad_for_one(make):
    yield IndexError, sample(make())
    yield IndexError, sample(make(3), None, 1)
    yield ValueError, sample(make(3), 0)
    yield ValueError, sample(make(3, 0))
    yield ValueError, sample(make(3), norm="sideways")


def bad_for_several(make):
    yield ValueError, sample(make(3, 4), None, (0, -2))
    yield ValueError, sample(make(3, 4), (3,), (0, 1))
    yield ValueError, sample(make(3, 4), None, ())


def transform(name, row):
    takes = dtypes.REAL if row == "rfft" else dtypes.ALL
    several = name.endswith("n")
    return Case(
        f"fft.{name}",
        row,
        tuple(dtype for dtype in takes if dtype in NO_HALVES),
        along_several if several else along_one,
        lambda x, *args: getattr(np.fft, name)(x.astype(np.result_type(x, np.float64)), *args),
        ulps=8,
        scale=50,
        refuses=others(takes),
        bad=bad_for_several if several else bad_for_one,
    )


def shifts(make):
    yield sample(make(4, 5))
    yield sample(make(3, 4, 5), (0, -1))
    yield sample(make(2, 7), 1)


def frequencies(make):
    for n in (1, 6, 7):
        yield sample(n, 0.25, dtype=make.dtype)


def frequency_case(name):
    def reference(n, d, dtype):
        return getattr(np.fft, name)(n, d)

    return Case(f"fft.{name}", None, (dtypes.float32, dtypes.float64), frequencies, reference, 2)


CASES = [
    *(transform(name, "fft") for name in ("fft", "ifft", "fftn", "ifftn")),
    *(transform(name, "rfft") for name in ("rfft", "ihfft", "rfftn")),
    *(transform(name, "irfft") for name in ("irfft", "hfft", "irfftn")),
    *map(frequency_case, ("fftfreq", "rfftfreq")),
    Case("fft.fftshift", None, (dtypes.float32,), shifts, np.fft.fftshift),
    Case("fft.ifftshift", None, (dtypes.float32,), shifts, np.fft.ifftshift),
]
