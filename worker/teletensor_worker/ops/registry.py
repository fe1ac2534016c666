"""Ties rows of the op table to the functions that run them.

An implementation gets arguments that its row's rule has accepted: arrays with any strides, Python
numbers for scalars, and attributes by keyword. It must not change its inputs, and it must write
every element of its outputs, whose memory may hold another client's old data. If it raises a
RefusedError it must not have written anything yet.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from teletensor_protocol.ops import UNKNOWN, Attrs, Op, Spec
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.convert import store

F = TypeVar("F", bound=Callable[..., None])
G = TypeVar("G", bound=Callable[..., Any])

# Given instead of the outputs when a size depends on the data. Call it once, with that size.
Allocate: TypeAlias = Callable[[int], list[Array]]


class Kernel(NamedTuple):
    run: Callable[[Any, list[Any]], None]  # Takes the outputs, or an Allocate, and the inputs.
    zeroed: bool = False  # Wants new outputs to start as zeros.


# Does, once for each signature, whatever need not be done on every call.
Preparer: TypeAlias = Callable[[Op, Backend, Sequence[Spec], Attrs], Kernel]

PREPARERS: dict[Op, Preparer] = {}


def implements(op: Op, *, zeroed: bool = False) -> Callable[[F], F]:
    """Registers `function(backend, outputs, *inputs, **attrs)`."""

    def register(function: F) -> F:
        def preparer(op: Op, backend: Backend, specs: Sequence[Spec], attrs: Attrs) -> Kernel:
            return Kernel(lambda out, inputs: function(backend, out, *inputs, **attrs), zeroed)

        PREPARERS[op] = preparer
        return function

    return register


def computes(op: Op) -> Callable[[G], G]:
    """Registers `function(xp, *inputs, **attrs)`, which returns its result, or a tuple of them.

    This suits library calls that allocate for themselves. It costs a copy into the outputs.
    """

    def register(function: G) -> G:
        def preparer(op: Op, backend: Backend, specs: Sequence[Spec], attrs: Attrs) -> Kernel:
            shapes = [spec.shape for spec in op.infer(specs, attrs)]
            unknown = [(at, s.index(UNKNOWN)) for at, s in enumerate(shapes) if UNKNOWN in s]

            def run(outputs: Any, inputs: list[Any]) -> None:
                got = function(backend.xp, *inputs, **attrs)
                results = [
                    backend.xp.asarray(x) for x in (got if isinstance(got, tuple) else [got])
                ]
                for at, dim in unknown[:1]:
                    outputs = outputs(results[at].shape[dim])
                for out, result in zip(outputs, results, strict=True):
                    store(backend, out, result.reshape(out.shape))

            return Kernel(run)

        PREPARERS[op] = preparer
        return function

    return register


def prepare(op: Op, backend: Backend, specs: Sequence[Spec], attrs: Attrs) -> Kernel:
    return PREPARERS[op](op, backend, specs, attrs)
