"""What a generated kernel computes: expressions, and the loops that store them.

A loop visits every coordinate of a shape, in no particular order. An expression has one value at
each coordinate. Its leaves read memory, or make up a value, at a place that is a linear function
of the coordinate. So a broadcast, a slice and a transpose are all just strides.
"""

import math
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape

# Any other op is a function in kernels/primitives.cuh, in complex*.cuh or in CUDA's math library.
LOAD = "load"  # The element at `access`.
POSITION = "position"  # The offset that `access` comes to.
DRAW = "draw"  # The element at `access` of a random sequence. Its argument is the seed.
NUMBER = "number"  # What each call passes in the slot `detail`.
SETTING = "setting"  # The bytes in `detail`, which are an argument and so never compiled.
LITERAL = "literal"  # The bytes in `detail`, which a formula of ours names.
CAST = "cast"
REINTERPRET = "reinterpret"
REDUCE = "reduce"  # Over the loop's reduced dimensions. `detail` is a `Statistic`.
# Stored only. The first argument's sum over the groups that one of the loop's `detail` shares takes
# on, with each term scaled by the second, which is a setting.
SUBTOTAL = "subtotal"
REPEAT = "repeat"  # A loop, whose body is in `detail`. See repetition.py.
FAULT = "fault"  # See `fault`.

NO_SLOT = -1

# Roughly how many instructions the steps take, where that is not about ten.
_COSTS = {
    **dict.fromkeys((CAST, REINTERPRET, "where", "add", "subtract", "multiply", "square"), 1),
    **dict.fromkeys(("negative", "absolute", "maximum", "minimum", "isnan", "isfinite"), 1),
    **dict.fromkeys(("invert", "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift"), 1),
    **dict.fromkeys(("right_shift", "logical_not", "logical_and", "logical_or", "equal"), 1),
    **dict.fromkeys(("not_equal", "less", "less_equal", "greater", "greater_equal"), 1),
    **dict.fromkeys(("real", "imag", "joined"), 0),
    "add_scaled": 1,
    **dict.fromkeys((DRAW, "power"), 30),
    **dict.fromkeys(("sin", "cos", "tan", "fmod", "erfcx", "normcdfinv"), 80),
    **dict.fromkeys((REPEAT, "lgamma", "j0", "j1", "y0", "y1"), 400),
}


class Access(NamedTuple):
    """Where an operand's elements are. A slot stands for an address that each call supplies."""

    slot: int
    offset: int  # Like the strides, in elements.
    strides: Shape
    skew: int = 0  # How many elements the slot's address is past a multiple of 16 bytes.

    def count(self, shape: Shape) -> int:
        """How many elements it reaches, if it repeats none but by broadcasting."""
        return math.prod(size for size, stride in zip(shape, self.strides, strict=True) if stride)


class Statistic(NamedTuple):
    accumulator: str  # A template in kernels/accumulators.cuh.
    result: str = "value"  # One of its methods.


class Expr:
    """A node that never changes. Equal nodes are one object, so common parts are computed once."""

    __slots__ = ("__weakref__", "access", "args", "detail", "dtype", "op", "phase")

    op: str
    dtype: DType
    args: tuple["Expr", ...]
    access: Access | None
    detail: Hashable
    phase: int  # How many reductions, one after another, must end before it is known.

    def __new__(
        cls,
        op: str,
        dtype: DType,
        *args: "Expr",
        access: Access | None = None,
        detail: Hashable = None,
    ) -> "Expr":
        key = op, dtype, args, access, detail
        node = _alive.get(key)
        if node is None:
            node = super().__new__(cls)
            node.op, node.dtype, node.args, node.access, node.detail = key
            node.phase = max([arg.phase for arg in args], default=0) + (op == REDUCE)
            _alive[key] = node
        return node

    @property
    def cost(self) -> int:
        """Roughly how many instructions this step alone takes."""
        if not self.args:
            return 0
        cost, dtype = _COSTS.get(self.op, 10), self.args[-1].dtype
        if dtype in dtypes.COMPLEX and cost > 1:
            cost *= 4
        return 4 * cost if dtypes.real_part(dtype) == dtypes.float64 else cost

    def at(self, access: Access) -> "Expr":
        return Expr(self.op, self.dtype, *self.args, access=access, detail=self.detail)

    def cast(self, dtype: DType) -> "Expr":
        if dtype == self.dtype:
            return self
        if self.op == CAST and self.dtype == dtypes.float32 and self.args[0].dtype in dtypes.HALF:
            return self.args[0].cast(dtype)  # Widening lost nothing.
        is_widening = dtypes.KINDS[dtype] >= max(dtypes.KINDS[self.dtype], dtypes.Kind.FLOATING)
        if self.op in (SETTING, LITERAL) and is_widening:
            with np.errstate(over="ignore"):
                return constant(self.op, self.element().astype(dtype))
        return Expr(CAST, dtype, self)

    def element(self) -> np.generic:
        """The value of a setting or a literal."""
        assert isinstance(self.detail, bytes)
        element: np.generic = np.frombuffer(self.detail, self.dtype)[0]
        return element


