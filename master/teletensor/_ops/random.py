"""Random tensors. Each call draws its own seed here, so no two calls or workers share a stream."""

from __future__ import annotations

import os
import random
import secrets
from typing import Any, Self, cast

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from teletensor._base.args import Size, as_bool, as_float, as_int, public
from teletensor._client import recording
from teletensor._core.backing import Placement
from teletensor._core.dispatch import Value, call, like
from teletensor._core.tensor import Tensor
from teletensor._ops.creation import new, options_like
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import random as rows
from teletensor_protocol.ops.rules import broadcast, require

__all__ = [
    "Generator",
    "bernoulli",
    "initial_seed",
    "manual_seed",
    "multinomial",
    "normal",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "seed",
]


class Generator:
    """A source of random tensors. With the same seed, calls and backend, the results repeat.

    It lives on the master and serves any device, so `device` is ignored.
    """

    def __init__(self, device: Placement | None = None) -> None:
        self._seeds = random.Random()
        self.seed()

    def manual_seed(self, seed: int) -> Self:
        recording.interrupt("it seeds a generator")
        self._initial = as_int(seed, "the seed") % 2**64
        self._seeds.seed(self._initial)
        self._chosen = True
        return self

    def seed(self) -> int:
        """Starts again from a seed that nobody can predict, and returns it."""
        self.manual_seed(secrets.randbits(64))
        self._chosen = False
        return self._initial

    def initial_seed(self) -> int:
        return self._initial

    def get_state(self) -> tuple[Any, ...]:
        """A plain value, from which `set_state` goes on at this point."""
        recording.interrupt("it reads a generator's state")
        return self._initial, self._seeds.getstate()

    def set_state(self, new_state: tuple[Any, ...]) -> Self:
        initial, state = new_state
        self.manual_seed(initial)._seeds.setstate(state)
        return self

    def _draw(self) -> int:
        return self._seeds.getrandbits(63)


_default = Generator()


def _reseed_after_fork() -> None:
    if not _default._chosen:
        _default.seed()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed_after_fork)


def next_seed(generator: Generator | None) -> int:
    if not isinstance(generator, Generator | None):
        raise TypeError(f"generator must be a tt.Generator, not {type(generator).__name__}")
    draw = (generator or _default)._draw
    if recording.active and (recorder := recording.current()) and not recorder.broken:
        return cast(int, recorder.tape.draw(draw))
    return draw()


def manual_seed(seed: int) -> Generator:
    """Seeds the default generator, and returns it."""
    return _default.manual_seed(seed)


def seed() -> int:
    """Seeds the default generator unpredictably, and returns the seed."""
    return _default.seed()


def initial_seed() -> int:
    """The seed that the default generator last started from."""
    return _default.initial_seed()


def _above_zero(value: float, what: str, *, or_zero: bool = False) -> float:
    number = as_float(value, what)
    if not (number >= 0 if or_zero else number > 0):
        raise ValueError(f"{what} must be {'0 or more' if or_zero else 'positive'}, not {number}")
    return number


