"""Factorising a tall matrix whose rows are sharded. Only a triangle for each shard moves.

Each shard is factorised as Q R. That turns the matrix into a short one, the Rs laid end to end, by
an orthogonal map, so the two have the same R, singular values and least-squares solutions, to the
same accuracy. The first rows go into the short one untouched. Householder's method then meets the
same pivots in both, and gives the signs that one worker would.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from teletensor._core.dispatch import call
from teletensor._core.tensor import Tensor
from teletensor._sharded import cuts, moving
from teletensor._sharded.cuts import Pieces
from teletensor._sharded.job import Job, across
from teletensor_protocol.ops import lapack

if TYPE_CHECKING:
    from teletensor._core.device import Device


class _Shard(NamedTuple):
    untouched: int  # Its first so many rows are in the short matrix as they are.
    q: Tensor | None  # What the others are, in terms of their rows there.
    height: int  # How many rows it has there.


class _Shortened:
    """A tall matrix, as a short one on one worker and the way back."""

    def __init__(self, job: Job, a: Tensor, *, keep_q: bool) -> None:
        self.dim, width = a.ndim - 2, a.shape[-1]
        self.cut = cuts.cut_of(a)
        if a.sharded_dim != self.dim or len(self.cut) > len(job.workers) + 1:
            self.cut = cuts.even_cut(job.helpers, a.shape[-2])
        self.home: Device = max(self.cut, key=lambda span: span.length).device
        self._shards: list[_Shard] = []
        rows: list[Tensor] = []
        for span, shard in zip(self.cut, cuts.recut(a, self.dim, self.cut), strict=True):
            untouched = max(width - span.start, 0)
            if span.length - untouched <= width:
                rows.append(shard)
                self._shards.append(_Shard(span.length, None, span.length))
                continue
            mode = "reduced" if keep_q else "r"
            q, r = call(lapack.qr, [shard[..., untouched:, :]], {"mode": mode})
            rows += [shard[..., :untouched, :], r]
            self._shards.append(_Shard(untouched, q, untouched + width))
        self.short = moving.joined_on(rows, self.dim, self.home)

    def lowered(self, b: Tensor) -> Tensor:
        """What the same map makes of the rows of `b`."""
        rows = []
        for own, (untouched, q, _) in zip(
            cuts.recut(b, self.dim, self.cut), self._shards, strict=True
        ):
            rows.append(own[..., :untouched, :])
            if q is not None:
                rows.append((own[..., untouched:, :].mH @ q).mH)
        return moving.joined_on(rows, self.dim, self.home)

    def lifted(self, columns: Tensor) -> list[Tensor]:
        """The shards of the tall columns that these short ones stand for. It uses the Qs up."""
        blocks = columns.split([shard.height for shard in self._shards], -2)
        with moving.Shipment() as shipment:
            own = [shipment.bring(x, span.device) for x, span in zip(blocks, self.cut, strict=True)]
        results = []
        for block in own:
            untouched, q, _ = self._shards.pop(0)
            if q is None:
                results.append(block.clone())
                continue
            rest = q @ block[..., untouched:, :]
            del q
            results.append(
                moving.cat([block[..., :untouched, :], rest], self.dim) if untouched else rest
            )
        return results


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


@across(lapack.lstsq)
def _lstsq(job: Job) -> list[Pieces] | None:
    a, b = (x.to(job.outputs[0].dtype) for x in job.inputs)
    if not _is_tall(job, a) or b.shape[:-2] != a.shape[:-2]:
        return None
    tall = _Shortened(job, a, keep_q=True)
    solution, _, rank, values = call(job.op, [tall.short, tall.lowered(b)], job.attrs)
    del tall
    misses = (a @ solution).sub_(b).abs()
    return cuts.pieces_of(solution, misses.mul_(misses).sum(-2), rank, values)
