"""Makes one loop of two, by finding coordinates in which both visit the same elements."""

import itertools
from collections.abc import Iterator, Sequence

from teletensor_worker.backends import expression as ex
from teletensor_worker.backends import spaces
from teletensor_worker.backends.cuda.generator.geometry import passes, suits_one_block
from teletensor_worker.backends.expression import Access, Expr, Loop
from teletensor_worker.backends.spaces import Dim
from teletensor_worker.ops.fusion.tasks import loads

_MAX_NODES = 320
_MAX_LOADS = 20
_MAX_STORES = 32  # Most are dropped afterwards, having been read only inside the group.
_MAX_STATISTICS = 8
_MAX_RANK = 8
_SMALL_ELEMENTS = 1 << 14  # The order in which so few are visited does not matter.


def _is_worthwhile(loop: Loop, multiprocessors: int) -> bool:
    nodes = ex.walk(loop.roots)
    return (
        len(nodes) <= _MAX_NODES
        and len(loads(nodes)) <= _MAX_LOADS
        and len(loop.stores) <= _MAX_STORES
        and len(loop.shape) <= _MAX_RANK
        and sum(node.op == ex.REDUCE for node in nodes) <= _MAX_STATISTICS
        and (passes(loop) <= 1 or suits_one_block(loop, multiprocessors))
    )


def join(
    first: Loop, at_first: Access, second: Loop, at_second: Access, multiprocessors: int
) -> Loop | None:
    """One loop for both, in which the two accesses are the same, if that makes a good kernel."""
    pairs = _common_dims(first, at_first, second, at_second)
    if pairs is None:
        return None
    leads_alike = pairs[0][1][1:] == (0, 1) or second.size < first.size
    if not leads_alike and first.size > _SMALL_ELEMENTS:
        return None
    first = spaces.reshaped(first, [dim for dim, _ in pairs])
    second = spaces.reshaped(second, [dim for _, dim in pairs])
    if first.reduced and second.reduced and first.reduced != second.reduced:
        return None
    made = {store.access.slot: store for store in first.stores}
    for node, access in loads(ex.walk(second.roots)):
        store = made.get(access.slot)
        if store and (store.access, store.value.dtype) != (access, node.dtype):
            return None  # Another thread makes that element.

    def forward(node: Expr, access: Access) -> Expr:
        return made[access.slot].value if node.op == ex.LOAD and access.slot in made else node

    stores = first.stores + second.rewritten(forward).stores
    joined = Loop(first.shape, stores, first.reduced | second.reduced)
    return joined if _is_worthwhile(joined, multiprocessors) else None


def _common_dims(
    first: Loop, at_first: Access, second: Loop, at_second: Access
) -> list[tuple[Dim, Dim]] | None:
    """Dimensions that both loops can take, as steps in each one's own. They keep the first's order.

    The accesses decide for the dimensions along which they move. The others pair up in order.
    """

    def split(loop: Loop, access: Access) -> tuple[list[Dim], list[Dim]]:
        dims = [Dim(size, axis) for axis, size in enumerate(loop.shape) if size > 1]
        moving = sorted((d for d in dims if d.stride(access)), key=lambda d: abs(d.stride(access)))
        return moving, [dim for dim in dims if dim not in moving]

    (moving, still), (other_moving, other_still) = split(first, at_first), split(second, at_second)
    pairs = _pair_up(moving, other_moving)
    if pairs is None or at_first.offset != at_second.offset:
        return None
    if any(a.stride(at_first) != b.stride(at_second) for a, b in pairs):
        return None
    if still and not other_still:  # The second loop visits each of the first one's groups once.
        is_whole_groups = {dim.axis for dim in still} == first.reduced and not second.reduced
        rest = [(dim, Dim(dim.size, 0, 0)) for dim in still] if is_whole_groups else None
    else:
        rest = _pair_up(still, other_still)
    if rest is None:
        return None
    return sorted(pairs + rest, key=lambda pair: pair[0][1:]) or [(Dim(1, 0, 0), Dim(1, 0, 0))]


def _pair_up(first: Sequence[Dim], second: Sequence[Dim]) -> list[tuple[Dim, Dim]] | None:
    """Splits two lists of dimensions into pieces of equal sizes."""
    ends = [
        list(itertools.accumulate((d.size for d in dims), int.__mul__, initial=1))
        for dims in (first, second)
    ]
    cuts = sorted({*ends[0], *ends[1]})
    if ends[0][-1] != ends[1][-1] or any(b % a for a, b in itertools.pairwise(cuts)):
        return None

    def pieces(dims: Sequence[Dim], bounds: list[int]) -> Iterator[Dim]:
        for start, stop in itertools.pairwise(cuts):
            at = sum(bound <= start for bound in bounds) - 1
            yield Dim(stop // start, dims[at].axis, start // bounds[at])

    return list(zip(pieces(first, ends[0]), pieces(second, ends[1]), strict=True))