_alive = weakref.WeakValueDictionary[Hashable, Expr]()


def constant(op: str, element: np.generic) -> Expr:
    return Expr(op, element.dtype, detail=element.tobytes())


def fault(name: str, is_bad: Expr, culprit: Expr, limit: int = 0) -> Expr:
    """An effect that reports a `Fault` of kernels/watch.cuh. The culprit has 8 bytes."""
    value, bound = Expr(REINTERPRET, dtypes.int64, culprit), constant(SETTING, np.int64(limit))
    return Expr(FAULT, dtypes.bool_, is_bad, value, bound, detail=name)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda node: False) -> list[Expr]:
    """Each node once, after its arguments. It does not look inside those where `stop` holds."""
    done: dict[Expr, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, has_args = pending.pop()
        if node in done:
            continue
        if has_args or not node.args or stop(node):
            done[node] = None
        else:
            pending.append((node, True))
            pending += [(arg, False) for arg in reversed(node.args)]
    return list(done)


def varying(nodes: Iterable[Expr], axes: Collection[int]) -> set[Expr]:
    """Those of a walk that may change along the axes."""
    found: set[Expr] = set()
    for node in nodes:
        moves = node.access is not None and any(node.access.strides[axis] for axis in axes)
        if moves or (node.op != REDUCE and not found.isdisjoint(node.args)):
            found.add(node)
    return found


def rewrite(
    roots: Sequence[Expr],
    replace: Callable[[Expr, Access], Expr],
    known: Mapping[Expr, Expr] | None = None,
) -> list[Expr]:
    """Replaces each node that is `known`, or else has an access."""
    new = dict(known or {})
    for node in walk(roots, new.__contains__):
        if node in new:
            continue
        changed = node
        if (args := tuple([new[arg] for arg in node.args])) != node.args:
            if node.op == CAST:
                changed = args[0].cast(node.dtype)
            else:
                changed = Expr(node.op, node.dtype, *args, access=node.access, detail=node.detail)
        new[node] = changed if node.access is None else replace(changed, node.access)
    return [new[root] for root in roots]


class Store(NamedTuple):
    access: Access
    value: Expr


class Loop(NamedTuple):
    """Coordinates that differ only in `reduced` dimensions make a group.

    A store has strides of 0 in all of those dimensions, and writes once for each group, or in none.
    No size is 0. A slot that is both read and written is read only where the same thread writes.
    """

    shape: Shape
    stores: tuple[Store, ...]
    reduced: frozenset[int] = frozenset()
    effects: tuple[Expr, ...] = ()  # Computed only to report a fault.

    @property
    def roots(self) -> list[Expr]:
        return [*(store.value for store in self.stores), *self.effects]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def subtotals(self) -> list[Store]:
        """Each writes a whole group's worth of elements for each share, one share after another."""
        return [store for store in self.stores if store.value.op == SUBTOTAL]

    @property
    def shares(self) -> int:
        return max((cast(int, store.value.detail) for store in self.subtotals), default=0)

    def is_per_element(self, store: Store) -> bool:
        """Of a reduction: whether a store writes for each element, and not for each group."""
        return any(store.access.strides[axis] for axis in self.reduced)

    def rewritten(self, replace: Callable[[Expr, Access], Expr]) -> "Loop":
        roots = rewrite(self.roots, replace)
        stores = tuple(map(Store, (store.access for store in self.stores), roots))
        return self._replace(stores=stores, effects=tuple(roots[len(stores) :]))


def broadcast(strides: Shape, own_shape: Shape, shape: Shape) -> Shape:
    """An operand's strides in a loop over `shape`."""
    kept = (stride if size > 1 else 0 for size, stride in zip(own_shape, strides, strict=True))
    return (*[0] * (len(shape) - len(own_shape)), *kept)
