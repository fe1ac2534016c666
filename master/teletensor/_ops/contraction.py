"""Sums of products over named dimensions. Each pair of operands costs one batched `matmul`."""

from __future__ import annotations

import functools
import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from teletensor._base.args import as_distinct_dims, as_int, public
from teletensor._core.composite import composite
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import delivered, promoted
from teletensor._ops.linalg import dot
from teletensor_protocol import dtypes

__all__ = ["einsum", "inner", "kron", "tensordot", "vdot"]

# A letter, or the place from the end of one of the dimensions that an ellipsis stands for.
_Label: TypeAlias = str | int
_Labels: TypeAlias = tuple[_Label, ...]
Subscripts: TypeAlias = Sequence[int | EllipsisType]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Factor(NamedTuple):
    tensor: Tensor
    labels: _Labels

    def arranged(self, labels: Sequence[_Label]) -> Tensor:
        return self.tensor.permute([self.labels.index(label) for label in labels])

    def keeping(self, needed: set[_Label]) -> _Factor:
        dims = [dim for dim, label in enumerate(self.labels) if label not in needed]
        total = self.tensor.sum(dims, dtype=self.tensor.dtype) if dims else self.tensor
        return _Factor(total, tuple(label for label in self.labels if label in needed))


def _term(text: str, rank: int | None, hidden: int = 0) -> _Labels:
    """`rank` is that of its operand. The result has none, and its ellipsis stands for `hidden`."""
    if not (match := _TERM.fullmatch(text)):
        raise ValueError(f"{text!r} is not letters with at most one ellipsis")
    before, ellipsis, after = match.groups()
    count = hidden if rank is None else rank - len(before + after)
    if rank is not None and (count < 0 or (count and not ellipsis)):
        raise ValueError(f"{text!r} does not fit an operand of {rank} dimensions")
    return (*before, *range(-count if ellipsis else 0, 0), *after)


@functools.lru_cache(1024)
def _parse(equation: str, ranks: tuple[int, ...]) -> tuple[tuple[_Labels, ...], _Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks):
        raise ValueError(f"the equation has {len(texts)} terms for {len(ranks)} operands")
    terms = tuple(map(_term, texts, ranks))
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(letter for letter in _LETTERS if counts[letter] == 1)
    result = _term(right, None, sum(isinstance(label, int) for label in counts))
    if len(set(result)) < len(result) or not counts.keys() >= set(result):
        raise ValueError(f"each letter of {right!r} must appear once there, and in an operand")
    return terms, result


def _without_repeats(x: Tensor, labels: _Labels) -> _Factor:
    for first, second in itertools.combinations(range(len(labels)), 2):
        if labels[first] == labels[second]:
            if x.shape[first] != x.shape[second]:
                raise ValueError(f"the dimensions that one operand calls {labels[first]} differ")
            others = (label for dim, label in enumerate(labels) if dim not in (first, second))
            return _without_repeats(x.diagonal(0, first, second), (*others, labels[first]))
    return _Factor(x, labels)


