"""Loops in formulas. Written out term by term, a long series would take seconds to compile."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.expression import Expr
from teletensor_worker.backends.symbols import Symbol

_VARIABLE = "variable"  # Its number is its `detail`. It occurs only inside a `Repetition`.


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

    The state is float64, and may start as numbers. `like` is any of the formula's arrays. The
    result counts only `where` that holds, so elsewhere a kernel skips the loop.
    """
    if not isinstance(like, Symbol):
        for row in rows:
            state = tuple(step(*state, *row))
        return finish(*state)

    table = tuple(tuple(map(float, row)) for row in rows)
    own = [Expr(_VARIABLE, dtypes.float64, detail=n) for n in range(len(state) + len(table[0]))]
    symbols = [*map(Symbol, own)]
    roots = [cast(Symbol, x).expr for x in (*step(*symbols), finish(*symbols[: len(state)]))]
    changing, outer = set(own), dict[Expr, Expr]()
    for node in ex.walk(roots):
        if not changing.isdisjoint(node.args):
            changing.add(node)
            for arg in node.args:
                if arg not in changing and arg.op != ex.LITERAL and arg not in outer:
                    outer[arg] = Expr(_VARIABLE, arg.dtype, detail=len(own) + len(outer))
    *updates, result = ex.rewrite(roots, lambda node, access: node, outer)
    variables = tuple(own[: len(state)]), tuple(outer.values()), tuple(own[len(state) :])
    starts = _node(where, dtypes.bool_), *(_node(x, dtypes.float64) for x in state)
    detail = Repetition(*variables, table, tuple(updates), result)
    return cast(Array, Symbol(Expr(ex.REPEAT, result.dtype, *starts, *outer, detail=detail)))
