"""Decides how an op runs on sharded tensors. The first of these that fits is used:

1. Shard by shard, cut like the target or else like the largest input, if `axes` allows it
   and that does not copy a large input to every worker.
2. By the op's own way of working across shards.
3. Shard by shard, after cutting the inputs along another dimension that `axes` allows.
4. On one worker, if one has the room.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from teletensor._base import host
from teletensor._client import borrowed
from teletensor._core.backing import Backing, Operand
from teletensor._core.dense import Dense
from teletensor._core.dispatch import call, wrap
from teletensor._core.tensor import Tensor
from teletensor._sharded import aligning, cuts, gathering, moving
from teletensor._sharded.cuts import Pieces
from teletensor._sharded.job import ACROSS, Job
from teletensor_protocol.ops import (
    Attrs,
    Family,
    Op,
    Spec,
    axes,
    indexing,
    linalg,
    order,
    selection,
)

if TYPE_CHECKING:
    from teletensor._core.device import Device

# These can look elements up where they lie, and need not copy a large table to every worker.
_LOOK_UPS = frozenset(
    [indexing.index, indexing.index_select, indexing.gather, order.searchsorted, selection.isin]
)


def run(
    workers: tuple[Device, ...],
    op: Op,
    operands: Sequence[Operand],
    attrs: Attrs,
    target: Backing | None,
) -> list[Pieces]:
    specs = [Spec.of(x.layout if isinstance(x, Backing) else x.dtype) for x in operands]
    outputs = op.infer(specs, attrs)
    if target is not None:
        for part in target.parts:  # All of them now, so that none is written if one is refused.
            op.check_target([outputs[0]._replace(shape=part.layout.shape)], part.layout)
            borrowed.check_writable(cast(Dense, part).storage)
        op.check_target(outputs, target.layout)
    inputs = [host.as_number(x) if isinstance(x, np.generic) else wrap(x) for x in operands]
    job = Job(workers, op, inputs, attrs, outputs, None if target is None else wrap(target))
    tensors = [x for x in (job.target, *inputs) if isinstance(x, Tensor)]
    members = set(workers)
    for part in (part for x in tensors for part in x._data.parts):
        if part.device not in members:
            raise ValueError(f"{part.device} is of another cluster; move its tensor with .to()")

    sharded = [x for x in tensors if x.sharded_dim is not None]
    if sharded:
        labels = axes.labels(op, [spec.shape for spec in specs], outputs[0].shape, attrs)
        lead = max(sharded, key=lambda x: x.nbytes) if job.target is None else job.target
        dim = _result_dim(job, lead, labels, lead.sharded_dim)
        is_long_inside = dim is not None and _is_long_inside(job, labels, dim)
        if is_long_inside and (results := ACROSS[op](job)) is not None:
            return results
        if dim is None or _would_copy_table(job, labels, dim):
            if op in ACROSS and (results := ACROSS[op](job)) is not None:
                return results
            if (results := _along_another_dim(job, lead, labels)) is not None:
                return results
        if dim is not None:
            return aligning.on_each_shard(job, labels, dim, cuts.cut_of(lead))
    return _on_one_worker(job, tensors)


def _result_dim(job: Job, lead: Tensor, labels: list[axes.Labels], dim: int | None) -> int | None:
    """Where the results are cut if `lead` is cut along `dim`, unless the op cannot be split so."""
    if dim is None:
        return None
    if lead is not job.target:
        found = labels[next(at for at, x in enumerate(job.inputs) if x is lead)][dim]
        fits = found is not None and job.outputs[0].shape[found] == lead.shape[dim]
        return found if fits else None
    return dim if job.op.family in (Family.ELEMENTWISE, Family.RANDOM) else labels[0][dim]


def _would_copy_table(job: Job, labels: list[axes.Labels], dim: int) -> bool:
    """Whether a look-up that is cut along `dim` would send every worker more than its share."""
    return job.op in _LOOK_UPS and _largest_copied(job, labels, dim) > cuts.GATHERED_ELEMENTS


def _largest_copied(job: Job, labels: list[axes.Labels], dim: int) -> int:
    """The size of a sharded input that every worker would get, if that is more than its share."""
    most = max(x.nbytes for x in job.inputs)
    pairs = zip(job.inputs, labels, strict=True)
    copied = [x for x, own in pairs if x.sharded_dim is not None and dim not in own]
    return max((x.size for x in copied if x.nbytes * len(job.workers) > most), default=0)


def _is_long_inside(job: Job, labels: list[axes.Labels], dim: int) -> bool:
    """Whether it is a product like `x @ x.T` of a few long rows, whose result is far smaller."""
    if job.op is not linalg.matmul or job.target is not None:
        return False
    products = len(job.workers) * math.prod(job.outputs[0].shape)
    return _largest_copied(job, labels, dim) > max(products, cuts.UNSHARDED_ELEMENTS)


def _along_another_dim(job: Job, lead: Tensor, labels: list[axes.Labels]) -> list[Pieces] | None:
    """The longest that serves. Each element moves once, and each worker gets whole lines."""
    if (
        lead.sharded_dim is None
        or len(cuts.filled(lead)) < 2
        or lead.size <= cuts.GATHERED_ELEMENTS
    ):
        return None
    others = [dim for dim, size in enumerate(lead.shape) if size > 1 and dim != lead.sharded_dim]
    dims = [_result_dim(job, lead, labels, dim) for dim in others]
    shape = job.outputs[0].shape
    dim = max((dim for dim in dims if dim is not None), key=shape.__getitem__, default=None)
    if dim is None:
        return None
    cut = cuts.even_cut(job.helpers[: shape[dim]], shape[dim])
    results = aligning.on_each_shard(job._replace(target=None), labels, dim, cut)
    if job.target is None:
        return results
    places = [job.target.narrow(dim, span.start, span.length) for span in cut]
    for place, piece in zip(places, results[0].tensors, strict=True):
        place.copy_(piece)
    return []


def _on_one_worker(job: Job, tensors: list[Tensor]) -> list[Pieces]:
    spread = job.target is not None and job.target.sharded_dim is not None
    anchor = max(tensors, key=lambda x: x.nbytes) if job.target is None else job.target
    home, is_fixed = cuts.home_of(anchor), job.target is not None and not spread
    if any(x.sharded_dim is not None for x in tensors):
        home = gathering.home_with_room(
            [x for x in job.inputs if isinstance(x, Tensor)],
            0 if is_fixed else sum(spec.layout().nbytes for spec in job.outputs),
            [home] if is_fixed else [home, *job.helpers],
        )
    inputs = [moving.on(x, home) if isinstance(x, Tensor) else x for x in job.inputs]
    if job.target is None:
        return cuts.whole(*call(job.op, inputs, job.attrs))
    if spread:
        job.target.copy_(call(job.op, inputs, job.attrs)[0])
    else:
        call(job.op, inputs, job.attrs, target=job.target.shards[0])
    return []
