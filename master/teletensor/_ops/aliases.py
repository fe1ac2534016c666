"""PyTorch's second names for functions, most of them from NumPy."""

from teletensor._ops import arithmetic, comparison, indexing, linalg, stacking, unary, views

__all__ = [
    "absolute",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "concat",
    "concatenate",
    "divide",
    "fix",
    "ger",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "moveaxis",
    "multiply",
    "negative",
    "not_equal",
    "row_stack",
    "subtract",
    "swapaxes",
    "swapdims",
    "unsafe_chunk",
    "unsafe_split",
]

absolute = unary.abs
arccos = unary.acos
arccosh = unary.acosh
arcsin = unary.asin
arcsinh = unary.asinh
arctan = unary.atan
arctanh = unary.atanh
fix = unary.trunc
negative = unary.neg
arctan2 = arithmetic.atan2
divide = arithmetic.div
multiply = arithmetic.mul
subtract = arithmetic.sub
greater = comparison.gt
greater_equal = comparison.ge
less = comparison.lt
less_equal = comparison.le
not_equal = comparison.ne
moveaxis = views.movedim
swapaxes = views.transpose
swapdims = views.transpose
ger = linalg.outer
unsafe_chunk = views.chunk
unsafe_split = views.split
concat = indexing.cat
concatenate = indexing.cat
row_stack = stacking.vstack


class Methods:
    __slots__ = ()

    absolute = absolute
    absolute_ = unary.Methods.abs_
    arccos = arccos
    arccos_ = unary.Methods.acos_
    arccosh = arccosh
    arccosh_ = unary.Methods.acosh_
    arcsin = arcsin
    arcsin_ = unary.Methods.asin_
    arcsinh = arcsinh
    arcsinh_ = unary.Methods.asinh_
    arctan = arctan
    arctan_ = unary.Methods.atan_
    arctanh = arctanh
    arctanh_ = unary.Methods.atanh_
    fix = fix
    fix_ = unary.Methods.trunc_
    negative = negative
    negative_ = unary.Methods.neg_
    arctan2 = arctan2
    arctan2_ = arithmetic.Methods.atan2_
    divide = divide
    divide_ = arithmetic.Methods.div_
    multiply = multiply
    multiply_ = arithmetic.Methods.mul_
    subtract = subtract
    subtract_ = arithmetic.Methods.sub_
    greater = greater
    greater_ = comparison.Methods.gt_
    greater_equal = greater_equal
    greater_equal_ = comparison.Methods.ge_
    less = less
    less_ = comparison.Methods.lt_
    less_equal = less_equal
    less_equal_ = comparison.Methods.le_
    not_equal = not_equal
    not_equal_ = comparison.Methods.ne_
    moveaxis = moveaxis
    swapaxes = swapaxes
    swapaxes_ = views.Methods.transpose_
    swapdims = swapdims
    swapdims_ = views.Methods.transpose_
    ger = ger
