"""Checks a call's signature against the op table, once, and keeps what is needed to run it."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from teletensor_protocol import codec, dtypes, limits
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import TABLE, UNKNOWN, Attrs, Family, Op, Spec
from teletensor_protocol.ops.indexing import index_put, indexed_shape, nonzero
from teletensor_protocol.schema import refuse
from teletensor_worker import ops
from teletensor_worker.backends.base import Array, Backend, Buffer
from teletensor_worker.errors import InvalidError, NoRoomError
from teletensor_worker.ops.tiling import Tiler

T = TypeVar("T")

_CACHED_PLANS = 4096
_CACHED_LONG_PLANS = 16
CACHED_VIEWS = 512  # They are quick to make, and their sizes often come from the data.
_SHORT_BYTES = 1024
_LONG_BYTES = 64 * limits.MAX_OPERANDS
_VAST = 1024
_HEAVY_ELEMENTS = 1 << 20  # With fewer, an op's scratch memory is too small to matter.


class View(NamedTuple):
    """A layout that is known to be well formed."""

    needs: int  # The least size of its storage.
    over: Callable[[Buffer], Array]
    start: int  # The bytes before its first element.
    clashes: bool = False  # Must be copied first if its storage is the target's.


class Plan(NamedTuple):
    op: str
    inputs: tuple[View | DType, ...]
    target: View | None
    outputs: tuple[Spec, ...]
    fresh: tuple[View, ...] | None  # The outputs, unless their size depends on the data.
    kernel: ops.Kernel
    like_target: tuple[int, ...]  # The inputs that may be the very view that is written.
    heavy: bool  # May want much scratch memory.
    row: Op
    attrs: Attrs

    def clashing(self, operands: Sequence[object], target: object) -> list[int]:
        """The positions of the inputs that overlap the target, given the storages' ids."""
        pairs = enumerate(zip(self.inputs, operands, strict=True))
        return [at for at, (x, own) in pairs if type(x) is View and x.clashes and own == target]


def by_signature(make: Callable[[bytes], T]) -> Callable[[bytes], T]:
    """Caches `make`. Long signatures, as of a `cat` of many parts, take much room, so few stay."""
    short, long = (functools.lru_cache(most)(make) for most in (_CACHED_PLANS, _CACHED_LONG_PLANS))

    def find(signature: bytes) -> T:
        if len(signature) <= _SHORT_BYTES:
            return short(signature)
        return long(signature) if len(signature) <= _LONG_BYTES else make(signature)

    return find


def _may_outgrow(op: Op, specs: Sequence[Spec], known: bool) -> bool:
    """Whether the work may be far larger than any operand or any result that we know of."""
    if op is index_put:  # It visits the product of its indices with the other dimensions.
        x, _, *indices = specs
        return math.prod(math.prod(spec.shape) for spec in (x, *indices)) >= _HEAVY_ELEMENTS
    return not known and op is not nonzero


def _visits(op: Op, specs: Sequence[Spec], attrs: Attrs) -> list[Spec]:
    """What `index_put` goes through, as an operand, if that is out of all proportion to its own."""
    if op is not index_put:
        return []
    x, _, *indices = specs
    shape = indexed_shape(x.shape, [index.shape for index in indices], attrs["dim"])
    is_vast = math.prod(shape) > _VAST * sum(math.prod(spec.shape) for spec in specs)
    return [Spec(shape, dtypes.complex128)] if is_vast else []  # For a place and a value.


def too_large(nbytes: int, backend: Backend) -> NoRoomError:
    return NoRoomError(
        f"an operand would take {nbytes} bytes if it repeated no element, and the "
        f"{backend.hardware} has {backend.total_memory}; work on it in parts"
    )


