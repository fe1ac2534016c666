"""A published tensor with several copies, which uses for each call those that are in reach."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from teletensor._client import recording
from teletensor._core.backing import Backing, Key, Operand, Placement
from teletensor._core.dense import Dense
from teletensor_protocol.codec import HostArray
from teletensor_protocol.layout import Layout, Shape
from teletensor_protocol.ops import Attrs, Op


def _is_in_reach(part: Dense) -> bool:
    return recording.assume(part.device._is_in_reach, part.storage.session)


def _pick(copies: Sequence[Dense]) -> Dense:
    """With none in reach, one whose worker may yet come back is worth waiting for."""
    return min(copies, key=lambda part: (not _is_in_reach(part), bool(part.storage.session.lost)))


class Replicated(Backing):
    """Its copies are all dense, or all sharded alike. It acts as one of that kind."""

    __slots__ = ("_copies", "layout", "sharded_dim")
    priority = 2

    def __init__(self, copies: Sequence[Backing]) -> None:
        self._copies = tuple(copies)
        self.layout, self.sharded_dim = copies[0].layout, copies[0].sharded_dim

    @property
    def plain(self) -> Backing:
        first = self._copies[0]
        if all(map(_is_in_reach, cast("Sequence[Dense]", first.parts))):
            return first
        each = zip(*(cast("Sequence[Dense]", copy.parts) for copy in self._copies), strict=True)
        return first.with_parts([*map(_pick, each)])

    @property
    def parts(self) -> Sequence[Backing]:
        return self.plain.parts

    @property
    def device(self) -> Placement:  # type: ignore[override]
        return self.plain.device

    def with_parts(self, parts: Sequence[Dense]) -> Backing:
        return self._copies[0].with_parts(parts)

    @property
    def stored(self) -> Sequence[Dense]:
        return [part for copy in self._copies for part in copy.stored]

    def with_stored(self, parts: Sequence[Dense]) -> Backing:
        rest = iter(parts)
        return Replicated([c.with_stored([next(rest) for _ in c.stored]) for c in self._copies])

    def move(self, placement: Placement) -> Backing:
        return self.plain.move(placement)

    def run(
        self, op: Op, operands: Sequence[Operand], attrs: Attrs, target: Backing | None
    ) -> list[Backing]:
        given = [each for each in (target, *operands) if isinstance(each, Backing)]
        place = _meeting_place(given)
        chosen: dict[Backing, Backing] = {
            each: each._on(place) for each in given if isinstance(each, Replicated)
        }
        lead = max((chosen.get(each, each) for each in given), key=lambda each: each.priority)
        own = [chosen[each] if isinstance(each, Replicated) else each for each in operands]
        return lead.run(op, own, attrs, target and chosen.get(target, target))

    def _on(self, place: Placement | None) -> Backing:
        copies = (copy for copy in self._copies if type(copy) is Dense)
        return next((copy for copy in copies if copy.device is place), None) or self.plain

    def read(self) -> HostArray:
        return self.plain.read()

    def destinations(self, array: HostArray) -> list[tuple[Dense, HostArray]]:
        return self.plain.destinations(array)

    def _each(self, change: Callable[[Backing], Backing]) -> Replicated:
        return Replicated([*map(change, self._copies)])

    def index(self, key: Key) -> Replicated:
        return self._each(lambda copy: copy.index(key))

    def permute(self, dims: Shape) -> Replicated:
        return self._each(lambda copy: copy.permute(dims))

    def expand(self, shape: Shape) -> Replicated:
        return self._each(lambda copy: copy.expand(shape))

    def view(self, shape: Shape) -> Replicated | None:
        views = [view for copy in self._copies if (view := copy.view(shape)) is not None]
        return Replicated(views) if len(views) == len(self._copies) else None

    def component(self, which: int) -> Replicated:
        return self._each(lambda copy: copy.component(which))

    def diagonal(self, offset: int, rows: int, columns: int) -> Replicated:
        return self._each(lambda copy: copy.diagonal(offset, rows, columns))

    def unfold(self, dim: int, size: int, step: int) -> Backing:
        if dim == self.sharded_dim:  # Windows that span shards are copied.
            return self.plain.unfold(dim, size, step)
        return self._each(lambda copy: copy.unfold(dim, size, step))

    def restride(self, layout: Layout) -> Replicated:
        """Only copies that lie in their storages as the first does have the same such view."""
        alike = [part.layout for part in self._copies[0].parts]
        copies = (copy for copy in self._copies if [part.layout for part in copy.parts] == alike)
        return Replicated([copy.restride(layout) for copy in copies])

    def resize(self, shape: Shape, strides: Shape | None) -> Backing:
        return (
            self
            if (shape, strides) == (self.layout.shape, None)
            else self.plain.resize(shape, strides)
        )


def _meeting_place(operands: Sequence[Backing]) -> Placement | None:
    """Where unsharded operands should meet: with those that have no copies, if there are any."""
    if fixed := next((each for each in operands if type(each) is Dense), None):
        alone = fixed.device
        is_usable = (
            copy.device is alone and not cast(Dense, copy).storage.session.lost
            for each in operands
            if isinstance(each, Replicated)
            for copy in each._copies
        )
        return alone if any(is_usable) else None
    options = [
        [copy.device for copy in each._copies if type(copy) is Dense and _is_in_reach(copy)]
        for each in operands
        if isinstance(each, Replicated)
    ]
    return next((place for place in options[0] if all(place in own for own in options)), None)
