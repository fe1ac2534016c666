"""Runs an op on each shard, with its other inputs brought to the same cuts."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from teletensor._base import sites
from teletensor._client import recording
from teletensor._core import dense
from teletensor._core.dense import Dense
from teletensor._core.dispatch import call, wrap
from teletensor._core.tensor import Tensor
from teletensor._sharded import cuts, moving
from teletensor._sharded.cuts import Partition, Pieces, Span
from teletensor._sharded.job import Job
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Attrs, Family, Op
from teletensor_protocol.ops.axes import Labels
from teletensor_protocol.ops.rules import resized


def for_shard(
    op: Op, inputs: list[Any], attrs: Attrs, dim: int, at: int, span: Span
) -> tuple[list[Any], Attrs]:
    """Gives shard number `at` its own shape, and its own stream of random numbers."""
    if op.family is Family.RANDOM:
        inputs = [inputs[0] + at, *inputs[1:]]
    if "shape" in attrs:
        attrs = {**attrs, "shape": resized(attrs["shape"], dim, span.length)}
    return inputs, attrs


def aligned_dim(x: object, labels: Labels, dim: int, length: int) -> int | None:
    """The dimension of an input that runs alongside `dim` of the results, if one does."""
    if isinstance(x, Tensor) and dim in labels and x.shape[labels.index(dim)] == length:
        return labels.index(dim)
    return None


class _Step(NamedTuple):
    """One call: for all of a shard, or for a stretch of it."""

    shard: int
    span: Span


def _steps(job: Job, dims: list[int | None], cut: Partition) -> list[_Step]:
    """An elementwise op goes in stretches over which no input changes shard, the longest first.

    So in `x[1:] - x[:-1]` a shard is read where it lies, and not copied to join it to one more row.
    """
    is_large = job.outputs[0].layout().nbytes > cuts.GATHERED_ELEMENTS * len(cut)
    pairs = zip(job.inputs, dims, strict=True) if is_large else ()
    others = [x for x, dim in pairs if dim is not None and x.sharded_dim == dim]
    bounds = {span.stop for x in others for span in cuts.cut_of(x)} - {span.stop for span in cut}
    if not bounds or job.op.family is not Family.ELEMENTWISE or not job.op.in_place:
        return [_Step(*pair) for pair in enumerate(cut)]
    ordered, steps = sorted(bounds), []
    for at, (device, start, stop) in enumerate(cut):
        inner = ordered[bisect.bisect_right(ordered, start) : bisect.bisect_left(ordered, stop)]
        spans = [Span(device, *ends) for ends in itertools.pairwise([start, *inner, stop])]
        steps += [_Step(at, span) for span in sorted(spans, key=lambda span: -span.length)]
    return steps


def _column(x: object, dim: int | None, spans: Partition) -> list[Any]:
    """An input, as each of the calls takes it."""
    if not isinstance(x, Tensor):
        return [x] * len(spans)
    if dim is not None:
        return cuts.recut(x, dim, spans)
    # Joined once and passed on: every shard to every worker would be W * W transfers.
    if x.sharded_dim is not None and x.size <= cuts.UNSHARDED_ELEMENTS:
        x = moving.on(x, spans[0].device)
    return moving.on_each(x, [span.device for span in spans])


def on_each_shard(job: Job, labels: list[Labels], dim: int, cut: Partition) -> list[Pieces]:
    """The results are cut along `dim` as `cut` says, which is how any target is cut."""
    pairs = zip(job.inputs, labels, strict=True)
    dims = [aligned_dim(x, own, dim, cut[-1].stop) for x, own in pairs]
    steps = _steps(job, dims, cut)
    spans = tuple(step.span for step in steps)
    columns = [_column(x, own, spans) for x, own in zip(job.inputs, dims, strict=True)]
    targets: list[Tensor | None] = [None] * len(cut)
    if job.target is not None:
        targets = list(job.target.shards)
        if len({span.device for span in spans}) < len(spans):
            written = [cast(Dense, job.target._data.parts[step.shard]) for step in steps]
            columns = [_unaliased(column, written) for column in columns]
    rows: list[list[Tensor]] = [[] for _ in cut]
    site = sites.current(1)
    for number, (at, span) in enumerate(steps):
        inputs, attrs = for_shard(job.op, [c[number] for c in columns], job.attrs, dim, at, span)
        target = targets[at]
        if span == cut[at]:
            rows[at] = call(job.op, inputs, attrs, target=target, device=span.device, site=site)
            continue
        if target is None:
            shape, dtype, _ = job.outputs[0]
            target = wrap(dense.blank(span.device, resized(shape, dim, cut[at].length), dtype))
            targets[at], rows[at] = target, [target]
        call(
            job.op,
            inputs,
            attrs,
            target=target.narrow(dim, span.start - cut[at].start, span.length),
        )
    if job.target is None:
        for result in (target for target in targets if target is not None):
            keep_failures(result)
    return [Pieces(dim, shards) for shards in zip(*rows, strict=True)]


def keep_failures(tensor: Tensor) -> None:
    """The target of a failed op is usable again once the failure has been raised. A result that
    was written in stretches must not be, and a write of nothing that meets the failure sees to it.

    In a program it is a new value anyway.
    """
    if not (recording.active and recording.current()):
        result = cast(Dense, tensor._data)
        nothing = m.Write(result.storage.id, Layout.contiguous(result.layout.dtype, (0,)))
        result.device._link.submit(result.storage.session, nothing, batched=True)


def _unaliased(pieces: list[Any], written: Sequence[Dense]) -> list[Any]:
    """Copies the inputs that an earlier call on the same worker would have overwritten by then."""
    earlier, copies = set(), []
    for x, target in zip(pieces, written, strict=True):
        is_stale = isinstance(x, Tensor) and cast(Dense, x._data).storage in earlier
        copies.append(x.clone() if is_stale else x)
        earlier.add(target.storage)
    return copies
