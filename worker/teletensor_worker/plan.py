"""Checks a call's signature against the op table, once, and keeps what is needed to run it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from teletensor_protocol import codec
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import TABLE, UNKNOWN, Family, Spec
from teletensor_protocol.schema import refuse
from teletensor_worker import ops
from teletensor_worker.backend import Array, Backend, Buffer
from teletensor_worker.errors import InvalidError

_CACHED_PLANS = 4096
_MAX_CACHED_BYTES = 1024


class View(NamedTuple):
    """A layout that is known to be well formed."""

    needs: int  # The least size of its storage.
    over: Callable[[Buffer], Array]
    clashes: bool = False  # Must be copied first if its storage is the target's.


class Plan(NamedTuple):
    op: str
    inputs: tuple[View | DType, ...]
    target: View | None
    outputs: tuple[Spec, ...]
    fresh: tuple[View, ...] | None  # The outputs, unless their size depends on the data.
    kernel: ops.Kernel


class Planner:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._cached = functools.lru_cache(_CACHED_PLANS)(self._make)

    def plan(self, signature: bytes) -> Plan:
        try:
            return (self._cached if len(signature) <= _MAX_CACHED_BYTES else self._make)(signature)
        except (ValueError, TypeError, IndexError) as error:
            raise InvalidError(str(error)) from None

    def view(self, layout: Layout) -> View:
        try:
            return View(layout.check(), self.backend.viewer(layout))
        except ValueError as error:
            raise InvalidError(str(error)) from None

    def fresh_views(self, outputs: tuple[Spec, ...], unknown: int = 0) -> tuple[View, ...]:
        return tuple(self.view(spec.layout(unknown)) for spec in outputs)

    def _make(self, encoded: bytes) -> Plan:
        name, layouts, target, raw_attrs = codec.decode_signature(encoded)
        op = TABLE.get(name) or refuse(name, "the name of an op")
        attrs = op.parse_attrs(raw_attrs)
        target_view = None if target is None else self.view(target)
        inputs: list[View | DType] = []
        for position, layout in enumerate(layouts):
            if not isinstance(layout, Layout):
                inputs.append(layout)
                continue
            view = self.view(layout)
            # An op may read the very view that it writes: as any operand if it goes element by
            # element, else as its first. Any other overlap acts as if the input were copied first.
            harmless = layout == target and (position == 0 or op.family is Family.ELEMENTWISE)
            clashes = target is not None and layout.may_overlap(target) and not harmless
            inputs.append(view._replace(clashes=clashes))
        specs = tuple(map(Spec.of, layouts))
        outputs = op.infer(specs, attrs)
        if target is not None:
            op.check_target(outputs, target)
        known = not any(UNKNOWN in spec.shape for spec in outputs)
        fresh = self.fresh_views(outputs) if known else None
        kernel = ops.prepare(op, self.backend, specs, attrs)
        return Plan(op.name, tuple(inputs), target_view, outputs, fresh, kernel)
