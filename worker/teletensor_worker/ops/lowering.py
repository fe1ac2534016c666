"""Says what a call of the op table computes, as loops that a kernel can be generated from."""

from collections.abc import Callable, Sequence
from typing import Concatenate, NamedTuple, TypeAlias, TypeVar

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout, Shape, contiguous_strides
from teletensor_protocol.ops import Attrs, Op, Spec
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.expression import Access, Expr, Loop, Statistic, Store
from teletensor_worker.backends.symbols import Symbol


class Operand(NamedTuple):
    """A tensor in memory. A number is a `Symbol` instead."""

    slot: int
    layout: Layout
    skew: int = 0

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def access(self, shape: Shape) -> Access:
        _, offset, own_shape, strides = self.layout
        return Access(self.slot, offset, ex.broadcast(strides, own_shape, shape), self.skew)

    def as_real(self) -> "Operand":
        """A complex tensor's two parts, along a new last dimension."""
        dtype, offset, shape, strides = self.layout
        doubled = (*(2 * stride for stride in strides), 1)
        layout = Layout(dtypes.real_part(dtype), 2 * offset, (*shape, 2), doubled)
        return Operand(self.slot, layout, 2 * self.skew)


Input: TypeAlias = Operand | Symbol
NumberCheck: TypeAlias = Callable[[Sequence[Number]], None]  # Raises if they are bad.


def spec(x: Input) -> Spec:
    return Spec(x.shape, x.dtype) if isinstance(x, Operand) else Spec((), x.dtype, scalar=True)


class NotGeneratedError(Exception):
    """This call is left to its row's `implements`, as one on no elements is."""


class Builder:
    """Collects the loops of one call. `allocate` makes a slot for so many bytes of scratch."""

    def __init__(self, allocate: Callable[[int], int]) -> None:
        self._allocate = allocate
        self.loops: list[Loop] = []
        self.checks: list[Loop] = []  # Must run first, and find no fault.
        self.number_checks: list[tuple[NumberCheck, tuple[Expr, ...]]] = []

    def read(self, x: Input, shape: Shape, *, may_be_complex: bool = False) -> Symbol:
        if x.dtype in dtypes.COMPLEX and not may_be_complex:
            raise NotGeneratedError
        if isinstance(x, Symbol):
            return x
        return Symbol(Expr(ex.LOAD, x.dtype, access=x.access(shape)))

    def write(self, out: Operand, value: Symbol) -> None:
        if 0 in out.shape:
            raise NotGeneratedError
        store = Store(out.access(out.shape), value.astype(out.dtype).expr)
        self.loops.append(Loop(out.shape, (store,)))

    def copy(self, out: Operand, source: Input) -> None:
        self.write(out, self.read(source, out.shape, may_be_complex=True))

    def forbid(self, shape: Shape, is_bad: Symbol, fault: str, culprit: Symbol) -> None:
        if 0 not in shape:
            effect = ex.fault(fault, is_bad.expr, culprit.expr)
            self.checks.append(Loop(shape, (), effects=(effect,)))

    def check_numbers(self, check: NumberCheck, *numbers: Symbol) -> None:
        self.number_checks.append((check, tuple(number.expr for number in numbers)))

    def reduce(
        self, shape: Shape, dims: Shape, args: Sequence[Symbol], results: dict[Statistic, DType]
    ) -> list[Symbol]:
        """Returns each group's results, as they are seen from each of its elements."""
        if 0 in shape or all(shape[dim] == 1 for dim in dims):
            raise NotGeneratedError
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
        stores, symbols = [], []
        for statistic, dtype in results.items():
            layout = Layout.contiguous(dtype, kept)
            scratch = Operand(self._allocate(layout.nbytes), layout)
            value = Expr(ex.REDUCE, dtype, *(arg.expr for arg in args), detail=statistic)
            stores.append(Store(scratch.access(shape), value))
            symbols.append(self.read(scratch, shape))
        self.loops.append(Loop(shape, tuple(stores), frozenset(dims)))
        return symbols


def row_major(shape: Shape, dims: Shape | None = None) -> Access:
    """Counts through `dims`, or through all dimensions."""
    counted = tuple(size if dims is None or at in dims else 1 for at, size in enumerate(shape))
    return Access(ex.NO_SLOT, 0, ex.broadcast(contiguous_strides(counted), counted, shape))


def position(shape: Shape, dims: Shape | None = None) -> Symbol:
    return Symbol(Expr(ex.POSITION, dtypes.int64, access=row_major(shape, dims)))


def with_dims(out: Operand, shape: Shape, dims: Shape) -> Operand:
    """A reduction's result as `keepdim` would have it."""
    if len(out.shape) == len(shape):
        return out
    strides = iter(out.layout.strides)
    pairs = [(1, 0) if dim in dims else (size, next(strides)) for dim, size in enumerate(shape)]
    sizes, steps = zip(*pairs, strict=True)
    return out._replace(layout=out.layout._replace(shape=sizes, strides=steps))


# Takes the outputs, then the inputs, and the attributes by keyword.
Lowering: TypeAlias = Callable[Concatenate[Builder, Sequence[Operand], ...], None]
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[Op, Lowering] = {}


def lowers(*ops: Op) -> Callable[[L], L]:
    def register(function: L) -> L:
        LOWERINGS.update(dict.fromkeys(ops, function))
        return function

    return register


def lower(
    op: Op,
    outputs: Sequence[Operand],
    inputs: Sequence[Input],
    attrs: Attrs,
    allocate: Callable[[int], int],
) -> Builder | None:
    if op not in LOWERINGS:
        return None
    builder = Builder(allocate)
    try:
        LOWERINGS[op](builder, outputs, *inputs, **attrs)
    except NotGeneratedError:
        return None
    return builder


def setting(dtype: DType, number: Number) -> Symbol:
    """A number that is the same on every call. It reaches the kernel as an argument."""
    return Symbol(ex.constant(ex.SETTING, dtype.type(number)))
