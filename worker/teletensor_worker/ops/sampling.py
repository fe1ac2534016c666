"""Random choices among things: permutations, and samples by weight."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import blocks
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape
from teletensor_protocol.ops import random as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cuda.generator.mapping import prepare_check
from teletensor_worker.backends.namespace import Namespace
from teletensor_worker.backends.symbols import Symbol
from teletensor_worker.errors import BadValueError
from teletensor_worker.ops import scratch
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.lowering import setting
from teletensor_worker.ops.random import uniforms
from teletensor_worker.ops.reduction import extremes, reduced
from teletensor_worker.ops.registry import Launch, implements

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_CACHED_CHECKS = 64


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
        times = uniforms(backend, seed, (count,))
        store(backend, outputs[0], _first_to_arrive(backend, times, count))


def _first_above(xp: Namespace, ascending: Array, levels: Array) -> Array:
    """A binary search in every row at once, for levels below the row's last element."""
    last = ascending.shape[-1] - 1
    found = xp.zeros(levels.shape, dtypes.int64)
    for bit in reversed(range(last.bit_length())):
        ahead = xp.minimum(found + (1 << bit), last)
        found = xp.where(xp.take_along_axis(ascending, ahead - 1, -1) <= levels, ahead, found)
    return found


def _is_bad_weight(weight: Symbol) -> Symbol:
    return cast(Symbol, ~((weight >= 0) & (weight < math.inf)))


@functools.lru_cache(_CACHED_CHECKS)
def _check_launches(
    gpu: "Gpu", weights: Layout, possible: Layout, count: int, needed: int
) -> tuple[Launch, Launch]:
    fewest = setting(dtypes.int64, needed)
    return (
        prepare_check(gpu, _is_bad_weight, "BAD_WEIGHT", weights, 0),
        prepare_check(gpu, lambda found: found < fewest, "FEW_WEIGHTS", possible, count),
    )


def _check(backend: Backend, weights: Array, possible: Array, count: int, needed: int) -> None:
    """On a GPU it raises a flag. Bad weights then give meaningless samples, but harm nothing."""
    if gpu := backend.gpu:
        checks = _check_launches(gpu, gpu.layout(weights), gpu.layout(possible), count, needed)
        for check, array in zip(checks, (weights, possible), strict=True):
            check(gpu.address(array))
        return
    least, greatest = extremes(backend, weights)
    if not 0 <= least <= greatest < math.inf:
        raise BadValueError.of_weight()
    if possible.min() < needed:
        raise BadValueError.of_few_weights(int(possible.min()), count)


@implements(rows.multinomial, can_fail=True)
def multinomial(
    backend: Backend,
    outputs: list[Array],
    seed: int,
    weights: Array,
    *,
    count: int,
    replacement: bool,
) -> None:
    (out,) = outputs
    if not out.size:
        return
    possible = reduced(backend, "count_nonzero", weights, (weights.ndim - 1,), dtypes.int64)
    _check(backend, weights, possible, count, 1 if replacement else count)
    if backend.gpu is not None:
        _sample(backend, out, weights, functools.partial(uniforms, backend, seed), replacement)
        return
    generator = np.random.default_rng(seed % 2**64)
    longest = max(weights.shape[-1], count)
    for block in blocks(weights.shape[:-1], scratch.block_size(backend) // longest):
        _sample(backend, out[block], weights[block], generator.random, replacement)


def _sample(
    backend: Backend, out: Array, weights: Array, draw: Callable[[Shape], Array], replacement: bool
) -> None:
    xp, weights = backend.xp, weights.astype(dtypes.float64)
    if replacement:
        greatest = reduced(backend, "amax", weights, (weights.ndim - 1,))
        totals = xp.cumsum(weights * xp.where(greatest < 2.0**960, 1, 2.0**-64), axis=-1)
        levels = draw(out.shape) * totals[..., -1:]
        store(backend, out, _first_above(xp, totals, levels))
        return
    # In a race of exponential clocks that run at these rates, the order of arrival is such a draw.
    times = xp.log(-xp.log1p(-draw(weights.shape))) - xp.log(weights)
    store(backend, out, _first_to_arrive(backend, times, out.shape[-1]))
