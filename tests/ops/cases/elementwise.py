"""Rows that name a ufunc are tested against NumPy's function of that name, with no entry here."""

import dataclasses
import functools
import itertools

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.ops import TABLE, special
from teletensor_protocol.ops.elementwise import Gives, Ufunc
from tests.ops.harness import Case, differing, others, sample

DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")
TRAPS = ("trunc_divide", "fmod")  # PyTorch can die of the least integer over -1.

# The range of the last operand, where the default one will not do.
DOMAINS = {
    **dict.fromkeys(["div", "reciprocal", "addcdiv", *DIVISIONS], (1, 9)),
    **dict.fromkeys(["sqrt", "rsqrt", "log", "log2", "log10", "log1p", "acosh"], (1, 9)),
    **dict.fromkeys(["asin", "acos", "atanh"], (-0.9, 0.9)),
    **dict.fromkeys(["bitwise_left_shift", "bitwise_right_shift"], (0, 7)),
    "pow": (0, 2),
}

# These round once at most, so nothing but the nearest float will do.
EXACT = {"neg", "add", "sub", "sign", "conj", "ceil", "floor", "trunc", "round", "frac"}
EXACT |= {"maximum", "minimum", "clamp", "copysign", "nextafter", *DIVISIONS}

# These may cancel, so their error is relative to the terms and not to the result.
SCALES = {"logaddexp": 1, "lerp": 9, "add_scaled": 9, "addcmul": 81, "addcdiv": 9}

# Which of two zeros these give depends on the processor, in PyTorch too.
ANY_ZERO = {"maximum", "minimum", "clamp"}

ONE_OF_EACH_KIND = (
    dtypes.bool_,
    dtypes.int8,
    dtypes.uint64,
    dtypes.bfloat16,
    dtypes.float32,
    dtypes.complex64,
)

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 2.0**-12, 100.0]


def on_python_integers(function):
    """Exact, and then wrapped round."""

    def reference(a, b):
        exact = np.vectorize(lambda a, b: function(int(a), int(b)) % 2**64, otypes=[np.uint64])
        return exact(a, b).astype(np.result_type(a, b))

    return reference


def by_kind(integers, floats):
    return lambda *x: (integers if np.result_type(*x).kind in "biu" else floats)(*x)


def integer_power(a, b):
    return pow(a, b, 2**64) if b >= 0 else a ** (b % 2) * (abs(a) == 1)


def trunc_divide(a, b):
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


def floor_divide(a, b):
    quotient = np.floor_divide(a, b)
    return (
        np.where(np.isinf(a) | np.isinf(b), a / b, quotient)
        if quotient.dtype.kind == "f"
        else quotient
    )


def sign(x):
    return x if x.dtype == bool else np.where(x != x, 0, np.sign(x))


def lerp(start, end, weight):
    from_end = end - (end - start) * (1 - weight)
    return np.where(abs(weight) < 0.5, start + weight * (end - start), from_end)


REFERENCES = {
    "sign": sign,
    "sgn": sign,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "round": np.round,
    "frac": lambda x: x - np.trunc(x),
    "pow": by_kind(on_python_integers(integer_power), np.power),
    "trunc_divide": by_kind(on_python_integers(trunc_divide), lambda a, b: np.trunc(a / b)),
    "floor_divide": floor_divide,
    "lerp": lerp,
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
}


def edge_values(op, dtype):
    """For each operand, the values at which implementations tend to part ways."""
    rule = op.rule
    if dtype in dtypes.FLOATING:
        return [SPECIAL] * rule.arity
    if dtype not in dtypes.INTEGER or rule.gives is Gives.INEXACT:
        return [[1]] * rule.arity
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
    values = [x for x in (low, low + 1, -7, -1, 0, 1, 2, bits - 1, bits, high) if x >= low]
    last = [x for x in values if x not in (0, -1) or op.name not in DIVISIONS]
    return [*[values] * (rule.arity - 1), last]


