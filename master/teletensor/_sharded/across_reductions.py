"""Reducing and multiplying along the sharded dimension.

Each shard is boiled down where it lies. The partial results go to one worker, and are merged there
in the order of the shards, so the answer does not depend on timing. Empty shards take no part.
Partial results that are large are dealt out instead, and each worker merges its band of them.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from teletensor._base import sites
from teletensor._core.composite import composite_merge
from teletensor._core.dispatch import call, is_offered
from teletensor._sharded import cuts, merging, moving
from teletensor._sharded.cuts import Partition, Pieces
from teletensor._sharded.job import Job, across
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import Attrs, Op, Spec, linalg, reduction

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

_TILE = 1 << 22  # Elements.
_TURNS = 4


def _wide(dtype: DType) -> DType:
    return dtypes.promote(dtype, dtypes.float64) if dtype in dtypes.INEXACT else dtype


def _are_lines_short(job: Job, op: Op, attrs: Attrs, shards: int) -> bool:
    """If so, each worker is better given whole ones."""
    shape, x = job.outputs[0].shape, job.inputs[0]
    if (partials := shards * math.prod(shape)) <= cuts.UNSHARDED_ELEMENTS or max(shape) < shards:
        return False
    specs = op.infer([Spec(x.shape, x.dtype)], attrs)
    return cuts.are_bulky(partials, sum(spec.dtype.itemsize for spec in specs), x)


def _partials(job: Job, op: Op, **attrs: Any) -> tuple[Shape, list[Tensor]] | None:
    """The shards' lengths, and each result of `op` on them, stacked."""
    filled, attrs = cuts.filled(job.inputs[0]), {**job.attrs, **attrs}
    if len(filled) < 2 or _are_lines_short(job, op, attrs, len(filled)):
        return None
    site = sites.current(1)
    rows = [call(op, [shard], attrs, site=site) for _, shard in filled]
    return tuple([stop - start for (_, start, stop), _ in filled]), merging.stacks(job, rows)


def _for_each(stacked: Tensor, lengths: Shape, term: merging.Term) -> Tensor:
    return merging.series(stacked, lengths, term).view(-1, *[1] * (stacked.ndim - 1))


def _count(job: Job) -> int:
    return math.prod(job.inputs[0].shape[dim] for dim in job.attrs["dims"])


def _is_widest(job: Job) -> bool:
    """Whether no dtype has room for the sums or the squares of the elements."""
    return dtypes.real_part(job.inputs[0].dtype) == dtypes.float64


def _weighted_mean(stacked: Tensor, lengths: Shape) -> Tensor:
    """The weights are exact, and add up to less than 1, so that nothing overflows."""
    scale = 1 << sum(lengths).bit_length()
    weights = _for_each(stacked, lengths, lambda start, length: (length / scale, 0.0))
    return (stacked * weights).sum(0) / (sum(lengths) / scale)


_merged_means = composite_merge(_weighted_mean)


@composite_merge
def _total(sums: Tensor, scaled: Tensor) -> Tensor:
    total, small = sums.sum(0), scaled.sum(0)
    pairs = [(total.real, small.real), *([(total.imag, small.imag)] if total.is_complex() else [])]
    for plain, shrunk in pairs:
        plain.copy_(plain.where(plain.isfinite() | shrunk.isnan(), shrunk * reduction.HEADROOM))
    return total


@across(reduction.sum_)
def _sum(job: Job) -> list[Pieces] | None:
    x, (spec,) = job.inputs[0], job.outputs
    if not (_is_widest(job) and spec.dtype == x.dtype and is_offered(reduction.scaled_sum, x)):
        return _reduce_twice(job)
    job = job._replace(attrs={name: job.attrs[name] for name in ("dims", "keepdim")})
    found = _partials(job, reduction.scaled_sum)
    return None if found is None else cuts.pieces_of(_total(*found[1]))


