"""Decides how an op runs on sharded tensors. The first of these that fits is used:

1. Shard by shard, cut like the target or else like the largest input, if `axes` allows it.
2. By the op's own way of working across shards.
3. On one worker, if the inputs are small enough to gather.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from teletensor._base import host
from teletensor._client import borrowed
from teletensor._core.backing import Backing, Operand
from teletensor._core.dense import Dense
from teletensor._core.dispatch import call, wrap
from teletensor._core.tensor import Tensor
from teletensor._sharded import axes, cuts
from teletensor._sharded.cuts import Pieces, Span
from teletensor._sharded.job import ACROSS, Job
from teletensor_protocol.ops import Attrs, Family, Op, Spec
from teletensor_protocol.ops.rules import resized

if TYPE_CHECKING:
    from teletensor._core.device import Device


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
    for part in (part for x in tensors for part in x._data.parts):
        if part.device not in workers:
            raise ValueError(f"{part.device} is of another cluster; move its tensor with .to()")

    sharded = [x for x in tensors if x.sharded_dim is not None]
    if sharded:
        labels = axes.labels(op, [spec.shape for spec in specs], outputs[0].shape, attrs)
        lead = max(sharded, key=lambda x: x.nbytes) if job.target is None else job.target
        if (dim := _result_dim(job, lead, labels)) is not None:
            return _on_each_shard(job, labels, dim, cuts.cut_of(lead))
        if op in ACROSS and (results := ACROSS[op](job)) is not None:
            return results
    return _on_one_worker(job, tensors)


def _result_dim(job: Job, lead: Tensor, labels: list[axes.Labels]) -> int | None:
    """Where the results are cut if `lead` stays as it is, unless the op cannot be split so."""
    dim = lead.sharded_dim
    if dim is None:
        return None
    if lead is not job.target:
        found = labels[next(at for at, x in enumerate(job.inputs) if x is lead)][dim]
        fits = found is not None and job.outputs[0].shape[found] == lead.shape[dim]
        return found if fits else None
    return dim if job.op.family in (Family.ELEMENTWISE, Family.RANDOM) else labels[0][dim]


def for_shard(
    op: Op, inputs: list[Any], attrs: Attrs, dim: int, at: int, span: Span
) -> tuple[list[Any], Attrs]:
    """Gives shard number `at` its own shape, and its own stream of random numbers."""
    if op.family is Family.RANDOM:
        inputs = [inputs[0] + at, *inputs[1:]]
    if "shape" in attrs:
        attrs = {**attrs, "shape": resized(attrs["shape"], dim, span.length)}
    return inputs, attrs


def _on_each_shard(
    job: Job, labels: list[axes.Labels], dim: int, cut: cuts.Partition
) -> list[Pieces]:
    columns: list[list[Any]] = []
    for x, own in zip(job.inputs, labels, strict=True):
        if not isinstance(x, Tensor):
            columns.append([x] * len(cut))
        elif dim in own and x.shape[own.index(dim)] == cut[-1].stop:
            columns.append(cuts.recut(x, own.index(dim), cut))
        else:
            # Joined once and passed on: every shard to every worker would be W * W transfers.
            scattered = x.sharded_dim is not None and x.size <= cuts.UNSHARDED_ELEMENTS
            source = cuts.on(x, cut[0].device) if scattered else x
            copies = {device: cuts.on(source, device) for device in {span.device for span in cut}}
            columns.append([copies[span.device] for span in cut])
    targets: Sequence[Tensor | None] = [None] * len(cut)
    if job.target is not None:
        targets = job.target.shards
        if len({span.device for span in cut}) < len(cut):
            columns = [_unaliased(column, job.target) for column in columns]
    rows = []
    for at, (span, target) in enumerate(zip(cut, targets, strict=True)):
        inputs, attrs = for_shard(job.op, [c[at] for c in columns], job.attrs, dim, at, span)
        rows.append(call(job.op, inputs, attrs, target=target, device=span.device))
    return [Pieces(dim, shards) for shards in zip(*rows, strict=True)]


def _unaliased(pieces: list[Any], target: Tensor) -> list[Any]:
    """Copies the inputs that an earlier shard on the same worker would have overwritten by then."""
    storages = [cast(Dense, part).storage for part in target._data.parts]
    return [
        x.clone() if isinstance(x, Tensor) and cast(Dense, x._data).storage in storages[:at] else x
        for at, x in enumerate(pieces)
    ]


def _on_one_worker(job: Job, tensors: list[Tensor]) -> list[Pieces]:
    spread = job.target is not None and job.target.sharded_dim is not None
    anchor = max(tensors, key=lambda x: x.nbytes) if job.target is None else job.target
    if spread or job.op.family is not Family.ELEMENTWISE:  # Else the result is as large anyway.
        cuts.check_gather([x for x in job.inputs if isinstance(x, Tensor)])
    home = cuts.home_of(anchor)
    inputs = [cuts.on(x, home) if isinstance(x, Tensor) else x for x in job.inputs]
    if job.target is None:
        return cuts.whole(*call(job.op, inputs, job.attrs))
    if spread:
        job.target.copy_(call(job.op, inputs, job.attrs)[0])
    else:
        call(job.op, inputs, job.attrs, target=job.target.shards[0])
    return []