def edges(op, dtype):
    combinations = np.array(list(itertools.product(*edge_values(op, dtype))), dtype)
    return [column.copy() for column in combinations.T]


def operands(op, make, *shapes):
    low, high = DOMAINS.get(op.name, (-9, 9))
    *first, last = shapes
    return *(make(*shape) for shape in first), make(*last, low=low, high=high)


def shape_sets(dtype, arity):
    """The operands' shapes. Code differs by kind of dtype, so one of each tries the odd ones."""
    sets = [[(3, 5)] * 3, [()] * 3, [(0, 3)] * 3, [(2, 1, 4), (3, 1), (4,)]]
    return [shapes[:arity] for shapes in (sets if dtype in ONE_OF_EACH_KIND else sets[:1])]


def ufunc_samples(op, make, **kwargs):
    arity = op.rule.arity
    extremes = edges(op, make.dtype)
    if op.name == "floor_divide":
        infinite = np.isinf(extremes[0]) | np.isinf(extremes[1])
        yield differing(
            "Floor division of infinities", sample(*(x[infinite] for x in extremes), **kwargs)
        )
        extremes = [x[~infinite] for x in extremes]
    yield sample(*extremes, **kwargs)
    if arity == 2:
        number = True if make.dtype == dtypes.bool_ else 2
        x, y = operands(op, make, (3, 5), (3, 5))
        yield sample(x, number, **kwargs)
        yield sample(number, y, **kwargs)
    for shapes in shape_sets(make.dtype, arity):
        yield sample(*operands(op, make, *shapes), **kwargs)
    if op.name in DIVISIONS and make.dtype in dtypes.SIGNED:
        overflows = sample(np.array([np.iinfo(make.dtype).min, 7], make.dtype), -1, **kwargs)
        yield differing("Integer division", overflows) if op.name in TRAPS else overflows


def numbers_as_tensors(name):
    """Many of PyTorch's functions take no numbers."""

    def function(torch, *args, **kwargs):
        dtype = next(x.dtype for x in args if torch.is_tensor(x))
        return getattr(torch, name)(*(torch.as_tensor(x, dtype=dtype) for x in args), **kwargs)

    return function


def ufunc_case(op):
    rule = op.rule

    def reference(*operands, **kwargs):
        if rule.gives is Gives.INEXACT:
            operands = [np.asarray(x, np.result_type(x, np.float64)) for x in operands]
        return (REFERENCES.get(op.name) or getattr(np, rule.function))(*operands)

    def bad(make):
        if rule.arity > 1:
            yield ValueError, sample(*[make(2, 3)] * (rule.arity - 1), make(4))

    return Case(
        op.name,
        op.name,
        rule.takes,
        lambda make: ufunc_samples(op, make),
        reference,
        ulps=0 if op.name in EXACT else 8,
        scale=SCALES.get(op.name, 0),
        refuses=others(rule.takes),
        bad=bad,
        pytorch=numbers_as_tensors(op.name),
        zero_signs=op.name not in ANY_ZERO,
    )


OWN_ROWS = [op for op in TABLE.values() if op.name not in vars(special)]
UFUNCS = {op.name: ufunc_case(op) for op in OWN_ROWS if isinstance(op.rule, Ufunc)}


def amend(row, **changes):
    """For a row that its public function does not simply pass its arguments to."""
    UFUNCS[row] = dataclasses.replace(UFUNCS[row], **changes)


def rounded_division(row, mode):
    def samples(make):
        return ufunc_samples(TABLE[row], make, rounding_mode=mode)

    def bad(make):
        yield ValueError, sample(make(3), 2, rounding_mode="round")

    changes = {"samples": samples, "bad": bad, "pytorch": numbers_as_tensors("div")}
    return dataclasses.replace(UFUNCS[row], name="div", **changes)