@across(
    *(reduction.prod, reduction.mean, reduction.count_nonzero),
    *(reduction.amin, reduction.amax, reduction.any_, reduction.all_),
    *(reduction.norm, reduction.logsumexp),
)
def _reduce_twice(job: Job) -> list[Pieces] | None:
    op, (spec,) = job.op, job.outputs
    wide = {"dtype": _wide(spec.dtype)} if "dtype" in job.attrs else {}
    by_sums = op is reduction.mean and not _is_widest(job)
    found = _partials(job, reduction.sum_ if by_sums else op, **wide)
    if found is None:
        return None
    lengths, (stacked,) = found
    if by_sums:
        merged = stacked.sum(0) / _count(job)
    elif op is reduction.mean:
        merged = _merged_means(stacked, lengths)
    elif op is reduction.count_nonzero or job.attrs.get("p") == 0:
        merged = stacked.sum(0)
    else:
        (merged,) = call(op, [stacked], {**job.attrs, **wide, "dims": (0,), "keepdim": False})
    return cuts.pieces_of(merged.to(spec.dtype))


def _moments_of_whole_lines(job: Job, wide: DType) -> list[Pieces] | None:
    """For lines so short that the shards' means and variances would be over half their size."""
    x, dims = job.inputs[0], job.attrs["dims"]
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    if not kept or len(cuts.filled(x)) < 2:
        return None
    dim = max(kept, key=x.shape.__getitem__)
    lines = merging.joined(job, dim, cuts.recut(x, dim, cuts.even_cut(job.helpers, x.shape[dim])))
    found = zip(call(job.op, [lines], {**job.attrs, "dtype": wide}), job.outputs, strict=True)
    del lines
    return cuts.pieces_of(*(each.to(spec.dtype) for each, spec in found))


@across(reduction.var, reduction.var_mean)
def _moments(job: Job) -> list[Pieces] | None:
    attrs, is_widest, x = job.attrs, _is_widest(job), job.inputs[0]
    wide, partials = _wide(attrs["dtype"]), len(job.workers) * math.prod(job.outputs[0].shape)
    if cuts.are_bulky(partials, 2 * wide.itemsize, x):
        return _moments_of_whole_lines(job, wide)
    found = _partials(job, reduction.var_mean, dtype=wide, correction=0.0, root=is_widest)
    if found is None:
        return None
    lengths, (spreads, means) = found
    divisor, kinds = max(_count(job) - attrs["correction"], 0.0), [x.dtype for x in job.outputs]
    options = (*kinds,), attrs["root"], is_widest
    return cuts.pieces_of(*_pooled(spreads, means, lengths, _count(job), divisor, *options))


@composite_merge
def _pooled(
    spreads: Tensor,
    means: Tensor,
    lengths: Shape,
    count: int,
    divisor: float,
    kinds: tuple[DType, ...],
    root: bool,
    is_widest: bool,
) -> list[Tensor]:
    """Chan's merge of (count, mean, squared deviations), for all shards at once."""
    variances, centres = spreads, means
    if is_widest:  # Measured by a power of two near the largest, the squares are in range.
        largest = spreads.maximum(means.abs()).amax(0).clamp(2.0**-1022, 2.0**1023)
        unit = 2.0 ** largest.log2().floor()
        variances, centres = (spreads / unit) ** 2, means / unit
    offsets = centres - centres[0]  # From one of the data's own, so that constants give exactly 0.
    deviations = (offsets - _weighted_mean(offsets, lengths)).abs()
    spread = _weighted_mean(variances + deviations * deviations, lengths) * count / divisor
    result = spread.sqrt() if root else spread
    if is_widest:
        result = result * unit if root else spread * unit * unit
    return [result.to(kinds[0]), *(_weighted_mean(means, lengths).to(kind) for kind in kinds[1:])]


