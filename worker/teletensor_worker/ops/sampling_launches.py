"""`multinomial` on a GPU, by the two methods of `weights.py`.

Bad weights raise a flag. They then give meaningless samples, but harm nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, cast

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import random as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cuda import scan, search
from teletensor_worker.backends.cuda.generator.mapping import prepare_check, prepare_map
from teletensor_worker.backends.symbols import Symbol, traced
from teletensor_worker.ops import fusion
from teletensor_worker.ops.lowering import setting
from teletensor_worker.ops.reduction import reduced
from teletensor_worker.ops.registry import Launch
from teletensor_worker.ops.weights import arrival, summable

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_CACHED_SAMPLERS = 64
_FEW_WINNERS, _FEW_RUNNERS = 128, 1 << 22  # More would tie in float32, and ties go by index.

# Takes the backend, the result, the seed and the weights.
_Sampler: TypeAlias = Callable[[Backend, Array, int, Array], None]


def sample(backend: Backend, out: Array, seed: int, weights: Array, replacement: bool) -> None:
    gpu = backend.gpu
    assert gpu is not None
    check_weights, check_counts, draw = _prepare(gpu, *map(gpu.layout, (out, weights)), replacement)
    possible = reduced(backend, "count_nonzero", weights, (weights.ndim - 1,), dtypes.int64)
    check_weights(gpu.address(weights))
    check_counts(gpu.address(possible))
    draw(backend, out, seed % 2**64, weights)


@functools.lru_cache(_CACHED_SAMPLERS)
def _prepare(
    gpu: "Gpu", out: Layout, weights: Layout, replacement: bool
) -> tuple[Launch, Launch, _Sampler]:
    *batch, count = out.shape
    possible = Layout.contiguous(dtypes.int64, (*batch, 1))
    fewest = setting(dtypes.int64, 1 if replacement else count)
    return (
        prepare_check(gpu, _is_bad_weight, "BAD_WEIGHT", weights, 0),
        prepare_check(gpu, lambda found: found < fewest, "FEW_WEIGHTS", possible, count),
        _by_totals(gpu, out, weights) if replacement else _by_race(gpu, weights, count),
    )


def _is_bad_weight(weight: Symbol) -> Symbol:
    return cast(Symbol, ~((weight >= 0) & (weight < math.inf)))


def _fill(gpu: "Gpu", op: Op, out: Layout, parameters: int) -> Launch:
    kernel = fusion.launcher(op, gpu, [out], [dtypes.uint64, *[dtypes.float64] * parameters], {})
    assert kernel is not None and kernel.launch is not None
    return kernel.launch


def _by_race(gpu: "Gpu", weights: Layout, count: int) -> _Sampler:
    is_small = count <= _FEW_WINNERS and weights.shape[-1] <= _FEW_RUNNERS
    dtype = dtypes.widen_half(weights.dtype) if is_small else dtypes.float64
    layout = Layout.contiguous(dtype, weights.shape)
    draw = _fill(gpu, rows.exponential, layout, 1)
    weigh = prepare_map(gpu, functools.partial(traced, arrival), layout, layout, weights)

    def race(backend: Backend, out: Array, seed: int, weights: Array) -> None:
        times, least = (backend.xp.empty(x.shape, layout.dtype) for x in (weights, out))
        draw(gpu.address(times), seed, 1.0)
        weigh(*map(gpu.address, (times, times, weights)))
        backend.topk(times, least, out, k=out.shape[-1], dim=out.ndim - 1, largest=False)

    return race


def _by_totals(gpu: "Gpu", out: Layout, weights: Layout) -> _Sampler:
    """The last total of a row is not searched, so every sample is in range."""
    *batch, length = weights.shape
    of_totals, of_levels = (Layout.contiguous(dtypes.float64, x.shape) for x in (weights, out))
    shrink = None
    if weights.dtype == dtypes.float64:
        greatest = Layout.contiguous(dtypes.float64, (*batch, 1))
        shrink = prepare_map(gpu, functools.partial(traced, summable), of_totals, weights, greatest)
        weights = of_totals
    add_up = scan.prepare(gpu, "cumsum", of_totals, weights, len(batch))
    draw = _fill(gpu, rows.uniform, of_levels, 2)
    last = of_totals._replace(offset=length - 1, shape=(*batch, 1))
    stretch = prepare_map(gpu, lambda share, total: share * total, of_levels, of_levels, last)
    locate = search.prepare(
        gpu, out, of_totals._replace(shape=(*batch, length - 1)), of_levels, right=True
    )

    def look_up(backend: Backend, out: Array, seed: int, weights: Array) -> None:
        totals, levels = (backend.xp.empty(x.shape, dtypes.float64) for x in (weights, out))
        if shrink is not None:
            given, weights = weights, backend.xp.empty_like(totals)
            peaks = reduced(backend, "amax", given, (len(batch),))
            shrink(*map(gpu.address, (weights, given, peaks)))
        add_up(gpu.address(totals), gpu.address(weights))
        draw(gpu.address(levels), seed, 0.0, 1.0)
        stretch(gpu.address(levels), gpu.address(levels), gpu.address(totals) + last.start)
        locate(*map(gpu.address, (out, totals, levels)))

    return look_up