def factors(dtype):
    kind = dtypes.KINDS[dtype]
    return [[False], [3], [3, -0.5], [3, 0.5 - 2j]][kind]


def scaled(row, arity, keyword):
    def samples(make):
        for factor in factors(make.dtype):
            for shapes in shape_sets(make.dtype, arity):
                yield sample(*operands(TABLE[row], make, *shapes), **{keyword: factor})

    def bad(make):
        yield TypeError, sample(*[make(3, dtype=dtypes.int32)] * arity, **{keyword: 0.5})
        yield TypeError, sample(*[make(3)] * arity, **{keyword: 1j})
        yield TypeError, sample(*[make(3)] * arity, **{keyword: "2"})

    return {"samples": samples, "bad": bad, "pytorch": None}


def nextafter_samples(make):
    yield from ufunc_samples(TABLE["nextafter"], make)
    tiny = np.nextafter(np.zeros(1, make.dtype), np.ones(1, make.dtype))
    yield sample(np.concatenate([tiny, -tiny]), np.zeros(2, make.dtype))


def nextafter(dtype, x, towards):
    x, towards = np.asarray(x).astype(dtype), np.asarray(towards).astype(dtype)
    return np.where(x == towards, towards, np.nextafter(x, towards))


def remainder_in_pytorch(torch, a, b):
    """Our zeros, like Python's, take the divisor's sign. PyTorch's take the dividend's."""
    rest = numbers_as_tensors("remainder")(torch, a, b)
    return rest.copysign(b) if rest.is_floating_point() else rest


def clamp_samples(make):
    yield from ufunc_samples(TABLE["clamp"], make)
    low, high = (False, True) if make.dtype == dtypes.bool_ else (1, 5)
    yield sample(make(3, 5), low, high)
    yield sample(make(3, 5), high, low)
    yield sample(make(3, 5), min=low)
    yield sample(make(3, 5), max=high)


def clamp(x, min=None, max=None):
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def round_samples(make):
    yield from ufunc_samples(TABLE["round"], make)
    if make.dtype in dtypes.FLOATING:
        for decimals in (1, -1):
            yield sample(np.array([0.25, 0.75, -1.125, 15, 25, 117], make.dtype), decimals=decimals)


def lerp_samples(make):
    for shapes in shape_sets(make.dtype, 3):
        yield sample(make(*shapes[0]), make(*shapes[1]), make(*shapes[2], low=-1, high=1))
    yield sample(make(3, 5), make(3, 5), 0.75)


UFUNCS["trunc_divide"] = rounded_division("trunc_divide", "trunc")
UFUNCS["floor_divide by div"] = rounded_division("floor_divide", "floor")
amend("conj", dtypes=dtypes.ALL, refuses=(), reference=np.ndarray.conj)
amend("remainder", pytorch=remainder_in_pytorch)
amend("clamp", samples=clamp_samples, reference=clamp, pytorch=None)
amend("round", samples=round_samples, reference=np.round)
amend("lerp", samples=lerp_samples, pytorch=None)
amend(
    "addcmul", **scaled("addcmul", 3, "value"), reference=lambda x, y, z, value: x + value * y * z
)
amend(
    "addcdiv", **scaled("addcdiv", 3, "value"), reference=lambda x, y, z, value: x + value * y / z
)
amend(
    "add_scaled",
    name="add",
    **scaled("add_scaled", 2, "alpha"),
    reference=lambda x, y, alpha: x + alpha * y,
)
UFUNCS["add_scaled by sub"] = dataclasses.replace(
    UFUNCS["add_scaled"],
    name="sub",
    dtypes=dtypes.NUMERIC,
    refuses=(dtypes.bool_,),
    reference=lambda x, y, alpha: x - alpha * y,
)
# The other references work in double precision, whose steps are too small for this one.
del UFUNCS["nextafter"]
NEXTAFTER = [
    dataclasses.replace(
        ufunc_case(TABLE["nextafter"]),
        dtypes=(dtype,),
        samples=nextafter_samples,
        reference=functools.partial(nextafter, dtype),
    )
    for dtype in dtypes.FLOATING
]


