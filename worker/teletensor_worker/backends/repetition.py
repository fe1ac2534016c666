"""Loops and branches in formulas. Term by term, a long series would take seconds to compile."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.expression import Expr
from teletensor_worker.backends.symbols import Symbol

_VARIABLE = "variable"  # Its `detail` tells it from others. It occurs only inside a `Repetition`.


class Repetition(NamedTuple):
    """The detail of a REPEAT, whose arguments are its condition, `state` at first, and `fixed`."""

    state: tuple[Expr, ...]
    fixed: tuple[Expr, ...]
    row: tuple[Expr, ...]  # Each turn takes its own from `rows`.
    rows: tuple[tuple[float, ...], ...]
    updates: tuple[Expr, ...]  # The next state.
    result: Expr  # Of the last state.


def _node(x: Array | float, dtype: DType) -> Expr:
    return x.expr if isinstance(x, Symbol) else ex.constant(ex.LITERAL, dtype.type(x))


def repeat(
    like: Array,
    step: Callable[..., Sequence[Array]],
    rows: Iterable[Sequence[float]],
    *state: Array | float,
    where: Array | bool = True,
    finish: Callable[..., Array] = lambda first, *rest: first,
) -> Array:
    """Makes `step(*state, *row)` the state for each row in turn, and returns `finish(*state)`.

    The state has the dtype of `like`, one of the formula's arrays, and may start as numbers. The
    result counts only `where` that holds, so elsewhere a kernel skips the loop.
    """
    if not isinstance(like, Symbol):
        for row in rows:
            state = tuple(step(*state, *row))
        return finish(*state)

    table = tuple(tuple(map(float, row)) for row in rows)
    dtype, name = like.dtype, object()  # A loop inside another must have variables of its own.
    own = [Expr(_VARIABLE, dtype, detail=(name, n)) for n in range(len(state) + len(table[0]))]
    symbols = [*map(Symbol, own)]
    roots = [cast(Symbol, x).expr for x in (*step(*symbols), finish(*symbols[: len(state)]))]
    changing, used = set(own), roots.copy()
    for node in ex.walk(roots):
        if not changing.isdisjoint(node.args):
            changing.add(node)
            used += node.args
    fixed = dict.fromkeys(x for x in used if x not in changing and x.op != ex.LITERAL)
    outer = {x: Expr(_VARIABLE, x.dtype, detail=(name, n)) for n, x in enumerate(fixed, len(own))}
    *updates, result = ex.rewrite(roots, lambda node, access: node, outer)
    variables = tuple(own[: len(state)]), tuple(outer.values()), tuple(own[len(state) :])
    starts = _node(where, dtypes.bool_), *(_node(x, dtype) for x in state)
    detail = Repetition(*variables, table, tuple(updates), result)
    return cast(Array, Symbol(Expr(ex.REPEAT, result.dtype, *starts, *outer, detail=detail)))


def only_where(condition: Array, function: Callable[..., Array], *operands: Array) -> Array:
    """`function(*operands)`, which counts only where the condition holds and is skipped elsewhere.

    The operands and the result have one dtype.
    """
    first = operands[0]
    if not isinstance(first, Symbol):
        return function(*operands) if np.any(condition) else first

    def once(*state: Array) -> list[Array]:
        return [function(*state), *state[1:]]

    return repeat(first, once, [()], *operands, where=condition)
