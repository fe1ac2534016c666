"""Everything is drawn from uniform, normal and integer variates, which both backends have."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import random as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.errors import BadValueError
from teletensor_worker.ops.convert import array_as, store
from teletensor_worker.ops.creation import blocks
from teletensor_worker.ops.registry import implements

# Takes the backend, a generator, a contiguous real vector to fill, and the parameters.
Sampler: TypeAlias = Callable[..., None]


def _generator(backend: Backend, seed: int) -> Any:
    return backend.random_generator(seed % 2**64)


def _fill(backend: Backend, out: Array, seed: int, sampler: Sampler, *parameters: Any) -> None:
    """In row-major order, so that what a seed gives does not depend on the strides."""
    generator = _generator(backend, seed)
    packed = out if out.flags.c_contiguous else backend.xp.empty(out.shape, out.dtype)
    for _, block in blocks(packed.reshape(-1).view(dtypes.real_part(out.dtype))):
        sampler(backend, generator, block, *parameters)
    if packed is not out:
        store(backend, out, packed)


def _samples(op: Op) -> Callable[[Sampler], Sampler]:
    def register(sampler: Sampler) -> Sampler:
        @implements(op)
        def run(backend: Backend, outputs: list[Array], seed: int, *args: Any, **_: Any) -> None:
            _fill(backend, outputs[0], seed, sampler, *args)

        return sampler

    return register


def _standard_exponential(xp: Any, generator: Any, size: Any) -> Array:
    return -xp.log1p(-generator.random(size))


@_samples(rows.uniform)
def uniform(backend: Backend, generator: Any, out: Array, low: float, high: float) -> None:
    draws = generator.random(out.size, dtype=dtypes.widen_half(out.dtype))
    store(backend, out, low + draws * (high - low))
    # Rounding can reach the bound that is left out. Moving those to the other keeps shares even.
    reached = out >= array_as(backend, high, out.dtype)
    backend.xp.copyto(out, array_as(backend, low, out.dtype), where=reached)


def _normal(backend: Backend, generator: Any, out: Array, mean: float, std: float) -> None:
    draws = generator.standard_normal(out.size, dtype=dtypes.widen_half(out.dtype))
    store(backend, out, draws if (mean, std) == (0, 1) else mean + draws * std)


@implements(rows.normal)
def normal(
    backend: Backend, outputs: list[Array], seed: int, mean: float, std: float, **attrs: Any
) -> None:
    """The parts of a complex number share its variance."""
    parts = 2 if outputs[0].dtype in dtypes.COMPLEX else 1
    _fill(backend, outputs[0], seed, _normal, mean, std / math.sqrt(parts))


@_samples(rows.log_normal)
def log_normal(backend: Backend, generator: Any, out: Array, mean: float, std: float) -> None:
    store(backend, out, backend.xp.exp(mean + generator.standard_normal(out.size) * std))


@_samples(rows.cauchy)
def cauchy(backend: Backend, generator: Any, out: Array, median: float, sigma: float) -> None:
    angles = (generator.random(out.size) - 0.5) * math.pi
    store(backend, out, median + backend.xp.tan(angles) * sigma)


@_samples(rows.exponential)
def exponential(backend: Backend, generator: Any, out: Array, rate: float) -> None:
    store(backend, out, _standard_exponential(backend.xp, generator, out.size) / rate)


@_samples(rows.geometric)
def geometric(backend: Backend, generator: Any, out: Array, p: float) -> None:
    xp = backend.xp
    trials = xp.floor(_standard_exponential(xp, generator, out.size) / -np.log1p(-p)) + 1
    if out.dtype in dtypes.INTEGER:  # The last double that does not overflow it.
        trials = xp.minimum(trials, math.nextafter(np.iinfo(out.dtype).max + 1, 0))
    store(backend, out, trials)


@_samples(rows.randint)
def randint(backend: Backend, generator: Any, out: Array, lowest: int, highest: int) -> None:
    if not 0 <= highest - lowest < 2**64:
        raise BadValueError(f"cannot draw from {lowest} to {highest}")
    steps = generator.integers(0, highest - lowest, out.size, dtypes.uint64, endpoint=True)
    values = steps.astype(dtypes.uint64, copy=False) + np.uint64(lowest % 2**64)
    store(backend, out, values.view(dtypes.int64) if lowest < 0 else values)


def _extreme(backend: Backend, x: Array, op: str) -> float:
    """The `amin` or `amax` of an array that is not empty, or NaN if it holds one."""
    result = backend.xp.empty((), x.dtype)
    backend.reduce(x, result, op=op, dims=tuple(range(x.ndim)))
    return float(backend.download(result))


@implements(rows.bernoulli)
def bernoulli(
    backend: Backend, outputs: list[Array], seed: int, p: Array | Number, **attrs: Any
) -> None:
    (out,) = outputs
    if not out.size:
        return
    extremes = [p] if isinstance(p, Number) else [_extreme(backend, p, e) for e in ("amin", "amax")]
    for value in extremes:
        if not 0 <= value.real <= 1:
            raise BadValueError(f"a probability must be from 0 to 1, not {value}")
    store(backend, out, _generator(backend, seed).random(out.size).reshape(out.shape) < p)


def _first_to_arrive(backend: Backend, times: Array, count: int) -> Array:
    """The indices of the `count` least in each row."""
    shape = (*times.shape[:-1], count)
    least, indices = backend.xp.empty(shape, times.dtype), backend.xp.empty(shape, dtypes.int64)
    backend.topk(times, least, indices, k=count, dim=times.ndim - 1, largest=False)
    return indices


@implements(rows.randperm)
def randperm(
    backend: Backend, outputs: list[Array], seed: int, *, count: int, dtype: DType
) -> None:
    if count:
        times = _generator(backend, seed).random(count)
        store(backend, outputs[0], _first_to_arrive(backend, times, count))


def _first_above(xp: Any, ascending: Array, levels: Array) -> Array:
    """A binary search in every row at once, for levels below the row's last element."""
    last = ascending.shape[-1] - 1
    found = xp.zeros(levels.shape, dtypes.int64)
    for bit in reversed(range(last.bit_length())):
        ahead = xp.minimum(found + (1 << bit), last)
        found = xp.where(xp.take_along_axis(ascending, ahead - 1, -1) <= levels, ahead, found)
    return found


