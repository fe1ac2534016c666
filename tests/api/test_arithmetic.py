"""Operators, and what happens when dtypes and numbers mix."""

import operator

import numpy as np
import pytest

import teletensor as tt
from tests.support.arrays import assert_same

pytestmark = pytest.mark.usefixtures("cluster")

ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor"]


@pytest.mark.parametrize("name", [*ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge"])
def test_operators_take_tensors_numbers_and_arrays_on_either_side(name):
    function = getattr(operator, f"__{name}__")
    a, b = np.array([[1, 2, 3], [4, 5, 6]]), np.array([3, 2, 1])
    x = tt.tensor(a)
    for ours, theirs in [(tt.tensor(b), b), (b, b), (3, 3), (np.int8(3), 3)]:
        assert_same(function(x, ours), function(a, theirs))
        assert isinstance(function(ours, x), tt.Tensor)
        assert_same(function(ours, x), function(theirs, a))
    if name in ARITHMETIC:
        assert getattr(operator, f"__i{name}__")(x, b) is x
        assert_same(x, function(a, b))


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        (tt.int8, tt.uint8, tt.int16),
        (tt.int64, tt.uint32, tt.int64),
        (tt.bool, tt.uint16, tt.uint16),
        (tt.int64, tt.float16, tt.float16),
        (tt.float16, tt.bfloat16, tt.float32),
        (tt.bfloat16, tt.complex64, tt.complex64),
        (tt.float64, tt.complex64, tt.complex128),
    ],
)
def test_promotion_in_which_rank_0_is_not_special(a, b, result):
    x, y = tt.ones(2, dtype=a), tt.ones((), dtype=b)
    assert_same(x + y, np.full(2, 2, result))
    assert_same(y == x, np.full(2, True))


def test_uint64_and_signed_integers_have_no_common_dtype():
    with pytest.raises(TypeError, match="add: no dtype holds both"):
        tt.ones(1, dtype=tt.uint64) + tt.ones(1, dtype=tt.int8)


def test_a_number_raises_the_kind_but_not_the_width():
    assert_same(tt.ones(1, dtype=tt.int8) + 1, np.int8([2]))
    assert_same(tt.ones(1, dtype=tt.int8) + 0.5, np.float32([1.5]))
    assert_same(tt.ones(1, dtype=tt.bool) + 1, np.int64([2]))
    assert_same(tt.ones(1, dtype=tt.float64) * 1j, np.complex128([1j]))
    assert_same(tt.tensor([7]) / 2, np.float32([3.5]))


def test_a_number_is_not_rounded_to_float16_first():
    assert_same(tt.tensor([60000], dtype=tt.float16) / 120000, np.float16([0.5]))


def test_integers_out_of_range_wrap_in_arithmetic_but_compare_by_value():
    x = tt.tensor([0, 44, 255], dtype=tt.uint8)
    assert (x + -1).tolist() == [255, 43, 254]
    assert [(x < 300).tolist(), (x == 300).tolist(), (x > -1).tolist()] == [
        [True] * 3,
        [False] * 3,
        [True] * 3,
    ]


def test_negative_integer_powers():
    assert (tt.tensor([2, 1, -1, -1]) ** tt.tensor([-1, -3, -3, -2])).tolist() == [0, 1, -1, 1]


def test_the_sign_of_a_zero_operand_is_kept_from_call_to_call():
    x = tt.ones(1)
    assert [(x / 0.0).item(), (x / -0.0).item()] == [np.inf, -np.inf]


def test_in_place_keeps_the_targets_shape_and_kind():
    x = tt.ones(3, dtype=tt.int32)
    with pytest.raises(TypeError, match="div_: a result of float32 cannot be stored in int32"):
        x /= 2
    with pytest.raises(ValueError, match=r"add_: .*\(2, 3\)"):
        x += tt.ones(2, 3, dtype=tt.int32)
    x += tt.ones(3, dtype=tt.int64)
    assert_same(x, np.int32([2, 2, 2]))


def test_other_objects_are_left_to_python():
    assert (tt.ones(1) == "one") is False
    with pytest.raises(TypeError, match="unsupported operand"):
        tt.ones(1) + None
