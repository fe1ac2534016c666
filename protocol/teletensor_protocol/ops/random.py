"""Ops that draw at random. The first input of each is its seed, and workers keep no other state.

Those that take a `shape` draw each element by itself, and may fill an existing view.
"""

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.rules import new, require, require_broadcast, require_numbers
from teletensor_protocol.ops.table import Family, Op, Spec, row


def _require_seed(seed: Spec) -> None:
    require_numbers(seed)
    require(seed.dtype, dtypes.INTEGER, "the seed")


def _distribution(
    name: str, arity: int, gives: tuple[DType, ...], takes: tuple[DType, ...] = dtypes.FLOATING
) -> Op:
    """A row whose inputs after the seed are `arity` numbers, the distribution's parameters."""

    def rule(seed: Spec, *parameters: Spec, shape: Shape, dtype: DType) -> Spec:
        if len(parameters) != arity:
            raise TypeError(f"expected {arity} parameters, not {len(parameters)}")
        _require_seed(seed)
        require_numbers(*parameters)
        for parameter in parameters:
            require(parameter.dtype, takes, "a parameter")
        require(dtype, gives)
        return new(shape, dtype)

    return Op(name, Family.RANDOM, rule, in_place=True, scalars=range(1 + arity))


uniform = _distribution("uniform", 2, dtypes.INEXACT)  # low, high (left out)
normal = _distribution("normal", 2, dtypes.INEXACT)  # mean, std
log_normal = _distribution("log_normal", 2, dtypes.FLOATING)  # mean and std of the logarithm
cauchy = _distribution("cauchy", 2, dtypes.FLOATING)  # median, half width
exponential = _distribution("exponential", 1, dtypes.FLOATING)  # rate
geometric = _distribution("geometric", 1, dtypes.INTEGER + dtypes.FLOATING)  # p
randint = _distribution("randint", 2, dtypes.REAL, dtypes.INTEGER)  # lowest, highest


@row(Family.RANDOM, in_place=True, scalars=range(2))
def bernoulli(seed: Spec, p: Spec, *, shape: Shape, dtype: DType) -> Spec:
    _require_seed(seed)
    require(p.dtype, dtypes.FLOATING, "the probabilities")
    require(dtype, dtypes.REAL)
    result = new(shape, dtype)
    require_broadcast(p.shape, shape)
    return result


@row(Family.RANDOM, scalars=range(1))
def randperm(seed: Spec, *, count: int, dtype: DType) -> Spec:
    _require_seed(seed)
    require(dtype, dtypes.INTEGER + dtypes.FLOATING)
    return new((count,), dtype)


@row(Family.RANDOM, scalars=range(1))
def multinomial(seed: Spec, weights: Spec, *, count: int, replacement: bool) -> Spec:
    _require_seed(seed)
    require(weights.dtype, dtypes.FLOATING, "the weights")
    if len(weights.shape) not in (1, 2):
        raise ValueError("the weights must be a vector or a matrix")
    *rows, choices = weights.shape
    if count < 1:
        raise ValueError(f"num_samples must be positive, not {count}")
    if choices < (1 if replacement else count):
        raise ValueError(f"cannot draw {count} samples from {choices} categories")
    return new((*rows, count), dtypes.int64)
