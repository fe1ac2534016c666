"""Factorising a tall matrix whose rows are sharded. Only a triangle for each shard moves.

Each shard is factorised as Q R. That turns the matrix into a short one, the Rs laid end to end, by
an orthogonal map, so the two have the same R, singular values and least-squares solutions, to the
same accuracy. The first rows go into the short one untouched. Householder's method then meets the
same pivots in both, and gives the signs that one worker would.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple

from teletensor._core.dispatch import call
from teletensor._core.tensor import Tensor
from teletensor._sharded import cuts, merging, moving
from teletensor._sharded.aligning import keep_failures
from teletensor._sharded.cuts import Pieces
from teletensor._sharded.job import Job, across
from teletensor_protocol.ops import lapack

if TYPE_CHECKING:
    from teletensor._core.device import Device

_PARTS = 4  # A shard's Q becomes its result in so many steps, and so needs no room for both.


class _Shard(NamedTuple):
    untouched: int  # Its first so many rows are in the short matrix as they are.
    runs: list[slice]  # Of its other rows. Each has an R there.
    q: Tensor  # Of its own shape, with the Q of each run in those rows.


def _factorised(shard: Tensor, untouched: int, keep_q: bool) -> tuple[_Shard, list[Tensor]]:
    """Also gives its rows of the short matrix."""
    (height, width), attrs = shard.shape[-2:], {"mode": "reduced" if keep_q else "r"}
    if height - untouched <= width:
        return _Shard(height, [], shard.clone() if keep_q else shard), [shard]
    if not (untouched and keep_q):
        q, r = call(lapack.qr, [shard[..., untouched:, :]], attrs)
        return _Shard(untouched, [slice(untouched, height)], q), [shard[..., :untouched, :], r]
    # This Q is shorter than the shard, so it has to be copied into place.
    runs = _runs(untouched, height, _PARTS if height - untouched >= _PARTS**2 * width else 1)
    whole, rows = shard.new_empty(shard.shape), [shard[..., :untouched, :]]
    for run in runs:
        whole[..., run, :], r = call(lapack.qr, [shard[..., run, :]], attrs)
        rows.append(r)
    return _Shard(untouched, runs, whole), rows


def _runs(start: int, stop: int, count: int) -> list[slice]:
    ends = [start + (stop - start) * at // count for at in range(count + 1)]
    return [slice(*pair) for pair in itertools.pairwise(ends)]


class _Shortened:
    """A tall matrix, as a short one on one worker and the way back."""

    def __init__(self, job: Job, a: Tensor, *, keep_q: bool) -> None:
        self.dim, (height, width), self.cut = a.ndim - 2, a.shape[-2:], cuts.cut_of(a)
        is_splintered = len(self.cut) > max(len(job.workers) + 1, height // width // _PARTS**3)
        if a.sharded_dim != self.dim or is_splintered:
            self.cut = cuts.even_cut(job.helpers, height)
        self.home: Device = max(self.cut, key=lambda span: span.length).device
        pairs = zip(self.cut, cuts.recut(a, self.dim, self.cut), strict=True)
        found = [_factorised(shard, max(width - span.start, 0), keep_q) for span, shard in pairs]
        self._shards = [shard for shard, _ in found]
        self.short = moving.joined_on([x for _, rows in found for x in rows], self.dim, self.home)

    def lowered(self, b: Tensor) -> Tensor:
        """What the same map makes of the rows of `b`."""
        rows, pairs = [], zip(cuts.recut(b, self.dim, self.cut), self._shards, strict=True)
        for own, (untouched, runs, q) in pairs:
            rows.append(own[..., :untouched, :])
            rows += [(own[..., run, :].mH @ q[..., run, :]).mH for run in runs]
        return moving.joined_on(rows, self.dim, self.home)

    def lifted(self, columns: Tensor) -> list[Tensor]:
        """The shards of the tall columns that these short ones stand for. They replace the Qs."""
        width, shards = columns.shape[-1], self._shards
        blocks = columns.split([own.untouched + width * len(own.runs) for own in shards], -2)
        with moving.Shipment() as shipment:
            near = [
                shipment.bring(x, span.device) for x, span in zip(blocks, self.cut, strict=True)
            ]
        for block, (untouched, runs, q) in zip(near, shards, strict=True):
            top, *factors = block.split([untouched, *[width] * len(runs)], -2)
            q[..., :untouched, :] = top
            for run, factor in zip(runs, factors, strict=True):
                for part in _runs(run.start, run.stop, _PARTS // len(runs)):
                    q[..., part, :] = q[..., part, :] @ factor
            keep_failures(q)
        self._shards = []
        return [own.q for own in shards]


def _is_tall(job: Job, a: Tensor) -> bool:
    """Whether the triangles are far smaller than the matrix."""
    if a.sharded_dim is None or len(cuts.filled(a)) < 2 or a.size <= cuts.GATHERED_ELEMENTS:
        return False
    return 2 * (len(job.workers) + 1) * a.shape[-1] <= a.shape[-2]


@across(lapack.qr)
def _qr(job: Job) -> list[Pieces] | None:
    (a,), mode = job.inputs, job.attrs["mode"]
    if mode == "complete" or not _is_tall(job, a):
        return None
    tall = _Shortened(job, a, keep_q=mode != "r")
    q, r = call(job.op, [tall.short], job.attrs)
    return cuts.whole(q, r) if mode == "r" else [Pieces(tall.dim, tall.lifted(q)), *cuts.whole(r)]


@across(lapack.svd, lapack.svdvals)
def _svd(job: Job) -> list[Pieces] | None:
    (a,) = job.inputs
    is_wide = a.shape[-2] < a.shape[-1]
    if job.attrs.get("full_matrices") or not _is_tall(job, a.mT if is_wide else a):
        return None
    tall = _Shortened(job, a.mT if is_wide else a, keep_q=job.op is lapack.svd)
    results = call(job.op, [tall.short.mT if is_wide else tall.short], job.attrs)
    if job.op is lapack.svdvals:
        return cuts.whole(*results)
    u, s, vh = results
    if is_wide:
        return [*cuts.whole(u, s), Pieces(a.ndim - 1, [x.mT.clone() for x in tall.lifted(vh.mT)])]
    return [Pieces(tall.dim, tall.lifted(u)), *cuts.whole(s, vh)]


@across(lapack.pinv)
def _pinv(job: Job) -> list[Pieces] | None:
    a, *tolerances = job.inputs
    is_wide = a.shape[-2] < a.shape[-1]
    if not _is_tall(job, a.mT if is_wide else a):
        return None
    tall = _Shortened(job, a.mT if is_wide else a, keep_q=True)
    tolerances = [moving.on(x, tall.home) if isinstance(x, Tensor) else x for x in tolerances]
    shards = tall.lifted(call(job.op, [tall.short, *tolerances], job.attrs)[0].mH)
    if is_wide:
        return [Pieces(tall.dim, [x.conj() for x in shards])]
    return [Pieces(a.ndim - 1, [shards.pop(0).mH.contiguous() for _ in tall.cut])]


def _short_problem(job: Job, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    tall = _Shortened(job, a, keep_q=True)
    return tall.short, tall.lowered(b)


@across(lapack.lstsq)
def _lstsq(job: Job) -> list[Pieces] | None:
    a, b = (x.to(job.outputs[0].dtype) for x in job.inputs)
    if not _is_tall(job, a) or b.shape[:-2] != a.shape[:-2]:
        return None
    # A copy that is cut along the rows, and its Q, would both be as large as the matrix.
    dim, (height, width) = a.ndim - 2, a.shape[-2:]
    moves = a.sharded_dim != dim
    count = 2 if moves and height >= _PARTS**2 * len(job.workers) * width else 1
    halves = zip(a.tensor_split(count, dim), b.tensor_split(count, dim), strict=True)
    shorts = zip(*(_short_problem(job, *half) for half in halves), strict=True)
    solution, _, rank, values = call(job.op, [moving.cat(x, dim) for x in shorts], job.attrs)
    if moves:
        a = merging.joined(job, dim, cuts.recut(a, dim, cuts.even_cut(job.helpers, height)))
    misses = (a @ solution).sub_(b).abs()
    return cuts.pieces_of(solution, misses.mul_(misses).sum(-2), rank, values)
