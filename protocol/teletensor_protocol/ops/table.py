"""What a row of the op table is.

A row's rule is a pure function. Its positional parameters are the inputs' specs, its keyword-only
parameters are the op's attributes (their annotations are the wire schema), and it returns the
outputs' specs or raises ValueError, TypeError or IndexError. The master runs it to learn shapes
without waiting, and the worker runs it again because it trusts nobody.

Calls are cached by their attributes, where 0.0 equals -0.0. So a number that changes from call to
call, or whose sign at zero matters, is a scalar input and not an attribute.
"""

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from teletensor_protocol import schema
from teletensor_protocol.dtypes import KINDS, DType
from teletensor_protocol.layout import Layout, Shape, check_shape
from teletensor_protocol.limits import MAX_OPERANDS

UNKNOWN = -1  # A size that depends on the data. The worker replies with it, as an int64.

TABLE: dict[str, "Op"] = {}


class Spec(NamedTuple):
    shape: Shape
    dtype: DType
    scalar: bool = False  # A number sent with the call, not a tensor.

    @staticmethod
    def of(operand: Layout | DType) -> "Spec":
        if isinstance(operand, Layout):
            return Spec(operand.shape, operand.dtype)
        return Spec((), operand, scalar=True)

    def layout(self, unknown: int = 0) -> Layout:
        """How a new tensor of this spec is laid out, once any UNKNOWN size is known."""
        shape = tuple(unknown if size == UNKNOWN else size for size in self.shape)
        return Layout.contiguous(self.dtype, shape)


Attrs: TypeAlias = Mapping[str, Any]
Rule: TypeAlias = Callable[..., Spec | tuple[Spec, ...]]


class Family(enum.Enum):
    """Ops of one family share their rules, their sharding strategy and their test samples."""

    CREATION = enum.auto()
    RANDOM = enum.auto()
    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    ORDER = enum.auto()
    SCAN = enum.auto()
    HISTOGRAM = enum.auto()
    INDEXING = enum.auto()
    LINALG = enum.auto()
    SPARSE = enum.auto()
    POOLING = enum.auto()
    LAYER = enum.auto()


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    family: Family
    rule: Rule
    in_place: bool = False  # May write into an existing view instead of a new storage.
    scalars: range = range(0)  # Which inputs may be scalars.

    def __post_init__(self) -> None:
        if TABLE.setdefault(self.name, self) is not self:
            raise ValueError(f"the op table has two rows called {self.name}")

    @functools.cached_property
    def _parsers(self) -> dict[str, schema.Parser]:
        parameters = inspect.signature(self.rule).parameters.values()
        return {p.name: schema.parser(p.annotation) for p in parameters if p.kind is p.KEYWORD_ONLY}

    def parse_attrs(self, raw: Attrs) -> dict[str, Any]:
        """Checks and types attributes that came over the wire."""
        if raw.keys() != self._parsers.keys():
            schema.refuse(list(raw), f"the attributes {list(self._parsers)}")
        return {name: parse(raw[name]) for name, parse in self._parsers.items()}

    def infer(self, inputs: Sequence[Spec], attrs: Attrs) -> tuple[Spec, ...]:
        if len(inputs) > MAX_OPERANDS:
            raise ValueError(f"a call has at most {MAX_OPERANDS} inputs")
        for position, spec in enumerate(inputs):
            if spec.scalar and position not in self.scalars:
                raise TypeError(f"operand {position + 1} must be a tensor, not a number")
        result = self.rule(*inputs, **attrs)
        outputs = (result,) if isinstance(result, Spec) else result
        for spec in outputs:
            check_shape(spec.layout().shape, spec.dtype)
        return outputs

    def check_target(self, outputs: Sequence[Spec], target: Layout) -> None:
        """Raises unless this op's result can be written through `target`."""
        if not self.in_place:
            raise ValueError("this op has no in-place form")
        ((shape, dtype, _),) = outputs
        if shape != target.shape:
            raise ValueError(f"a result of shape {shape} does not fit the target's {target.shape}")
        if KINDS[dtype] > KINDS[target.dtype]:
            raise TypeError(f"a result of {dtype} cannot be stored in {target.dtype}")
        if target.overlaps_itself():
            raise ValueError("the target's elements overlap each other; clone() it first")


def row(
    family: Family, *, in_place: bool = False, scalars: range = range(0)
) -> Callable[[Rule], Op]:
    """Makes a rule into the row that has its name."""
    return lambda rule: Op(rule.__name__.rstrip("_"), family, rule, in_place, scalars)
