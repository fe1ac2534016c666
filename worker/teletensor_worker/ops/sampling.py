"""Random choices among things: permutations, and samples by weight."""

import math
from collections.abc import Callable

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import blocks
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import random as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.errors import BadValueError
from teletensor_worker.ops import sampling_launches, scratch
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.random import uniforms
from teletensor_worker.ops.reduction import extremes, reduced
from teletensor_worker.ops.registry import implements
from teletensor_worker.ops.weights import arrival, summable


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


def _first_above(ascending: Array, levels: Array) -> Array:
    """A binary search in every row at once, for levels below the row's last element."""
    last = ascending.shape[-1] - 1
    found = np.zeros(levels.shape, dtypes.int64)
    for bit in reversed(range(last.bit_length())):
        ahead = np.minimum(found + (1 << bit), last)
        found = np.where(np.take_along_axis(ascending, ahead - 1, -1) <= levels, ahead, found)
    return found


def _check(backend: Backend, weights: Array, count: int, needed: int) -> None:
    least, greatest = extremes(backend, weights)
    if not 0 <= least <= greatest < math.inf:
        raise BadValueError.of_weight()
    possible = reduced(backend, "count_nonzero", weights, (weights.ndim - 1,), dtypes.int64)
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
    if backend.gpu is not None:
        sampling_launches.sample(backend, out, seed, weights, replacement)
        return
    _check(backend, weights, count, 1 if replacement else count)
    generator = np.random.default_rng(seed % 2**64)
    longest = max(weights.shape[-1], count)
    for block in blocks(weights.shape[:-1], scratch.block_size(backend) // longest):
        _sample(backend, out[block], weights[block], generator.random, replacement)


def _sample(
    backend: Backend, out: Array, weights: Array, draw: Callable[[Shape], Array], replacement: bool
) -> None:
    weights = weights.astype(dtypes.float64)
    if replacement:
        greatest = reduced(backend, "amax", weights, (weights.ndim - 1,))
        totals = np.cumsum(summable(weights, greatest), axis=-1)
        levels = draw(out.shape) * totals[..., -1:]
        store(backend, out, _first_above(totals, levels))
        return
    times = arrival(-np.log1p(-draw(weights.shape)), weights)
    store(backend, out, _first_to_arrive(backend, times, out.shape[-1]))
