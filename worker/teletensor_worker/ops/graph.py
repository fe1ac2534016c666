"""A program as the worker's passes see it: nodes over values that never change.

A value is a run of bytes with a number. The first are the program's inputs, and one node makes each
of the others. Every value starts at an address that is a multiple of ALIGNMENT. No two values are
aliases, so a node may run at any point after those that make what it reads.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeAlias

from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Attrs, Op
from teletensor_worker.backends.cuda.kernel import Launch

ALIGNMENT = 16


class View(NamedTuple):
    value: int
    layout: Layout


class Constant(NamedTuple):
    dtype: DType
    number: Number


class Parameter(NamedTuple):
    """A number that each run supplies, such as a seed or a learning rate."""

    dtype: DType
    position: int  # Among the run's numbers.


Operand: TypeAlias = View | Constant | Parameter


class Node(NamedTuple):
    """One call of the op table, which its rule has accepted.

    An output is a view of a new value. It covers that value, in some order of its dimensions,
    unless there is a `base`: then the value is a copy of `base` with the view replaced. What was an
    in-place call may have an output of another dtype than its rule gives, and converts to it.
    """

    op: Op
    inputs: tuple[Operand, ...]
    attrs: Attrs
    outputs: tuple[View, ...]
    site: int = 0
    base: int | None = None

    @property
    def reads(self) -> list[int]:
        read = [each.value for each in self.inputs if type(each) is View]
        return read if self.base is None else [*read, self.base]

    @property
    def writes(self) -> list[int]:
        return [each.value for each in self.outputs]


class Graph(NamedTuple):
    nodes: list[Node]
    sizes: list[int]  # The bytes of each value. A pass may append values of its own.
    inputs: int  # How many there are.
    results: frozenset[int]  # What the caller gets. These must reach memory, laid out as they are.
    updates: Mapping[int, int]  # So must these, each of which ends up in the input that it maps to.
    versions: Collection[int] = ()  # What writes to inputs made. These may be placed in the inputs.


class Fused(NamedTuple):
    """Generated kernels that stand for some nodes. They never wait for the device.

    `prepare` is called once, on the serving thread. What it returns
    takes the addresses at which `writes` and then `reads` start, and then `parameters`.
    """

    label: str  # For `explain`.
    writes: tuple[int, ...]
    reads: tuple[int, ...]
    parameters: tuple[int, ...]
    prepare: Callable[[], Launch]
    # Pairs of (written, read) values. It writes only a part of the first, which must therefore
    # start out with the bytes of the second, whether or not they share a place.
    patches: tuple[tuple[int, int], ...] = ()
    # Pairs that may share a place, since each thread reads only the elements that it writes.
    may_share: tuple[tuple[int, int], ...] = ()
    can_fail: bool = False
    guarded: bool = False
    site: int = 0  # That of the node which can fail.
    launches: int = 1