def tensors(make):
    return [sample(make(*shape)) for shape in [(3, 5), (2, 3, 4), (), (0, 3)]]


def conversions(make):
    return [sample(make(3, 5, low=0), dtype=dtype) for dtype in dtypes.ALL]


def convert(x, dtype):
    return (x if dtype.kind in "cb" else x.real).astype(dtype)


def mask(make, *shape):
    return make(*shape, dtype=dtypes.bool_)


def where_samples(make):
    for first, second, third in shape_sets(make.dtype, 3):
        yield sample(mask(make, *first), make(*second), make(*third))
    number = [True, 2, -0.0, 2j][dtypes.KINDS[make.dtype]]
    yield sample(mask(make, 3, 5), number, make(5))
    yield sample(mask(make, 3, 5), make(5), number)


def where_bad(make):
    yield TypeError, sample(make(3), make(3), make(3))
    yield TypeError, sample(mask(make, 3), make(3))
    yield ValueError, sample(mask(make, 3), make(4), make(3))
    yield ValueError, sample(mask(make, 3), make(3, dtype=dtypes.uint8), 256)


def masked_fill_samples(make):
    for shape, mask_shape in [((3, 5), (3, 5)), ((), ()), ((0, 3), (3,)), ((2, 1, 4), (3, 1))]:
        yield sample(make(*shape), mask(make, *mask_shape), 2.5)
    yield sample(make(3, 5), mask(make, 5), make())
    yield sample(make(3, 5), mask(make, 5), np.array(2.5))


def masked_fill_bad(make):
    yield TypeError, sample(make(3), make(3), 0)
    yield TypeError, sample(make(3), mask(make, 3), 1j)
    yield ValueError, sample(make(3), mask(make, 4), 0)
    yield ValueError, sample(make(3), mask(make, 3), make(3))
    yield ValueError, sample(make(3, dtype=dtypes.int8), mask(make, 3), np.inf)


def masked_fill(x, mask, value):
    return np.where(mask, np.asarray(value).astype(x.dtype), x)


def pairs(make):
    x = make(3, 5)
    yield sample(x, x.copy())
    for first, second in shape_sets(make.dtype, 2):
        yield sample(make(*first), make(*second))
    if make.dtype in dtypes.FLOATING:
        yield sample(*edges(TABLE["eq"], make.dtype))
        yield sample(np.array(SPECIAL, make.dtype), np.array(SPECIAL, make.dtype))


def close_pairs(make):
    for one in pairs(make):
        yield one
        yield sample(*one.args, rtol=0.25, atol=0.875, equal_nan=True)


def close_bad(make):
    yield ValueError, sample(make(3), make(4))
    yield ValueError, sample(make(3), make(3), rtol=-1)


def in_doubles(function):
    return lambda x, y, **kwargs: function(x * 1.0, y * 1.0, **kwargs)


CASES = [
    *UFUNCS.values(),
    *NEXTAFTER,
    Case("clone", "copy", dtypes.ALL, tensors, np.copy),
    Case("to", "copy", dtypes.ALL, conversions, convert),
    Case("where", "where", dtypes.ALL, where_samples, np.where, bad=where_bad, zero_signs=True),
    Case(
        "masked_fill",
        "masked_fill",
        dtypes.ALL,
        masked_fill_samples,
        masked_fill,
        bad=masked_fill_bad,
    ),
    Case("equal", None, dtypes.ALL, pairs, np.array_equal),
    Case("isclose", None, dtypes.ALL, close_pairs, in_doubles(np.isclose), bad=close_bad),
    Case("allclose", None, dtypes.ALL, close_pairs, in_doubles(np.allclose), bad=close_bad),
]
