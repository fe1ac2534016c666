"""A sharded tensor, and its views. A view of one is made of views of its shards."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from teletensor._base import striding
from teletensor._client import borrowed
from teletensor._core import dense, device
from teletensor._core.backing import Backing, Key, Operand, Placement
from teletensor._core.dense import Dense
from teletensor._core.dispatch import wrap
from teletensor._sharded import cuts, moving, placement, strategy
from teletensor._sharded.cuts import Partition, Pieces, Span
from teletensor_protocol.codec import HostArray
from teletensor_protocol.layout import Layout, Shape
from teletensor_protocol.ops import Attrs, Op, creation
from teletensor_protocol.ops.rules import resized

if TYPE_CHECKING:
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor


class Sharded(Backing):
    """Dense parts that join along `sharded_dim`. If that is None, one part is held whole.

    `layout` is the one that an ordinary tensor would have after the same views. It places nothing.
    """

    __slots__ = ("_cut", "_former", "_parts", "layout", "sharded_dim", "workers")
    priority = 1

    def __init__(
        self, workers: tuple[Device, ...], dim: int | None, parts: Sequence[Dense], layout: Layout
    ) -> None:
        self.workers = workers
        self.sharded_dim = dim
        self._parts = tuple(parts)
        self.layout = parts[0].layout if dim is None else layout
        self._cut: Partition | None = None
        self._former: Sequence[int] = ()  # The parts' lengths before `resize` took rows away.

    @staticmethod
    def of(workers: tuple[Device, ...], pieces: Pieces, layout: Layout | None = None) -> Sharded:
        dim, parts = pieces.dim, [cast(Dense, tensor._data) for tensor in pieces.tensors]
        dtype, _, shape, _ = parts[0].layout
        if dim is not None:
            shape = resized(shape, dim, sum(part.layout.shape[dim] for part in parts))
        return Sharded(workers, dim, parts, layout or Layout.contiguous(dtype, shape))

    @property
    def parts(self) -> tuple[Dense, ...]:
        return self._parts

    @property
    def device(self) -> Placement:  # type: ignore[override]
        cut = None if self.sharded_dim is None else self.cut
        return placement.ShardedDevice(
            self.workers, self.sharded_dim, cut, Sharded.of, strict=False
        )

    @property
    def cut(self) -> Partition:
        if self._cut is None:
            assert self.sharded_dim is not None
            lengths = [part.layout.shape[self.sharded_dim] for part in self._parts]
            self._cut = cuts.cut_into([part.device for part in self._parts], lengths)
        return self._cut

    def _with(self, dim: int | None, parts: Sequence[Backing], layout: Layout) -> Sharded:
        return Sharded(self.workers, dim, cast("Sequence[Dense]", parts), layout)

    def with_parts(self, parts: Sequence[Dense]) -> Sharded:
        return self._with(self.sharded_dim, parts, self.layout)

    def _alone(self) -> Dense | None:
        """The part that is all there is, if one is."""
        return next((part for part in self._parts if part.layout.shape == self.layout.shape), None)

    def _change_alone(self, change: Callable[[Dense], Backing], refusal: str) -> Sharded:
        part = self._alone()
        if part is None:
            raise ValueError(f"{refusal}; first move it to one worker with .to(cluster.devices[0])")
        return self._with(None, [change(part)], self.layout)

    def run(
        self, op: Op, operands: Sequence[Operand], attrs: Attrs, target: Backing | None
    ) -> list[Backing]:
        results = strategy.run(self.workers, op, operands, attrs, target)
        return [Sharded.of(self.workers, pieces) for pieces in results]

    def move(self, placement: Placement) -> Backing:
        if isinstance(placement, device.Device):
            return cuts.owned(moving.on(wrap(self), placement), wrap(self))._data
        return placement._adopt(self)

    def destinations(self, array: HostArray) -> list[tuple[Dense, HostArray]]:
        if self.sharded_dim is None:
            return [(self._parts[0], array)]
        front = (slice(None),) * self.sharded_dim
        pairs = zip(self._parts, self.cut, strict=True)
        return [(part, array[(*front, slice(span.start, span.stop))]) for part, span in pairs]

    def index(self, key: Key) -> Sharded:
        layout = striding.index(self.layout, key)
        if self.sharded_dim is None:
            return self._with(None, [self._parts[0].index(key)], layout)
        at = [at for at, item in enumerate(key) if item is not None][self.sharded_dim]
        item, size = key[at], self.layout.shape[self.sharded_dim]
        assert item is not None
        picked = range(size)[item] if isinstance(item, slice) else range(item, item + 1)
        rising = picked if picked.step > 0 else picked[::-1]
        parts = []
        for part, span in zip(self._parts, self.cut, strict=True):
            first, stop = (bisect.bisect_left(rising, end) for end in (span.start, span.stop))
            # A shard that the view leaves out is dropped, so that losing its worker does no harm.
            if first < stop or (isinstance(item, slice) and len(picked) == size):
                own = _local(rising[first:stop], span.start, backwards=picked.step < 0)
                own_item = own if isinstance(item, slice) else own.start
                parts.append(part.index((*key[:at], own_item, *key[at + 1 :])))
        if not isinstance(item, slice):
            return self._with(None, parts, layout)
        parts = parts or [self._parts[0].index((*key[:at], slice(0), *key[at + 1 :]))]
        dim = sum(not isinstance(each, int) for each in key[:at])
        return self._with(dim, parts if picked.step > 0 else parts[::-1], layout)

    def permute(self, dims: Shape) -> Sharded:
        dim = None if self.sharded_dim is None else dims.index(self.sharded_dim)
        parts = [part.permute(dims) for part in self._parts]
        return self._with(dim, parts, striding.permute(self.layout, dims))

    def expand(self, shape: Shape) -> Sharded:
        old = self.sharded_dim
        if old is not None:
            dim = old + len(shape) - len(self.layout.shape)
            if shape[dim] == self.layout.shape[old]:
                parts = [p.expand(resized(shape, dim, p.layout.shape[old])) for p in self._parts]
                return self._with(dim, parts, striding.expand(self.layout, shape))
        return self._change_alone(lambda part: part.expand(shape), "it cannot be expanded")

    def view(self, shape: Shape) -> Sharded | None:
        layout, old = striding.view(self.layout, shape), self.sharded_dim
        if layout is None:
            return None
        if old is not None:
            outer, inner = (math.prod(s) for s in _around(self.layout.shape, old))
            counts = [span.length * inner for span in self.cut]
            for dim in range(len(shape)):
                new_outer, new_inner = (math.prod(s) for s in _around(shape, dim))
                if new_outer == outer != 0 and new_inner and not any(n % new_inner for n in counts):
                    shapes = (resized(shape, dim, count // new_inner) for count in counts)
                    parts = [part.view(own) for part, own in zip(self._parts, shapes, strict=True)]
                    return (
                        None
                        if None in parts
                        else self._with(dim, cast("list[Dense]", parts), layout)
                    )
        alone = min(self._parts, key=lambda part: part.nbytes) if 0 in shape else self._alone()
        part = alone and alone.view(shape)
        return None if part is None else self._with(None, [part], layout)

    def reshape(self, shape: Shape) -> Backing:
        """Flattens, and cuts again between rows of `shape`."""
        if (view := self.view(shape)) is not None:
            return view
        workers = cuts.reachable(self.workers)
        flat = wrap(Sharded.of(self.workers, Pieces(0, self._in_row_major_order(workers))))
        dim = cuts.leading_dim(shape)
        longer = (
            at for at, size in enumerate(shape) if size >= cuts.SLICES_FOR_EACH * len(workers)
        )
        if cuts.is_stubby(shape, at := next(longer, dim), len(workers)):
            dim = at
        slab, row = math.prod(shape[dim:]), math.prod(shape[dim + 1 :])
        shards = []
        with moving.Shipment() as shipment:
            for span in cuts.even_cut(workers, shape[dim]):
                starts = range(span.start * row, span.start * row + flat.size, slab)
                runs = [x for at in starts for x in flat.narrow(0, at, span.length * row).shards]
                shard = shipment.join(runs, 0, span.device)
                shards.append(shard.view(resized(shape, dim, span.length)))
        return Sharded.of(self.workers, Pieces(dim, shards))

    def _in_row_major_order(self, workers: Sequence[Device]) -> list[Tensor]:
        """Vectors that hold the elements. They move only if that order has too many runs."""
        x, own, dim = wrap(self), self.sharded_dim, cuts.leading_dim(self.layout.shape)
        if own and cuts.is_stubby(x.shape, own, len(workers)):
            return [each[at].reshape(-1) for at in np.ndindex(x.shape[:own]) for each in x.shards]
        cut = self.cut if dim == own else cuts.even_cut(workers, x.shape[dim])
        return [piece.reshape(-1) for piece in cuts.recut(x, dim, cut)]

    def component(self, which: int) -> Sharded:
        parts = [part.component(which) for part in self._parts]
        return self._with(self.sharded_dim, parts, striding.part(self.layout, which))

    def diagonal(self, offset: int, rows: int, columns: int) -> Sharded:
        layout, old = striding.diagonal(self.layout, offset, rows, columns), self.sharded_dim
        if old is None or old not in (rows, columns):
            dim = None if old is None else old - (rows < old) - (columns < old)
            return self._with(dim, [p.diagonal(offset, rows, columns) for p in self._parts], layout)
        shifts = (span.start if old == rows else -span.start for span in self.cut)
        pairs = zip(self._parts, shifts, strict=True)
        parts = [part.diagonal(offset + shift, rows, columns) for part, shift in pairs]
        return self._with(len(layout.shape) - 1, parts, layout)

    def unfold(self, dim: int, size: int, step: int) -> Sharded:
        layout, parts = striding.unfold(self.layout, dim, size, step), self._parts
        if dim == self.sharded_dim:
            parts = self._for_windows(dim, size, step, layout.shape[dim])
        return self._with(self.sharded_dim, [p.unfold(dim, size, step) for p in parts], layout)

    def _for_windows(self, dim: int, size: int, step: int, count: int) -> tuple[Dense, ...]:
        """For each shard, the rows of the windows that start in it.

        If any window spans a cut they are all copies, which refuse writes that would be lost.
        """
        x, spans, are_views = wrap(self), [], True
        firsts = [min(-(-span.start // step), count) for span in self.cut]
        for span, first, stop in zip(self.cut, firsts, [*firsts[1:], count], strict=True):
            if first < stop:
                spans.append(Span(span.device, first * step, (stop - 1) * step + size))
                are_views &= spans[-1].stop <= span.stop
        pieces = cuts.recut(x, dim, tuple(spans))
        parts = tuple(cast(Dense, (p if are_views else cuts.owned(p, x))._data) for p in pieces)
        for part in () if are_views else parts:
            borrowed.refuse_writes(part.storage)
        return parts

    def restride(self, layout: Layout) -> Sharded:
        refusal = "a sharded tensor has no one storage to view"
        if self.sharded_dim is not None and self._parts[0].layout != self.layout:
            raise ValueError(f"{refusal}; first move it to one worker with .to(cluster.devices[0])")
        return self._change_alone(lambda part: part.restride(layout), refusal)

    def resize(self, shape: Shape, strides: Shape | None) -> Sharded:
        if self.sharded_dim is None:
            return self._with(None, [self._parts[0].resize(shape, strides)], self.layout)
        layout = striding.resize(self.layout, shape, strides)
        if layout is self.layout:
            return self
        rows_only = shape[:1] and shape[1:] == self.layout.shape[1:] and strides is None
        packed = self.layout.is_contiguous() and all(p.layout.is_contiguous() for p in self._parts)
        if not (rows_only and packed and self.sharded_dim == 0):
            if strides is None and not any(part.storage.nbytes for part in self._parts):
                # There is nothing to keep, as in the `x.new_empty(0)` that is given for `out=`.
                attrs = {"shape": shape, "dtype": layout.dtype}
                return cast(Sharded, self.device._create(creation.zeros, (), attrs)[0])
            raise ValueError(
                f"cannot resize a sharded tensor to {shape}: only the leading dimension may "
                "change, of a contiguous tensor that is sharded on it"
            )
        return self._with_rows(layout)

    def _with_rows(self, layout: Layout) -> Sharded:
        """Rows that were taken away come back in their own shards. New ones go at the end."""
        (count, *row), parts = layout.shape, list(self._parts)
        former = list(self._former or (span.length for span in self.cut))
        if (extra := count - sum(former)) > 0:
            last = parts[-1].resize((former[-1], *row), None)
            borrowed.check_writable(last.storage)
            if last.layout.offset * layout.dtype.itemsize + last.nbytes == last.storage.nbytes:
                former[-1] += extra
            else:  # What follows it in its storage may be other rows.
                parts.append(dense.blank(last.device, (0, *row), layout.dtype))
                former.append(extra)
        spans = zip(parts, cuts.cut_into([part.device for part in parts], former), strict=True)
        parts = [p.resize((max(min(s.stop, count) - s.start, 0), *row), None) for p, s in spans]
        result = self._with(0, parts, layout)
        result._former = former
        return result


def _around(shape: Shape, dim: int) -> tuple[Shape, Shape]:
    return shape[:dim], shape[dim + 1 :]


def _local(rising: range, start: int, *, backwards: bool) -> slice:
    """Global positions, as a slice of the shard that begins at `start`."""
    if not rising:
        return slice(0, 0)
    first, last = rising[0] - start, rising[-1] - start
    if backwards:
        return slice(last, first - 1 if first else None, -rising.step)
    return slice(first, last + 1, rising.step)