@implements(rows.multinomial)
def multinomial(
    backend: Backend,
    outputs: list[Array],
    seed: int,
    weights: Array,
    *,
    count: int,
    replacement: bool,
) -> None:
    xp, (out,) = backend.xp, outputs
    if not out.size:
        return
    least, greatest = (_extreme(backend, weights, op) for op in ("amin", "amax"))
    if not 0 <= least <= greatest < math.inf:
        raise BadValueError("the weights must be finite and not negative")
    possible = xp.empty(weights.shape[:-1], dtypes.int64)
    backend.reduce(weights, possible, op="count_nonzero", dims=(weights.ndim - 1,))
    fewest = int(_extreme(backend, possible, "amin"))
    if fewest < (1 if replacement else count):
        raise BadValueError(f"cannot draw {count} samples from {fewest} weights that are not zero")
    generator, weights = _generator(backend, seed), weights.astype(dtypes.float64)
    if replacement:
        totals = xp.cumsum(weights if greatest < 2.0**960 else weights * 2.0**-64, axis=-1)
        store(
            backend, out, _first_above(xp, totals, generator.random(out.shape) * totals[..., -1:])
        )
        return
    # In a race of exponential clocks that run at these rates, the order of arrival is such a draw.
    times = xp.log(_standard_exponential(xp, generator, weights.shape)) - xp.log(weights)
    store(backend, out, _first_to_arrive(backend, times, count))
