"""Operators, and what happens when dtypes and numbers mix."""

import operator
from functools import partial

import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import dtypes
from tests.support.arrays import assert_same

pytestmark = pytest.mark.usefixtures("cluster")

ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]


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


def test_floor_division_by_infinity_follows_the_standard_and_the_remainder_follows_python():
    five = tt.tensor(5.0)
    assert (str((five // -np.inf).item()), (five % -np.inf).item()) == ("-0.0", 5 % -np.inf)


def test_an_array_updated_in_place_stays_the_same_array():
    array = alias = np.ones(2, np.float32)
    array += tt.ones(2)
    assert array is alias
    assert_same(alias, np.float32([2, 2]))
    assert_same(np.sqrt(tt.full((1,), 4.0)), np.float32([2]))
    with pytest.raises(TypeError):
        np.add(array, array, out=tt.ones(2))


def test_a_tensor_of_rank_0_serves_as_a_number():
    count = tt.ones(3, dtype=tt.long).sum()
    assert_same(tt.arange(count).type_as(tt.ones(1, dtype=tt.double)), np.arange(3.0))


def test_other_objects_are_left_to_python():
    assert (tt.ones(1) == "one") is False
    with pytest.raises(TypeError, match="unsupported operand"):
        tt.ones(1) + None


@pytest.mark.parametrize("dtype", dtypes.HALF, ids=str)
def test_factors_and_weights_are_not_rounded_to_half_precision_first(dtype):
    x, zero, factor = tt.tensor([2.0**-10], dtype), tt.zeros(1, dtype=dtype), 2.0**20
    for result in [
        zero.add(x, alpha=factor),
        zero.addcmul(x, zero + 1, value=factor),
        zero.addcdiv(x, zero + 1, value=factor),
        zero.lerp(x, factor),
    ]:
        assert_same(result, np.array([1024], dtype))
    assert_same((zero + 1).sub(1 + 2.0**-12), np.array([-(2.0**-12)], dtype))


@pytest.mark.parametrize("dtype", dtypes.FLOATING, ids=str)
def test_a_float_equals_the_number_that_it_was_made_from(dtype):
    assert (tt.full((1,), 0.1, dtype=dtype) == 0.1).item()


@pytest.mark.parametrize("dtype", dtypes.FLOATING, ids=str)
def test_a_number_that_becomes_an_array_keeps_the_sign_of_zero(dtype):
    assert tt.full((2,), -0.0, dtype=dtype).signbit().tolist() == [True, True]
    assert tt.zeros(1, dtype=dtype).nextafter(-0.0).signbit().item()


def test_float_division_agrees_with_python():
    pairs = [(1.0, 0.1), (-1.0, 0.1), (1e17, 3.0), (-1e-20, 1.0)]
    a, b = tt.tensor(pairs, tt.float64).T
    assert list(zip((a // b).tolist(), (a % b).tolist(), strict=True)) == [
        divmod(*p) for p in pairs
    ]


@pytest.mark.parametrize(
    "divide", [tt.floor_divide, tt.remainder, tt.fmod, partial(tt.div, rounding_mode="trunc")]
)
def test_integer_division_by_zero_is_an_error_at_the_read(divide):
    for zero in (0, tt.tensor([1, 0])):
        result = divide(tt.tensor([4, 5]), zero)
        with pytest.raises(tt.RemoteError, match="division by zero") as caught:
            result.numpy()
        assert isinstance(caught.value, ValueError)
    assert divide(tt.arange(0), 0).tolist() == []


def test_a_refused_division_writes_nothing():
    x = tt.tensor([4, 5])
    x //= tt.tensor([2, 0])
    with pytest.raises(ValueError, match="division by zero"):
        x.numpy()
    assert x.tolist() == [4, 5]


def test_bounds_beyond_an_integer_dtype_do_not_wrap():
    x = tt.tensor([0, 44, 255], dtype=tt.uint8)
    for clamped in (x.clamp(-1, 300), x.clip(max=256), x.clamp_min(-1), x.clamp_max(300)):
        assert clamped.tolist() == [0, 44, 255]
    assert x.clamp_min_(10).clamp_max_(50).clip_(20).tolist() == [20, 44, 50]


def test_a_formula_over_more_elements_than_one_block_holds():
    x = np.random.default_rng(0).integers(0, 256, 2**24 + 5, np.uint8)
    counts = np.uint8([[[1]], [[3]]])
    assert np.array_equal((tt.tensor(x) << counts).numpy(), x << counts)


def test_where_promotes_and_has_two_other_forms():
    mask = tt.tensor([True, False])
    assert_same(tt.where(mask, 1, 0), np.int64([1, 0]))
    assert_same(tt.where(mask, 1, 0.5), np.float32([1, 0.5]))
    assert_same(tt.where(mask, mask.bfloat16(), mask.half() + 2), np.float32([1, 2]))
    assert_same(tt.tensor([7, 8]).where(mask, 1j), np.complex64([7, 1j]))
    assert [each.tolist() for each in tt.where(mask)] == [[0]]
    assert mask.masked_fill_(mask, False).tolist() == [False, False]


def test_out_is_resized_and_returned():
    x, out = tt.tensor([1.0, 4.0]), tt.empty(0)
    assert tt.sqrt(x, out=out) is out
    assert tt.add(out, x, alpha=2, out=out).tolist() == [3, 10]
    with pytest.raises(TypeError, match="lt: out must have dtype bool"):
        tt.lt(x, 2, out=out)


def test_equal_and_allclose_give_python_bools():
    x = tt.tensor([2**53, 1])
    assert x.equal(x.double()) is True
    assert x.equal(x + 1) is False
    assert x.allclose(x + tt.tensor([1, 0])) is True
    assert x.allclose(x + tt.tensor([1, 0]), rtol=0, atol=0) is False


def test_linspace_defaults_and_exact_ends():
    assert_same(tt.linspace(0, 1, 3), np.float32([0, 0.5, 1]))
    assert_same(tt.linspace(0, 2j, 3), np.complex64([0, 1j, 2j]))
    assert_same(tt.logspace(0, 2, 3), np.float32([1, 10, 100]))
    assert tt.linspace(1, 2**63 - 1, 2, dtype=tt.int64).tolist() == [1, 2**63 - 1]
    assert tt.linspace(-1e308, 1e308, 3, dtype=tt.float64).tolist() == [-1e308, 0, 1e308]


def test_negating_a_column_in_place(cluster):
    x = tt.arange(16.0).reshape(4, 4)
    x[:, 0].neg_()
    assert x[:, 0].tolist() == [0, -4, -8, -12]


def test_a_result_goes_straight_into_an_out_that_fits(cluster, monkeypatch):
    x, whole = tt.arange(6.0), tt.zeros(12)
    monkeypatch.setattr("teletensor._ops.operators.deliver", None)  # Which would copy.
    assert tt.mul(x, 2, out=whole[::2]).tolist() == [0, 2, 4, 6, 8, 10]
    tt.add(x[:-1], x[1:], out=x[1:])
    assert (x.tolist(), whole[1::2].tolist()) == ([0, 1, 3, 5, 7, 9], [0] * 6)