def _precision(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def _integers(low: int, high: int | None, dtype: DType) -> tuple[int, int]:
    """The first and last of `range(low, high)`, all of which `dtype` must hold exactly."""
    require(dtype, dtypes.REAL)
    if dtype in dtypes.FLOATING:
        most = 2 ** (_precision(dtype).nmant + 1)
        least = -most
    else:
        least, most = (
            (0, 1) if dtype == dtypes.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
    first, last = as_int(low, "low"), most if high is None else as_int(high, "high") - 1
    if first > last:
        raise ValueError(f"there are no integers from {first} and below {last + 1}")
    if first < least or last > most:
        raise ValueError(f"{dtype} does not hold every integer from {first} to {last}")
    return first, last


@public
def rand(
    *size: Size,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """Draws uniformly from [0, 1)."""
    return call(rows.uniform, [next_seed(generator), 0.0, 1.0], new(size, dtype), device=device)[0]


@public
def randn(
    *size: Size,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """Draws from the standard normal distribution."""
    return call(rows.normal, [next_seed(generator), 0.0, 1.0], new(size, dtype), device=device)[0]


@public
def randint(
    low: int = 0,
    high: Size | None = None,
    size: Size | None = None,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """Draws integers from `low` and below `high`, int64 by default. Also `randint(high, size)`."""
    if size is None:
        high, size = None, high
    if not isinstance(size, list | tuple):
        raise TypeError("the size must be given, as a tuple")
    low, high = (0, low) if high is None else (low, as_int(high, "high"))
    attrs = new(size, dtype, dtypes.int64)
    bounds = _integers(low, high, attrs["dtype"])
    return call(rows.randint, [next_seed(generator), *bounds], attrs, device=device)[0]


@public
def rand_like(
    input: Tensor,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """`rand`, with the shape of `input` and by default its dtype and device."""
    options = options_like(input, dtype, device)
    return rand(input.shape, generator=generator, **options)


@public
def randn_like(
    input: Tensor,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """`randn`, with the shape of `input` and by default its dtype and device."""
    options = options_like(input, dtype, device)
    return randn(input.shape, generator=generator, **options)


@public
def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """`randint`, with the shape of `input` and by default its dtype and device."""
    options = options_like(input, dtype, device)
    return randint(low, high, input.shape, generator=generator, **options)


@public
def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """The integers from 0 and below `n` in random order, int64 by default."""
    attrs = new(as_int(n, "n"), dtype, dtypes.int64)
    (count,), chosen = attrs["shape"], attrs["dtype"]
    _integers(0, max(count, 1), chosen)
    attrs = {"count": count, "dtype": chosen}
    return call(rows.randperm, [next_seed(generator)], attrs, device=device)[0]


@public
def normal(
    mean: float | Tensor = 0.0,
    std: float | Tensor = 1.0,
    size: Size | None = None,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """Draws from normal distributions: `size` times from one, or once for each pair in tensors."""
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if (size is None) != bool(tensors):
        raise TypeError("give a size if mean and std are both numbers, and only then")
    if not isinstance(std, Tensor):
        std = _above_zero(std, "std", or_zero=True)
    if not tensors:
        inputs = [next_seed(generator), as_float(mean, "mean"), std]
        return call(rows.normal, inputs, new(size, dtype), device=device)[0]
    common = dtypes.promote(tensors[0].dtype, tensors[-1].dtype)
    require(common, dtypes.INEXACT)
    shape, where = broadcast(*(each.shape for each in tensors)), tensors[0].device
    draws = randn(shape, generator=generator, dtype=dtypes.widen_half(common), device=where)
    return (draws * std + mean).to(device=device, dtype=common if dtype is None else dtype)


@public
def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """1 with the probability that each element gives, or with probability `p`, and else 0."""
    data = input._data
    inputs = [next_seed(generator), input if p is None else _probability(p)]
    return call(rows.bernoulli, inputs, like(input), device=data.device)[0]


def _probability(p: float) -> float:
    if not 0 <= (number := as_float(p, "p")) <= 1:
        raise ValueError(f"p must be from 0 to 1, not {number}")
    return number


@public
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Draws int64 indices from each row of weights, which need not add up to 1.

    Weights that are negative, not finite or too often zero are a ValueError at the next read.
    """
    attrs = {
        "count": as_int(num_samples, "num_samples"),
        "replacement": as_bool(replacement, "replacement"),
    }
    return call(rows.multinomial, [next_seed(generator), input], attrs)[0]


def _fill(target: Tensor, op: Op, generator: Generator | None, *parameters: Value) -> Tensor:
    call(op, [next_seed(generator), *parameters], like(target), target=target)
    return target


class Methods:
    __slots__ = ()

    bernoulli = bernoulli
    multinomial = multinomial

    @public
    def uniform_(
        self: Tensor, from_: float = 0.0, to: float = 1.0, *, generator: Generator | None = None
    ) -> Tensor:
        """Fills with uniform draws from [`from_`, `to`)."""
        require(self.dtype, dtypes.INEXACT)
        low, high = as_float(from_, "from_"), as_float(to, "to")
        largest = float(_precision(self.dtype).max)
        if not (-largest <= low <= high <= largest and high - low <= largest):
            raise ValueError(f"[{low}, {high}) is not a range that {self.dtype} can span")
        return _fill(self, rows.uniform, generator, low, high)

    @public
    def normal_(
        self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
    ) -> Tensor:
        """Fills with normal draws."""
        parameters = as_float(mean, "mean"), _above_zero(std, "std", or_zero=True)
        return _fill(self, rows.normal, generator, *parameters)

    @public
    def log_normal_(
        self: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None
    ) -> Tensor:
        """Fills with draws whose logarithms are normal, with this `mean` and `std`."""
        parameters = as_float(mean, "mean"), _above_zero(std, "std")
        return _fill(self, rows.log_normal, generator, *parameters)

    @public
    def cauchy_(
        self: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None
    ) -> Tensor:
        """Fills with Cauchy draws, half of which lie within `sigma` of `median`."""
        parameters = as_float(median, "median"), _above_zero(sigma, "sigma")
        return _fill(self, rows.cauchy, generator, *parameters)

    @public
    def exponential_(
        self: Tensor, lambd: float = 1.0, *, generator: Generator | None = None
    ) -> Tensor:
        """Fills with exponential draws, whose mean is `1 / lambd`."""
        return _fill(self, rows.exponential, generator, _above_zero(lambd, "lambd"))

    @public
    def geometric_(self: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
        """Fills with counts of trials up to and including the first success, of probability `p`."""
        return _fill(self, rows.geometric, generator, _above_zero(_probability(p), "p"))

    @public
    def bernoulli_(
        self: Tensor, p: float | Tensor = 0.5, *, generator: Generator | None = None
    ) -> Tensor:
        """Fills with 1 with probability `p`, which may be a tensor that broadcasts, and else 0."""
        p = p if isinstance(p, Tensor) else _probability(p)
        return _fill(self, rows.bernoulli, generator, p)

    @public
    def random_(
        self: Tensor, *bounds: Any, to: int | None = None, generator: Generator | None = None
    ) -> Tensor:
        """Fills with integers: `random_()`, `random_(to)` or `random_(from, to)`.

        They start from 0 by default, and stop short of `to`. Without `to`, or with None, they go as
        far as the dtype holds every integer.
        """
        given = bounds if to is None else (*bounds, to)
        if len(given) > 2:
            raise TypeError(f"expected at most 2 bounds, not {len(given)}")
        low, high = (0, *given)[-2:] if given else (0, None)
        return _fill(self, rows.randint, generator, *_integers(low, high, self.dtype))
