"""Reductions over any set of dims: sums, extremes and their positions, and moments.

In each, `dims` is sorted, and the outputs are contiguous and hold the kept dims in order.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops.reduction import HEADROOM
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cpu.elements import computable, is_nonzero, widen
from teletensor_worker.backends.cpu.tiling import plan

# Up to this size, the moments of a single group cost less than planning and walking tiles would.
# It also keeps `dot` below the length at which BLAS starts threads.
SMALL_GROUP = 8192
_ONES = np.ones(SMALL_GROUP)

# For each op: how two partial results combine, and the result for an empty group.
_OPS: dict[str, tuple[np.ufunc, float | None]] = {
    "sum": (np.add, 0),
    "mean": (np.add, math.nan),
    "prod": (np.multiply, 1),
    "amin": (np.minimum, None),
    "amax": (np.maximum, None),
    "count_nonzero": (np.add, 0),
    "any": (np.logical_or, False),
    "all": (np.logical_and, True),
}


def reduce(x: Array, out: Array, *, op: str, dims: tuple[int, ...]) -> None:
    """Reduce each group of `x` to one element of `out`."""
    combine, empty = _OPS[op]
    if x.size == 0:
        if out.size:
            out[...] = empty
        return
    convert: Callable[[Array], Array]
    if op in ("count_nonzero", "any", "all"):
        convert = is_nonzero
    elif op in ("amin", "amax"):
        convert = computable
    else:
        convert = functools.partial(widen, dtype=_accumulator(out.dtype))

    tiling = plan(x.shape, x.strides, dims)
    for batch in tiling.batches():
        total = _total(combine, tiling.tiles(x, batch, convert))
        result = total / tiling.length if op == "mean" else total
        if op in ("sum", "mean") and x.dtype == np.float64 and not np.isfinite(total).all():
            scaled = _total(combine, tiling.tiles(x, batch, lambda tile: tile / HEADROOM))
            scaled /= tiling.length if op == "mean" else 1
            result = np.where(np.isfinite(total), result, scaled * HEADROOM)
        tiling.store(out, batch, result)


def sum_of_squares(x: Array, out: Array, *, dims: tuple[int, ...]) -> None:
    """In float64, which holds the square of any narrower float."""
    tiling = plan(x.shape, x.strides, dims)
    for batch in tiling.batches():
        tiles = tiling.tiles(x, batch, _float64_copy)
        squares = (np.einsum("ij,ij->i", tile, tile) for tile in tiles)
        tiling.store(out, batch, functools.reduce(np.add, squares))


def _total(combine: np.ufunc, tiles: Iterable[Array]) -> Array:
    total: Array = functools.reduce(combine, (combine.reduce(tile, axis=1) for tile in tiles))
    return total


def _accumulator(dtype: DType) -> type[np.generic]:
    if dtype.kind in "biu":
        return np.int64  # wraps to the same bits as any narrower or unsigned type would
    return np.complex128 if dtype.kind == "c" else np.float64


def arg_reduce(
    x: Array, values: Array | None, indices: Array, *, largest: bool, dims: tuple[int, ...]
) -> None:
    """Find each group's first NaN or else its first extreme, counting in row-major order."""
    if x.size == 0:
        return
    tiling = plan(x.shape, x.strides, dims, ordered=True)
    for batch in tiling.batches():
        best, position = first_extreme(tiling.tiles(x, batch, computable), largest)
        tiling.store(indices, batch, position)
        if values is not None:
            tiling.store(values, batch, best)


def first_extreme(tiles: Iterator[Array], largest: bool) -> tuple[Array, Array]:
    """The value and position of each row's first NaN, or else of its first extreme."""
    seen = 0
    for tile in tiles:
        value, column = _extreme_of_tile(tile, largest)
        if seen == 0:
            best, position = value, column
        else:
            # Comparisons with NaN are false: a NaN beats any number, and nothing beats a NaN.
            wins = ~(value <= best if largest else value >= best) & (best == best)
            best = np.where(wins, value, best)
            position = np.where(wins, column + seen, position)
        seen += tile.shape[1]
    return best, position


