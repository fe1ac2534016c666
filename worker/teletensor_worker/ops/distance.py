"""Distances between all pairs of points, a block of pairs at a time and in double precision.

A GPU has kernels of its own, and comes here only with empty operands.
"""

import math

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import blocks, runs, tiles
from teletensor_protocol.ops import linalg as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.indexing import true_places
from teletensor_worker.ops.reduction import reduced
from teletensor_worker.ops.registry import implements
from teletensor_worker.ops.scratch import block_size

_MIN_POINTS_FOR_MATMUL = 16
_LEAST_TRUSTED = 1e-280  # A lesser sum may have lost terms to underflow.


@implements(rows.cdist)
def cdist(backend: Backend, outputs: list[Array], a: Array, b: Array, *, p: float) -> None:
    (out,) = outputs
    width = a.shape[-1]
    if out.size == 0 or width == 0:
        out.fill(0)
        return
    a, b = (backend.xp.broadcast_to(x, out.shape[:-2] + x.shape[-2:]) for x in (a, b))
    if p == 2 and min(out.shape[-2:]) >= _MIN_POINTS_FOR_MATMUL:
        _by_matmul(backend, out, a, b)
        return
    for block in blocks(out.shape, block_size(backend) // width):
        *batch, down, across = block
        pairs = a[(*batch, down, None)], b[(*batch, None, across)]
        store(backend, out[block], _by_differences(backend, *pairs, p))


def _by_differences(backend: Backend, a: Array, b: Array, p: float) -> Array:
    xp = backend.xp
    gaps = a.astype(dtypes.float64) - b.astype(dtypes.float64)
    if p == 0:
        return _over_last(backend, "sum", (gaps != 0).astype(dtypes.float64))
    xp.abs(gaps, out=gaps)
    if p in (1, math.inf):
        return _over_last(backend, "sum" if p == 1 else "amax", gaps)
    sums = _over_last(backend, "sum", gaps**p)
    distances = sums ** (1 / p)
    if p > 1 and (strays := ~((sums > _LEAST_TRUSTED) & (sums < math.inf))).any():
        # Measured by the largest difference, no power is above 1 and their sum is at least 1.
        gaps = gaps[strays]
        largest = _over_last(backend, "amax", gaps)
        unit = xp.where((largest > 0) & (largest < math.inf), largest, 1)
        distances[strays] = unit * _over_last(backend, "sum", (gaps / unit[:, None]) ** p) ** (
            1 / p
        )
    return distances


def _over_last(backend: Backend, op: str, x: Array) -> Array:
    return reduced(backend, op, x, (x.ndim - 1,))[..., 0]


def _squared_norms(backend: Backend, x: Array) -> Array:
    return _over_last(backend, "sum", x * x)


def _by_matmul(backend: Backend, out: Array, a: Array, b: Array) -> None:
    budget, width = block_size(backend), a.shape[-1]
    side = max(1, min(math.isqrt(budget), budget // width))
    m, n = out.shape[-2:]
    cost = min(m, side) * min(n, side) + min(max(m, n), side) * width
    for down, across in tiles((m, n), (side, side)):
        for batch in blocks(out.shape[:-2], budget // cost):
            tile = out[(*batch, down, across)]
            _euclidean_tile(backend, tile, a[(*batch, down)], b[(*batch, across)])


def _euclidean_tile(backend: Backend, out: Array, a: Array, b: Array) -> None:
    """|a - b|^2 = |a|^2 + |b|^2 - 2 a.b is fast, but it cancels where a is near b.

    So the pairs that lose more bits than `out` can spare are done again by their differences.
    Moving the origin to one of the points keeps them few, even for a cloud that is far from zero.
    """
    xp = backend.xp
    origin = b[..., :1, :].astype(dtypes.float64)
    x, y = (points.astype(dtypes.float64) - origin for points in (a, b))
    scale = _squared_norms(backend, x)[..., None] + _squared_norms(backend, y)[..., None, :]
    squares = xp.matmul(-2 * x, y.swapaxes(-2, -1))
    squares += scale
    scale *= 2.0**-4 if out.dtype == dtypes.float64 else 2.0**-22
    scale += _LEAST_TRUSTED
    doubtful = true_places(backend, ~((squares > scale) & (squares < math.inf)))  # NaN too
    distances = xp.sqrt(xp.abs(squares, out=squares), out=squares)
    step = max(1, block_size(backend) // a.shape[-1])
    for run in runs(doubtful.shape[1], step):
        *batch, i, j = doubtful[:, run]
        distances[(*batch, i, j)] = _by_differences(backend, a[(*batch, i)], b[(*batch, j)], 2)
    store(backend, out, distances)
