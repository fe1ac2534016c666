import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, others, sample


def products(make):
    for a, b in [
        ((3, 4), (4, 5)),
        ((4,), (4,)),
        ((4,), (2, 4, 5)),
        ((3, 4), (4,)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((3, 0), (0, 5)),
        ((0, 4), (4, 5)),
    ]:
        yield sample(make(*a, low=-3, high=3), make(*b, low=-3, high=3))


def misfits(make):
    yield ValueError, sample(make(3, 4), make(5, 2))
    yield ValueError, sample(make(), make(3))
    yield ValueError, sample(make(2, 3, 4), make(3, 4, 5))


CASES = [
    Case(
        "matmul",
        "matmul",
        dtypes.NUMERIC,
        products,
        np.matmul,
        ulps=2,
        scale=20,
        refuses=others(dtypes.NUMERIC),
        bad=misfits,
    )
]