@across(reduction.min_, reduction.max_)
def _extreme(job: Job) -> list[Pieces] | None:
    x, dims = job.inputs[0], job.attrs["dims"]
    found = _partials(job, job.op)
    if found is None:
        return None
    lengths, (values, indices) = found
    inner = math.prod(x.shape[each] for each in dims if each > x.sharded_dim)
    is_first, largest = x.sharded_dim == dims[0], job.op is reduction.max_
    return cuts.pieces_of(*_first_extreme(values, indices, lengths, inner, is_first, largest))


@composite_merge
def _first_extreme(
    values: Tensor, indices: Tensor, lengths: Shape, inner: int, is_first: bool, largest: bool
) -> tuple[Tensor, Tensor]:
    """Indices count in row-major order over the reduced dimensions, of which one was cut short.

    That one has `inner` elements after each of its own, and `is_first` if none comes before it.
    """
    if not is_first:
        own = _for_each(indices, lengths, lambda start, length: (length * inner, 0))
        indices = indices + indices // own * (sum(lengths) * inner - own)
    indices = indices + _for_each(indices, lengths, lambda start, n: (start * inner, n * inner))
    if not is_first:  # In the order of their indices, the first extreme is the first of all.
        indices, by_index = indices.topk(len(lengths), 0, largest=False)
        values = values.gather(0, by_index)
    best, winner = values.max(0, True) if largest else values.min(0, True)
    return best[0], indices.gather(0, winner)[0]


@across(linalg.matmul)
def _inner_product(job: Job) -> list[Pieces] | None:
    """Each worker multiplies its share of the inner dimension, and the products add."""
    (a, b), (spec,) = job.inputs, job.outputs
    inner = a.ndim - 1, max(b.ndim - 2, 0)
    leads = [x for x, dim in zip((a, b), inner, strict=True) if x.sharded_dim == dim]
    if leads:
        spans = cuts.cut_of(max(leads, key=lambda x: x.nbytes))
    elif None not in (a.sharded_dim, b.sharded_dim):
        spans = cuts.even_cut(job.helpers, a.shape[-1])
    else:
        return None
    if len(cut := tuple(span for span in spans if span.length)) < 2:
        return None
    home = max(cut, key=lambda span: span.length).device
    first, *rest = products = _products(job, inner, cut)
    if first.size * len(products) <= cuts.UNSHARDED_ELEMENTS:
        return cuts.whole(
            moving.stacked_on(products, home).sum(0, dtype=first.dtype).to(spec.dtype)
        )
    total = moving.on(first, home)
    for product in rest:
        total = total + moving.on(product, home)
    return cuts.whole(total.to(spec.dtype))


def _products(job: Job, inner: tuple[int, int], cut: Partition) -> list[Tensor]:
    """One for each span. Operands that must be moved or converted go a part at a time."""
    (a, b), dtype = job.inputs, job.outputs[0].dtype
    pairs, is_half = zip((a, b), inner, strict=True), dtype in dtypes.HALF
    copied = max(x.size if is_half or x.sharded_dim != dim else 0 for x, dim in pairs)
    # A turn also takes a product more, for each worker.
    least = max(cuts.UNSHARDED_ELEMENTS, len(cut) * math.prod(job.outputs[0].shape))
    turns = max(_TURNS if copied > least else 1, is_half * math.ceil(copied / len(cut) / _TILE))
    totals: list[Tensor] = []
    for spans in zip(*(span.split(turns) for span in cut), strict=True):
        lefts, rights = cuts.recut(a, inner[0], spans), cuts.recut(b, inner[1], spans)
        for at in range(len(cut)):
            product = _wide_product(lefts.pop(0), rights.pop(0), dtype)
            if at < len(totals):
                totals[at] += product
            else:
                totals.append(product)
    return totals


def _wide_product(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """In halves, a share could overflow, or round away what is left when others cancel it."""
    wide = dtypes.widen_half(dtype)
    return a @ b if wide == dtype else a.to(dtype).to(wide) @ b.to(dtype).to(wide)
