"""Along which dimensions an op can be split, by family.

A rule gives each input one label for each of its dimensions: the dimension of the results that it
runs alongside, or None if every result element may need all of it. An op can run shard by shard,
or tile by tile, along any labelled dimension. Inputs that lack that label, or broadcast along it,
are needed whole.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import (
    attention,
    convolution,
    indexing,
    lapack,
    linalg,
    order,
    random,
    resampling,
    selection,
)
from teletensor_protocol.ops.table import Attrs, Family, Op

Labels: TypeAlias = list[int | None]
Rule: TypeAlias = Callable[[Sequence[Shape], Shape, Attrs], list[Labels]]


def _ending_at(stop: int, count: int) -> Labels:
    return list(range(stop - count, stop))


def _broadcast(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    return [_ending_at(len(result), len(shape)) for shape in inputs]


def _reduction(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    (shape,), gone = inputs, () if attrs["keepdim"] else attrs["dims"]
    places = [dim - sum(each < dim for each in gone) for dim in range(len(shape))]
    return [[None if dim in attrs["dims"] else place for dim, place in enumerate(places)]]


def _along_dim(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    """Every other dimension on which the tensors agree."""
    tensors = [shape for shape in inputs if shape]
    free = [all(s[dim] == size for s in tensors) for dim, size in enumerate(result)]
    labels: Labels = [d if free[d] and d != attrs["dim"] else None for d in range(len(result))]
    return [labels if shape else [] for shape in inputs]


def _gather(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    x, index = _along_dim(inputs, result, attrs)
    return [x, [at if at == attrs["dim"] else label for at, label in enumerate(index)]]


def _batch(core: int) -> Rule:
    def rule(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
        return [[*range(len(shape) - core), *[None] * core][: len(shape)] for shape in inputs]

    return rule


def _matrices(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    """The batch, which the inputs broadcast to, leads in every result."""
    batch = max(map(len, inputs)) - 2
    if attrs.get("mode") == "r":  # Its Q has no batch.
        return _unsplittable(inputs, result, attrs)
    return [[*_ending_at(batch, len(shape) - 2), None, None] for shape in inputs]


def _pinv(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    return _matrices(inputs[:1], result, attrs) + _broadcast(inputs[1:], result[:-2], attrs)


def _matmul(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    a, b = map(len, inputs)
    batch = len(result) - (a > 1) - (b > 1)
    return [
        [*_ending_at(batch + 1, a - 1), None],
        [*_ending_at(batch, b - 2), None, len(result) - 1] if b > 1 else [None],
    ]


def _affine(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    return _matmul(inputs[:2], result, attrs) + _broadcast(inputs[2:], result, attrs)


def _cdist(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    a, b = map(len, inputs)
    rank = len(result)
    return [[*_ending_at(rank - 1, a - 1), None], [*_ending_at(rank - 2, b - 2), rank - 1, None]]


def _index(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    x, *indices = inputs
    trailing = len(x) - attrs["dim"] - len(indices)
    own = [*range(attrs["dim"]), *[None] * len(indices), *_ending_at(len(result), trailing)]
    return [own, *(_ending_at(len(result) - trailing, len(shape)) for shape in indices)]


def _index_put(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    x, source, *indices = inputs
    dim, stop = attrs["dim"], attrs["dim"] + len(indices)
    before, after = list(range(dim)), list(range(stop, len(x)))
    indexed = [*before, *[None] * max(map(len, indices)), *after]
    return [
        [*before, *[None] * len(indices), *after],
        indexed[len(indexed) - len(source) :],
        *_unsplittable(indices, result, attrs),
    ]


def _searchsorted(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    sequence, values = inputs
    return [[*range(len(sequence) - 1), None], [*range(len(values))]]


def _images(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    images, weight = _unsplittable(inputs, result, attrs)
    return [[0, *images[1:]], weight]


def _attention(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    """The batch; and if there is one result and no dropout, heads and queries where they may."""
    plain = attrs.get("logsumexp") is False and not attrs["dropout"]
    heads = 2 if plain and inputs[0][1] == inputs[1][1] else None
    queries = 1 if plain and not attrs["causal"] else None
    labels = [[0, heads, None if at in (1, 2) else queries, None] for at in range(len(inputs))]
    return [each[: len(shape)] for each, shape in zip(labels, inputs, strict=True)]


def _resample(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    dim = attrs["dim"]
    return [[None if each == dim else each for each in range(len(result))], *[[dim, None]] * 2]


def _isin(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    return [[*range(len(result))], [None]]


def _unsplittable(inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    return [[None] * len(shape) for shape in inputs]


_BY_FAMILY: dict[Family, Rule] = {
    Family.ELEMENTWISE: _broadcast,
    Family.RANDOM: _broadcast,
    Family.REDUCTION: _reduction,
    Family.SCAN: _along_dim,
    Family.POOLING: _batch(2),
}
_BY_OP: dict[Op, Rule] = {
    order.topk: _along_dim,
    order.searchsorted: _searchsorted,
    selection.sort_values: _batch(1),
    selection.kth: _batch(1),
    selection.median: _batch(1),
    selection.mode: _batch(1),
    selection.isin: _isin,
    indexing.index_select: _index,
    indexing.index: _index,
    indexing.index_put: _index_put,
    indexing.gather: _gather,
    indexing.scatter: _along_dim,
    indexing.cat: _along_dim,
    linalg.matmul: _matmul,
    linalg.affine: _affine,
    **dict.fromkeys((lapack.solve, lapack.solve_triangular, lapack.inv, lapack.det), _matrices),
    **dict.fromkeys((lapack.slogdet, lapack.cholesky, lapack.qr, lapack.geqrf), _matrices),
    **dict.fromkeys((lapack.svd, lapack.svdvals, lapack.eigh, lapack.eigvalsh), _matrices),
    **dict.fromkeys((lapack.eig, lapack.eigvals, lapack.lu_factor, lapack.cholesky_ex), _matrices),
    lapack.pivot_order: _batch(1),
    lapack.pinv: _pinv,
    linalg.cross: _along_dim,
    linalg.cdist: _cdist,
    random.multinomial: _batch(1),
    convolution.convolution: _images,
    convolution.convolution_backward_input: _images,
    resampling.resample: _resample,
    attention.attention: _attention,
    attention.attention_backward: _attention,
}


def labels(op: Op, inputs: Sequence[Shape], result: Shape, attrs: Attrs) -> list[Labels]:
    """`result` is the shape of the op's first result."""
    return _BY_OP.get(op, _BY_FAMILY.get(op.family, _unsplittable))(inputs, result, attrs)
