"""How each ATen op is computed. The modules of `_aten` fill this in, by three decorators.

| Decorator | The function takes | For |
|---|---|---|
| `lowers` | teletensor's tensors | Ops that the op table has, or nearly |
| `decomposes` | PyTorch's tensors | Ops that are best said in other ATen ops |
| `handles` | The operator's own arguments | Ops that move data or change metadata |

The first two are traced into programs. Their positional parameters take the operator's in order,
and their keyword-only ones take those of the same name. Either may leave out what it has no use
for. A lowering may also ask for `result` or `results`, which say what PyTorch expects.

They need only get the values right: arguments have been checked by PyTorch's meta kernel, and
results are then given its dtypes and strides. The in-place, `out=` and foreach forms are derived.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from teletensor.torch import _private
from teletensor.torch._private import Kernel, Operator

F = TypeVar("F", bound=Kernel)


@dataclass(frozen=True)
class Rule:
    function: Kernel
    is_lowering: bool
    # The parameters whose numbers are only passed on as operands, and so may vary between runs.
    numbers: tuple[str, ...] = ()
    # The sizes of its results depend on the data, or it reads values.
    reads: bool = False
    # PyTorch's meta kernel is missing a case, so its results are taken as they come.
    unchecked: bool = False
    # It chooses its results' strides, of which PyTorch's meta kernel knows too little.
    lays_out: bool = False
    # Makes a kernel that sees to some calls by itself, from the one that runs this rule.
    around: Callable[[Kernel], Kernel] | None = None
    # Whatever global state it depends on.
    settings: Callable[[], object] = field(default=torch.get_default_dtype)

    def bind(self, op: Operator, values: Mapping[str, object]) -> tuple[list[Any], dict[str, Any]]:
        """The function's arguments, from those of `op` by name."""
        wanted = self._parameters
        leading = [values[each.name] for each in _private.parameters(op) if not each.is_keyword]
        leading = leading if wanted.varargs else leading[: len(wanted.args)]
        return leading, {name: values[name] for name in wanted.kwonlyargs if name in values}

    @functools.cached_property
    def _parameters(self) -> inspect.FullArgSpec:
        return inspect.getfullargspec(inspect.unwrap(self.function))


rules: dict[Operator, Rule] = {}
kernels: dict[Operator, Kernel] = {}


def _operators(names: tuple[str | Operator, ...]) -> Iterator[Operator]:
    """`add.*` stands for each overload that has no `out`. Some releases lack some operators."""
    for name in names:
        if not isinstance(name, str):
            yield name
        elif name.endswith(".*"):
            for op in _private.overloads(name.removesuffix(".*")):
                if is_primitive(op) and not any(each.is_out for each in _private.parameters(op)):
                    yield op
        elif (op := _private.operator(name)) is not None:
            yield op


def is_primitive(op: Operator) -> bool:
    """Whether a backend is to have a kernel for it. For the rest, one would break autograd."""
    if not _private.is_dispatched(op):
        return False
    has = functools.partial(_private.has_kernel, op)
    return not has("CompositeImplicitAutograd") or (has("CPU") and has("Autograd"))


def lowers(
    *names: str | Operator,
    numbers: tuple[str, ...] = (),
    reads: bool = False,
    unchecked: bool = False,
    lays_out: bool = False,
    around: Callable[[Kernel], Kernel] | None = None,
    settings: Callable[[], object] = torch.get_default_dtype,
) -> Callable[[F], F]:
    def register(function: F) -> F:
        rule = Rule(function, True, numbers, reads, unchecked, lays_out, around, settings)
        rules.update(dict.fromkeys(_operators(names), rule))
        return function

    return register


def decomposes(*names: str, reads: bool = False, unchecked: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        rule = Rule(function, False, reads=reads, unchecked=unchecked)
        rules.update(dict.fromkeys(_operators(names), rule))
        return function

    return register


def handles(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        kernels.update(dict.fromkeys(_operators(names), function))
        return function

    return register
