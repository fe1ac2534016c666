"""Rows that name a ufunc are tested against NumPy's function of that name, with no entry here."""

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.ops import TABLE
from teletensor_protocol.ops.elementwise import Gives, Ufunc
from tests.ops.harness import Case, others, sample

# The range of the last operand, where the default one will not do.
DOMAINS = {
    "sqrt": (0, 9),
    "div": (1, 9),
    "floor_divide": (1, 9),
    "remainder": (1, 9),
    "pow": (0, 2),
}


def ufunc_case(op):
    rule = op.rule
    low, high = DOMAINS.get(op.name, (-9, 9))

    def samples(make):
        def last(*shape):
            return make(*shape, low=low, high=high)

        for shape in [(3, 5), (), (0, 3)]:
            yield sample(*(make(*shape) for _ in range(rule.arity - 1)), last(*shape))
        if rule.arity == 2:
            number = True if make.dtype == dtypes.bool_ else 2
            yield sample(make(2, 1, 4), last(3, 1))
            yield sample(make(3, 5), number)
            yield sample(number, last(3, 5))

    def reference(*operands):
        if rule.gives is Gives.INEXACT:
            operands = [np.asarray(x) * np.float64(1) for x in operands]
        return getattr(np, rule.function)(*operands)

    def bad(make):
        if rule.arity == 2:
            yield ValueError, sample(make(2, 3), make(4))

    exact = rule.gives is Gives.BOOL
    refuses = others(rule.takes)
    return Case(
        op.name, op.name, rule.takes, samples, reference, 0 if exact else 8, 1, refuses, bad
    )


def tensors(make):
    return [sample(make(*shape)) for shape in [(3, 5), (2, 3, 4), (), (0, 3)]]


def conversions(make):
    return [sample(make(3, 5, low=0), dtype=dtype) for dtype in dtypes.ALL]


def convert(x, dtype):
    return (x if dtype.kind in "cb" else x.real).astype(dtype)


CASES = [
    *(ufunc_case(op) for op in TABLE.values() if isinstance(op.rule, Ufunc)),
    Case("clone", "copy", dtypes.ALL, tensors, np.copy),
    Case("to", "copy", dtypes.ALL, conversions, convert),
]