def _product(a: _Factor, b: _Factor, needed: set[_Label], sizes: dict[_Label, int]) -> _Factor:
    a, b = a.keeping(needed | set(b.labels)), b.keeping(needed | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(factor: _Factor, down: list[_Label], across: list[_Label]) -> Tensor:
        merged = (math.prod(sizes[label] for label in group) for group in (down, across))
        return factor.arranged(batch + down + across).reshape(
            [*map(sizes.__getitem__, batch), *merged]
        )

    left, right = matrices(a, rows, inner), matrices(b, inner, columns)
    labels = (*batch, *rows, *columns)
    product = left @ right if inner else left * right
    return _Factor(product.reshape([sizes[label] for label in labels]), labels)


def _contract(operands: Sequence[Tensor], terms: Sequence[_Labels], result: _Labels) -> Tensor:
    factors = list(map(_without_repeats, operands, terms))
    sizes: dict[_Label, int] = {}
    for factor in factors:
        for label, size in zip(factor.labels, factor.tensor.shape, strict=True):
            if 1 not in (size, known := sizes.get(label, 1)) and size != known:
                name = label if isinstance(label, str) else "the ellipsis"
                raise ValueError(f"the sizes {known} and {size} of {name} do not broadcast")
            sizes[label] = size if known == 1 else known
    # What broadcasts along a dimension does not need it.
    for at, (x, labels) in enumerate(factors):
        kept = [label for label, size in zip(labels, x.shape, strict=True) if size == sizes[label]]
        factors[at] = _Factor(x.reshape([sizes[label] for label in kept]), tuple(kept))

    def needed_after(pair: tuple[int, int]) -> set[_Label]:
        return set(result).union(*(x.labels for at, x in enumerate(factors) if at not in pair))

    def growth(pair: tuple[int, int]) -> int:
        labels = {label for at in pair for label in factors[at].labels} & needed_after(pair)
        size = math.prod(sizes[label] for label in labels)
        return size - sum(factors[at].tensor.numel() for at in pair)

    while len(factors) > 1:  # Greedily: the pair whose product takes the least room.
        first, second = pair = min(itertools.combinations(range(len(factors)), 2), key=growth)
        factors[first] = _product(factors[first], factors[second], needed_after(pair), sizes)
        del factors[second]
    return factors[0].keeping(set(result)).arranged(result)


def _letters(subscripts: Subscripts) -> str:
    if not all(
        each is ... or 0 <= as_int(each, "a subscript") < len(_LETTERS) for each in subscripts
    ):
        raise ValueError(f"a subscript must be from 0 to {len(_LETTERS) - 1}")
    return "".join("..." if each is ... else _LETTERS[each] for each in subscripts)


@public
def einsum(*args: str | Tensor | Sequence[Tensor] | Subscripts) -> Tensor:
    """Multiplies operands and sums over the letters that the result lacks: "ij,jk->ik".

    It also takes each operand followed by a list of integers. The order of products is chosen.
    """
    given: list[Any] = list(args)
    if given and isinstance(given[0], str):
        equation, *operands = given
        if len(operands) == 1 and isinstance(operands[0], list | tuple):
            operands = list(operands[0])
    else:
        ending = "->" + _letters(given.pop()) if len(given) % 2 else ""
        equation, operands = ",".join(map(_letters, given[1::2])) + ending, given[::2]
    if not operands:
        raise ValueError("expected an equation and at least one operand")
    tensors = promoted(*operands)
    return _contract(tensors, *_parse(equation, tuple(x.ndim for x in tensors)))


@public
def tensordot(
    a: Tensor,
    b: Tensor,
    dims: int | Sequence[Sequence[int]] | Tensor = 2,
    out: Tensor | None = None,
    *,
    axes: int | Sequence[Sequence[int]] | None = None,
) -> Tensor:
    """Sums products over the last `dims` dimensions of `a` and the first of `b`, or two lists.

    `axes` is NumPy's name for `dims`, by which opt_einsum calls it.
    """
    a, b = promoted(a, b)
    dims = dims if axes is None else axes
    given = dims.tolist() if isinstance(dims, Tensor) else dims
    if not isinstance(given, Sequence):
        if not 0 <= (count := as_int(given, "dims")) <= min(a.ndim, b.ndim):
            raise ValueError(f"dims must be from 0 to {min(a.ndim, b.ndim)}, not {count}")
        given = range(-count, 0), range(count)
    of_a, of_b = (as_distinct_dims(each, x.ndim) for each, x in zip(given, (a, b), strict=True))
    if len(of_a) != len(of_b):
        raise ValueError(f"the dims {of_a} and {of_b} do not pair up")
    first = tuple(f"dim {dim}" for dim in range(a.ndim))
    second = tuple(first[of_a[of_b.index(dim)]] if dim in of_b else dim for dim in range(b.ndim))
    result = tuple(label for label in first + second if (label in first) != (label in second))
    return delivered(_contract([a, b], [first, second], result), out)


@public
def inner(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Sums products over the last dimension of each. A tensor of rank 0 just multiplies."""
    if not input.ndim or not other.ndim:
        return delivered(input * other, out)
    if input.shape[-1] != other.shape[-1]:
        raise ValueError("the last dimensions must have one size")
    return tensordot(input, other, ([-1], [-1]), out)


@public
def vdot(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`dot`, with the first vector conjugated."""
    return dot(input.conj(), other, out=out)


@composite
def _vecdot(x: Tensor, y: Tensor, dim: int) -> Tensor:
    wide = x.dtype if x.dtype in dtypes.EXACT else dtypes.widen_half(x.dtype)
    return (x.to(wide).conj() * y).sum(dim).to(x.dtype)


@public
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1, out: Tensor | None = None) -> Tensor:
    """`vdot` of the vectors along `dim`. The operands broadcast."""
    first, second = promoted(x, y)
    return delivered(_vecdot(first, second, dim), out)


@public
def kron(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The Kronecker product: a copy of `other` for each element of `input`, scaled by it."""
    rank = max(input.ndim, other.ndim)
    first, second = ((1,) * (rank - x.ndim) + x.shape for x in (input, other))
    a = input.reshape([each for size in first for each in (size, 1)])
    b = other.reshape([each for size in second for each in (1, size)])
    return delivered((a * b).reshape([m * n for m, n in zip(first, second, strict=True)]), out)


@public
def multi_dot(tensors: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
    """The product of matrices, in the cheapest order. The first and the last may be vectors."""
    factors = promoted(*tensors)
    ranks = [x.ndim for x in factors]
    if len(ranks) < 2 or {*ranks[1:-1]} - {2} or {*ranks} - {1, 2}:
        raise ValueError("expected two or more matrices, with perhaps a vector at either end")
    sizes = [len(factors[0]) if ranks[0] == 2 else 1, *map(len, factors[1:])]
    sizes.append(factors[-1].shape[1] if ranks[-1] == 2 else 1)

    # For each run of factors: the least number of multiplications, and where to cut for that.
    best = {(at, at + 1): (0, at) for at in range(len(factors))}
    for length in range(2, len(sizes)):
        for start in range(len(sizes) - length):
            stop = start + length
            best[start, stop] = min(
                (
                    best[start, cut][0]
                    + best[cut, stop][0]
                    + sizes[start] * sizes[cut] * sizes[stop],
                    cut,
                )
                for cut in range(start + 1, stop)
            )

    def product(start: int, stop: int) -> Tensor:
        cut = best[start, stop][1]
        return factors[start] if cut == start else product(start, cut) @ product(cut, stop)

    return delivered(product(0, len(factors)), out)


class Methods:
    __slots__ = ()

    inner = inner
    kron = kron
    vdot = vdot