def _extreme_of_tile(tile: Array, largest: bool) -> tuple[Array, Array]:
    groups, width = tile.shape
    if tile.flags.c_contiguous:
        column = tile.argmax(axis=1) if largest else tile.argmin(axis=1)
        return tile.take(np.arange(0, tile.size, width) + column), column
    # `argmax` would transpose a column-major tile. Instead, find the extreme, mark the elements
    # that equal it with their distance from the end, and take the greatest mark.
    extreme = tile.max(axis=1) if largest else tile.min(axis=1)
    hits = extreme == tile.T
    if np.isnan(extreme).any():
        hits |= np.isnan(tile.T)
    marks = np.arange(width, 0, -1, dtype=np.min_scalar_type(width))
    column = (width - (hits.view(np.uint8) * marks[:, None]).max(axis=0)).astype(np.int64)
    return tile.T.take(column * groups + np.arange(groups)), column


def moments(
    x: Array,
    var: Array,
    mean: Array | None,
    *,
    dims: tuple[int, ...],
    correction: float,
    root: bool,
) -> None:
    """Write each group's variance, or with `root` its standard deviation, and its mean."""
    if x.size == 0:
        var[...] = math.nan
        if mean is not None:
            mean[...] = math.nan
        return
    shift = x.dtype == np.float64
    freedom = max(0.0, x.size // var.size - correction)
    if var.size == 1 and x.size <= SMALL_GROUP:
        centre, squares = _small_moments(x, shift=shift)
        if not shift or _is_in_range(centre, squares):
            var[...] = math.sqrt(squares / freedom) if root else squares / freedom
            if mean is not None:
                mean[...] = centre
            return
    tiling = plan(x.shape, x.strides, dims)
    for batch in tiling.batches():
        tiles = functools.partial(tiling.tiles, x, batch, _float64_copy)
        unit: Array | float = 1.0
        centre, squares = _merge_moments(tiles(), shift=shift)
        if shift and not _is_in_range(centre, squares).all():
            # Again, with each group measured by the power of two below its largest magnitude.
            units = np.ldexp(0.5, np.frexp(_total(np.maximum, map(np.abs, tiles())))[1])
            centre, squares = _merge_moments(
                (tile / units[:, None] for tile in tiles()), shift=True
            )
            unit = units
        squares /= freedom
        tiling.store(var, batch, np.sqrt(squares) * unit if root else squares * unit * unit)
        if mean is not None:
            tiling.store(mean, batch, centre * unit)


def _is_in_range(mean: Array, squares: Array) -> Array:
    """Whether no square can have overflowed or underflowed."""
    return (squares < math.inf) & ((squares > 1e-280) | (abs(mean) > 1e-120))


def _small_moments(x: Array, *, shift: bool) -> tuple[Array, Array]:
    """`_merge_moments` of one small group, in the fewest calls of NumPy."""
    values = x.astype(np.float64).ravel()
    origin = 0.0
    if shift and math.isfinite(values[0]):
        origin = values[0]
        values -= origin
    mean = values.dot(_ONES[: values.size]) / values.size  # Far less code to run than a sum.
    values -= mean
    return mean + origin, values.dot(values)


def _float64_copy(x: Array) -> Array:
    return widen(x, np.float64, copy=True)


def _merge_moments(tiles: Iterator[Array], *, shift: bool) -> tuple[Array, Array]:
    """Each row's mean and sum of squared deviations: two passes per tile, then Chan's merge.

    float64 data has no wider type to be summed in. With `shift`, each group is measured from its
    first element, which keeps the digits that differ and gives a constant group exactly 0.
    """
    count = 0
    for tile in tiles:
        if shift:
            if count == 0:
                origin = np.where(np.isfinite(tile[:, 0]), tile[:, 0], 0.0)
            tile -= origin[:, None]
        width = tile.shape[1]
        tile_sum = np.einsum("ij->i", tile)  # faster than `sum` on short rows
        tile_mean = tile_sum / width
        tile -= tile_mean[:, None]
        tile_squares = np.einsum("ij,ij->i", tile, tile)
        if count == 0:
            total, mean, squares = tile_sum, tile_mean, tile_squares
        else:
            squares += tile_squares + (tile_mean - mean) ** 2 * (count * width / (count + width))
            total += tile_sum
            mean = total / (count + width)
        count += width
    return (mean + origin if shift else mean), squares
