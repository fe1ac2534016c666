"""Keeps an op's scratch memory within the unused part of the limit, and a small allowance.

An op that would take more is halved along a dimension that it treats independently, again and
again. If that is not enough it goes in parts, if it has a way. What is still too large runs as it
is, unless the worker is strict. With room to spare none of this happens, and nothing is slower.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import Attrs, Family, Op, Spec, axes
from teletensor_protocol.ops.rules import resized
from teletensor_worker.backends.aside import undivided
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops import scratch
from teletensor_worker.ops.needs import Work, estimator
from teletensor_worker.ops.registry import Allocate, Kernel, prepare

WORTHWHILE = 0.9  # Halving must leave no more than this share of the need.


class Tiler(NamedTuple):
    backend: Backend

    def bound(self, op: Op, attrs: Attrs, kernel: Kernel) -> Kernel:
        """Gives a kernel that runs on arrays a `run` that keeps to the room there is then."""

        def run(outputs: list[Array] | Allocate, inputs: list[Array | Number]) -> None:
            if callable(outputs):  # The data decides the size, and so no tile can be cut.
                scratch.room.claim(estimator(op)(self.backend, Work(op, [], inputs, attrs)))
                kernel.run(outputs, inputs)
            else:
                self.run(Work(op, outputs, inputs, attrs), kernel)

        # If other clients ran in its middle, they could take the room that it has planned with.
        return kernel._replace(run=undivided()(run) if scratch.room.is_strict else run)

    def run(self, work: Work, kernel: Kernel | None = None) -> None:
        need, room = estimator(work.op)(self.backend, work), scratch.room.get()
        if need > room and (halves := self._halves(work, need)):
            for half in halves:
                self.run(half)
            return
        in_parts = IN_PARTS.get(work.op)
        if in_parts is not None and in_parts(self, work, need > room):
            return
        scratch.room.claim(need)
        self.run_whole(work, kernel)

    def run_whole(self, work: Work, kernel: Kernel | None = None) -> None:
        kernel = kernel or prepare(work.op, self.backend, [*map(_spec, work.inputs)], work.attrs)
        kernel.run([*work.outputs], [*work.inputs])

    def _halves(self, work: Work, need: int) -> list[Work] | None:
        """Along the dimension whose halves are the longest runs of memory, of those that help."""
        if work.op.family is Family.RANDOM:  # Each half would draw the same numbers.
            return None
        shape, shapes = work.outputs[0].shape, [_spec(x).shape for x in work.inputs]
        labels = axes.labels(work.op, shapes, shape, work.attrs)
        dims = {dim for own in labels for dim in own if dim is not None and shape[dim] > 1}
        for dim in sorted(dims, key=lambda dim: -abs(work.outputs[0].strides[dim])):
            middle = (shape[dim] + 1) // 2
            halves = [_part(work, labels, dim, s) for s in (slice(middle), slice(middle, None))]
            if estimator(work.op)(self.backend, halves[0]) <= WORTHWHILE * need:
                return halves
        return None


# Does the work in parts of its own choosing, and says whether it has. It is told whether it must.
InParts: TypeAlias = Callable[[Tiler, Work, bool], bool]

IN_PARTS: dict[Op, InParts] = {}


def in_parts(*ops: Op) -> Callable[[InParts], InParts]:
    def register(function: InParts) -> InParts:
        IN_PARTS.update(dict.fromkeys(ops, function))
        return function

    return register


def _spec(x: Array | Number) -> Spec:
    return Spec.of(np.asarray(x).dtype) if isinstance(x, Number) else Spec(x.shape, x.dtype)


def _part(work: Work, labels: list[axes.Labels], dim: int, span: slice) -> Work:
    def cut(x: Array, along: int) -> Array:
        return x[(*[slice(None)] * along, span)]

    def alongside(x: Array | Number, own: axes.Labels) -> Array | Number:
        if isinstance(x, Number) or dim not in own or x.shape[own.index(dim)] != length:
            return x
        return cut(x, own.index(dim))

    length = work.outputs[0].shape[dim]
    inputs = [alongside(x, own) for x, own in zip(work.inputs, labels, strict=True)]
    outputs, attrs = [cut(out, dim) for out in work.outputs], work.attrs
    if "shape" in attrs:
        attrs = {**attrs, "shape": resized(attrs["shape"], dim, outputs[0].shape[dim])}
    return Work(work.op, outputs, inputs, attrs)