def _shift(encoded: bytes, shifts: tuple[int, ...]) -> bytes:
    signature = codec.decode_signature(encoded)
    kinds = []
    for kind, shift in zip((*signature.inputs, signature.target), shifts, strict=True):
        if shift < 0 or shift % limits.SHIFT_STEP:
            raise ValueError(f"{shift} is not a multiple of {limits.SHIFT_STEP}, or is negative")
        if isinstance(kind, Layout):
            kind = kind._replace(offset=kind.offset + shift // kind.dtype.itemsize)
        kinds.append(kind)
    return codec.pack((signature.op, kinds[:-1], kinds[-1], signature.attrs))


class Planner:
    def __init__(self, backend: Backend) -> None:
        if backend.gpu is not None:
            ops.register_all()
        self.backend = backend
        self.tiler = Tiler(backend)
        self._cached = by_signature(self._make)
        self._cached_shift = functools.lru_cache(_CACHED_PLANS)(_shift)
        self.chunk_view = functools.lru_cache(_CACHED_PLANS)(self._chunk_view)
        self.sized_views = functools.lru_cache(CACHED_VIEWS)(self._fresh_views)
        # The most bytes in a chunk between workers.
        self.transfer_bytes = max(backend.passage.slot_bytes, limits.MAX_PAYLOAD_BYTES)

    def plan(self, signature: bytes) -> Plan:
        try:
            return self._cached(signature)
        except (ValueError, TypeError, IndexError) as error:
            raise InvalidError(str(error)) from None

    def shift(self, signature: bytes, shifts: tuple[int, ...]) -> bytes:
        """The signature that a ShiftedCall stands for."""
        is_short = len(shifts) <= len(signature) <= _SHORT_BYTES
        try:
            return (self._cached_shift if is_short else _shift)(signature, shifts)
        except (ValueError, OverflowError, KeyError) as error:
            raise InvalidError(f"the shifts do not fit the signature: {error}") from None

    def name_op(self, signature: bytes) -> str:
        """For the message of a call that has failed, whose signature may be the cause."""
        with contextlib.suppress(ValueError):
            if (name := codec.decode_signature(signature).op) in TABLE:
                return name
        return "call"

    def view(self, layout: Layout) -> View:
        try:
            return View(layout.check(), self.backend.viewer(layout), layout.start)
        except ValueError as error:
            raise InvalidError(str(error)) from None

    def _chunk_view(self, layout: Layout, most: int = limits.MAX_PAYLOAD_BYTES) -> View:
        view = self.view(layout)
        if layout.nbytes > most:
            raise InvalidError(f"a chunk has at most {most} bytes")
        return view

    def _fresh_views(self, outputs: tuple[Spec, ...], unknown: int = 0) -> tuple[View, ...]:
        return tuple(self.view(spec.layout(unknown)) for spec in outputs)

    def _make(self, encoded: bytes) -> Plan:
        name, layouts, target, raw_attrs = codec.decode_signature(encoded)
        op = TABLE.get(name) or refuse(name, "the name of an op")
        attrs = op.parse_attrs(raw_attrs)
        target_view = None if target is None else self.view(target)
        inputs: list[View | DType] = []
        same: list[int] = []
        for position, layout in enumerate(layouts):
            if not isinstance(layout, Layout):
                inputs.append(layout)
                continue
            view = self.view(layout)
            # An op may read the very view that it writes: as any operand if it goes element by
            # element, else as its first. Any other overlap acts as if the input were copied first.
            harmless = layout == target and (position == 0 or op.family is Family.ELEMENTWISE)
            same += [position] * harmless
            clashes = target is not None and layout.may_overlap(target) and not harmless
            inputs.append(view._replace(clashes=clashes))
        specs = tuple(map(Spec.of, layouts))
        outputs = op.infer(specs, attrs)
        if target is not None:
            op.check_target(outputs, target)
        known = not any(UNKNOWN in spec.shape for spec in outputs)
        fresh = self._fresh_views(outputs) if known else None
        # Sizes of 0 are left out, since loops and scratch may still follow the other dimensions.
        extent = max(math.prod(filter(None, spec.shape)) for spec in (*specs, *outputs))
        large = extent >= _HEAVY_ELEMENTS
        if is_idle := large and all(0 in spec.shape for spec in outputs) and known:
            kernel = ops.Kernel(lambda outputs, inputs: None)
        else:
            written = [spec.layout() for spec in outputs] if target is None else [target]
            kernel = self._kernel(op, written if known else None, layouts, attrs)
        if heavy := large or _may_outgrow(op, specs, known):
            ops.register_all()  # The tiler needs every way to work in parts.
        if heavy and kernel.launch is None and not is_idle and self._fits(specs):
            kernel = self.tiler.bound(op, attrs, kernel)
        return Plan(
            op.name, tuple(inputs), target_view, outputs, fresh, kernel, (*same,), heavy, op, attrs
        )

    def _fits(self, specs: Sequence[Spec]) -> bool:
        """Strides of 0 make an operand of any size for free, and one op holds up all clients."""
        return all(spec.layout().nbytes <= self.backend.total_memory for spec in specs)

    def _kernel(
        self, op: Op, outputs: list[Layout] | None, inputs: Sequence[Layout | DType], attrs: Attrs
    ) -> ops.Kernel:
        specs = tuple(map(Spec.of, inputs))
        work = [*specs, *_visits(op, specs, attrs)]
        nbytes = max((spec.layout().nbytes for spec in work), default=0)
        if self._fits(work):
            kernel = outputs and ops.prepare_launch(op, self.backend, outputs, inputs, attrs)
            return kernel or ops.prepare(op, self.backend, specs, attrs)

        def refuse_to_run(outputs: object, inputs: object) -> None:
            raise too_large(nbytes, self.backend)

        return ops.Kernel(refuse_to_run)
