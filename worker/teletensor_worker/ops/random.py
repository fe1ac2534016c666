"""Random ops. Each distribution is one formula over the variates that `draws.py` supplies."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import blocks
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout, Shape
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import random as rows
from teletensor_worker.backends.base import Array, Backend, Key
from teletensor_worker.backends.symbols import Symbol, traced
from teletensor_worker.errors import BadValueError
from teletensor_worker.ops import fusion, scratch
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.draws import Draws, HostDraws, KernelDraws
from teletensor_worker.ops.lowering import Builder, Input, NumberCheck, Operand, lowers
from teletensor_worker.ops.reduction import extremes
from teletensor_worker.ops.registry import Launch, implements, launches, prepare_launch

_CACHED_LAUNCHES = 64

# Takes the draws, the dtype of the result and the parameters.
Sampler: TypeAlias = (
    Callable[[Draws, DType], Array]
    | Callable[[Draws, DType, Array], Array]
    | Callable[[Draws, DType, Array, Array], Array]
)
S = TypeVar("S", bound=Sampler)


def _keys(backend: Backend, out: Array) -> Iterator[Key]:
    """Cuts an output into views, which keeps the scratch small."""
    return ((*key, ...) for key in blocks(out.shape, scratch.block_size(backend)))


def _samples(op: Op, check: NumberCheck | None = None) -> Callable[[S], S]:
    """Draws are in row-major order, so what a seed gives does not depend on the strides."""

    def register(sampler: S) -> S:
        @implements(op)
        def run(
            backend: Backend, outputs: list[Array], seed: int, *args: Number, **_: object
        ) -> None:
            (out,), generator = outputs, np.random.default_rng(seed % 2**64)
            if not out.size:
                return
            if check:
                check(args)
            for key in _keys(backend, out):
                block = out[key]
                packed = block if block.flags.c_contiguous else np.empty(block.shape, out.dtype)
                parts = packed.reshape(-1).view(dtypes.real_part(out.dtype))
                draws = HostDraws(generator, parts.size)
                store(backend, parts, sampler(draws, out.dtype, *(np.array(x)[()] for x in args)))
                if packed is not block:
                    store(backend, block, packed)

        @lowers(op)
        def lower(
            build: Builder, outputs: Sequence[Operand], seed: Symbol, *args: Symbol, **_: object
        ) -> None:
            (out,) = outputs
            parts = out.as_real() if out.dtype in dtypes.COMPLEX else out
            if check:
                build.check_numbers(check, *args)
            build.write(parts, traced(sampler, KernelDraws(seed, parts.shape), out.dtype, *args))

        launches(op)(fusion.launcher)
        return sampler

    return register


@_samples(rows.uniform)
def uniform(draws: Draws, dtype: DType, low: Array, high: Array) -> Array:
    dtype = dtypes.real_part(dtype)
    wide = dtypes.widen_half(dtype)
    values = (low.astype(wide) + draws.uniform(wide) * (high - low).astype(wide)).astype(dtype)
    # Rounding can reach the bound that is left out. Moving those to the other keeps shares even.
    return np.where(values >= high.astype(dtype), low.astype(dtype), values)


@_samples(rows.normal)
def normal(draws: Draws, dtype: DType, mean: Array, std: Array) -> Array:
    if dtype in dtypes.COMPLEX:  # Its parts share its variance.
        std = std / math.sqrt(2)
    wide = dtypes.widen_half(dtypes.real_part(dtype))
    return mean.astype(wide) + draws.normal(wide) * std.astype(wide)


@_samples(rows.log_normal)
def log_normal(draws: Draws, dtype: DType, mean: Array, std: Array) -> Array:
    return np.exp(normal(draws, draws.precision(dtype), mean, std))


@_samples(rows.cauchy)
def cauchy(draws: Draws, dtype: DType, median: Array, sigma: Array) -> Array:
    wide = draws.precision(dtype)
    return median.astype(wide) + draws.cauchy(wide) * sigma.astype(wide)


@_samples(rows.exponential)
def exponential(draws: Draws, dtype: DType, rate: Array) -> Array:
    wide = draws.precision(dtype)
    return draws.exponential(wide) / rate.astype(wide)


@_samples(rows.geometric)
def geometric(draws: Draws, dtype: DType, p: Array) -> Array:
    # In float32 a small p would skip counts, even some that a float32 holds.
    trials = np.floor(exponential(draws, dtypes.float64, -np.log1p(-p))) + 1
    if dtype in dtypes.INTEGER:  # The last double that does not overflow it.
        return np.minimum(trials, math.nextafter(np.iinfo(dtype).max + 1, 0))
    return trials


def _check_range(bounds: Sequence[Number]) -> None:
    lowest, highest = (bound.real for bound in bounds)
    if not 0 <= highest - lowest < 2**64:
        raise BadValueError(f"cannot draw from {lowest} to {highest}")


@_samples(rows.randint, _check_range)
def randint(draws: Draws, dtype: DType, lowest: Array, highest: Array) -> Array:
    start, stop = lowest.astype(dtypes.uint64), highest.astype(dtypes.uint64)
    values = draws.up_to(stop - start) + start
    if dtype in dtypes.EXACT:
        return values
    signed = values.view(dtypes.int64)
    return np.where(lowest < 0, signed.astype(dtypes.float64), values.astype(dtypes.float64))


def _check_probabilities(extremes: Sequence[Number]) -> None:
    for p in extremes:
        if not 0 <= p.real <= 1:
            raise BadValueError(f"a probability must be from 0 to 1, not {p}")


@lowers(rows.bernoulli)
def _lower_bernoulli(
    build: Builder, outputs: Sequence[Operand], seed: Symbol, p: Input, **attrs: object
) -> None:
    (out,) = outputs
    if isinstance(p, Symbol):
        build.check_numbers(_check_probabilities, p)
    else:
        each = build.read(p, p.shape)
        is_bad = ~((each >= 0) & (each <= 1))
        build.forbid(p.shape, is_bad, "BAD_PROBABILITY", each.astype(dtypes.float64))
    build.write(out, KernelDraws(seed, out.shape).happens(build.read(p, out.shape)))


launches(rows.bernoulli)(fusion.launcher)


@functools.lru_cache(_CACHED_LAUNCHES)
def _uniform_launch(backend: Backend, shape: Shape) -> Launch | None:
    numbers = [dtypes.uint64, dtypes.float64, dtypes.float64]
    layout = Layout.contiguous(dtypes.float64, shape)
    kernel = prepare_launch(rows.uniform, backend, [layout], numbers, {})
    return kernel.launch if kernel else None


def uniforms(backend: Backend, seed: int, shape: Shape) -> Array:
    launch = _uniform_launch(backend, shape)
    if backend.gpu is None or launch is None:
        return np.random.default_rng(seed % 2**64).random(shape)
    values = backend.xp.empty(shape, dtypes.float64)
    launch(backend.gpu.address(values), seed % 2**64, 0.0, 1.0)
    return values


@implements(rows.bernoulli)
def bernoulli(
    backend: Backend, outputs: list[Array], seed: int, p: Array | Number, **attrs: object
) -> None:
    (out,) = outputs
    if not out.size:
        return
    _check_probabilities([p] if isinstance(p, Number) else extremes(backend, p))
    generator = np.random.default_rng(seed % 2**64)
    chances = np.broadcast_to(p, out.shape)
    for key in _keys(backend, out):
        block = out[key]
        store(backend, block, generator.random(block.shape) < chances[key])
