"""Takes the ops of one thread in place of the workers.

The tensors that it returns have storages with real ids, which nothing has filled yet. So a function
that reads one can go on: what was recorded is sent first, and the rest runs plainly.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from teletensor._base import sites
from teletensor._base.symbolic import Symbol, Tape, settled
from teletensor._client import borrowed, recording
from teletensor._client.session import Storage
from teletensor._client.view import StorageView
from teletensor._core.backing import Backing
from teletensor._core.dense import Dense
from teletensor._core.tracing.events import Called, Copied, Event, Slot
from teletensor_protocol import codec
from teletensor_protocol import messages as m
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages.programs import RunProgram
from teletensor_protocol.ops import UNKNOWN, Attrs, Op, Spec, elementwise
from teletensor_protocol.schema import tag

if TYPE_CHECKING:
    from teletensor._core.device import Device

WRITES_IN_PLACE = "it writes in place as it is"

_SMALL_ELEMENTS = 1 << 14
_READS = "it reads a tensor's values"
_REASONS = {m.Read: _READS, m.SharedRead: _READS, m.Resize: "it grows a storage"}


class Break(NamedTuple):
    """Why a function cannot be a program."""

    reason: str
    site: int = 0

    def __str__(self) -> str:
        return self.reason + sites.describe(self.site)


class Options(NamedTuple):
    keeps_uploads: bool = True  # On the worker, for as long as the trace. Else an upload breaks.
    has_own_lines: bool = False  # An error names the line of its step, not that of the run.
    is_rehearsal: bool = False  # It changes no tensor, draws no seed, and ends at a break.
    is_for_out: bool = False  # A function that begins by writing in place needs no program.


def _shared_with_real(name: str) -> Any:
    return property(
        lambda self: getattr(self.real, name), lambda self, value: setattr(self.real, name, value)
    )


class Alias(Storage):
    """An argument's storage, told apart from the same one reached by any other road."""

    __slots__ = ("real",)
    nbytes = _shared_with_real("nbytes")
    capacity = _shared_with_real("capacity")

    def __init__(self, storage: Storage) -> None:
        self.real, self.session, self.id = real(storage), storage.session, storage.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Storage) and real(other) is self.real

    def __hash__(self) -> int:
        return hash(self.real)


def real(storage: Storage) -> Storage:
    return storage.real if type(storage) is Alias else storage


class _Checked(NamedTuple):
    signature: bytes
    outputs: tuple[Layout, ...] | None  # None if the data decides.
    is_small: bool


@functools.lru_cache(maxsize=4096)
def _check(
    op: Op,
    inputs: tuple[Layout | DType, ...],
    target: Layout | None,
    attrs: tuple[tuple[str, Any], ...],
) -> _Checked:
    specs = [Spec.of(each) for each in inputs]
    outputs = op.infer(specs, dict(attrs))
    if target is not None:
        op.check_target(outputs, target)
    known = not any(UNKNOWN in spec.shape for spec in outputs)
    return _Checked(
        codec.pack(m.Signature(op.name, inputs, target, dict(attrs))),
        tuple(spec.layout() for spec in outputs) if known else None,
        all(math.prod(spec.shape) <= _SMALL_ELEMENTS for spec in (*specs, *outputs)),
    )


class Recorder:
    def __init__(self, send: Callable[[Recorder], None], options: Options) -> None:
        """`send` has the workers do what was recorded."""
        self.tape = Tape()
        self.tape.draws_seeds = not options.is_rehearsal
        self.slots: list[Slot] = []
        self.events: list[Event] = []
        self.arguments: list[Dense] = []  # They have the first slots.
        self.captured: dict[int, Storage] = {}
        self.written: set[int] = set()
        self.assumed: dict[tuple[Callable[..., bool], tuple[Any, ...]], bool] = {}
        self.broken: Break | None = None
        self.is_sent = False  # It broke, and has nothing left for the workers.
        self._send = send
        self._options = options
        self._lock = threading.RLock()  # Since other threads may interrupt.
        self._numbers: dict[int, int] = {}  # By the `id` of a storage.
        self._storages: list[weakref.ref[Storage]] = []
        self._made: list[int] = []

    def argument(self, data: Dense) -> Dense:
        """What the function is to get in its place."""
        alias = Alias(data.storage)
        self._add(alias, Slot(data.device, alias.session, *data.layout.span()))
        self.arguments.append(Dense(data.device, alias.real, data.layout))
        return Dense(data.device, alias, data.layout)

    def alive(self) -> dict[int, Storage]:
        """The storages that were made, and that something still refers to."""
        return {slot: storage for slot in self._made if (storage := self._storages[slot]())}

    def interrupt(self, reason: str) -> None:
        """Sends what was recorded, and records no more."""
        with self._lock:
            if self.broken is None:
                self.broken = Break(reason, sites.current(1))
                self.tape.is_open = False
                with recording.using(None):
                    self._send(self)
                self.is_sent = True

    def notice_stranger(self, operands: Iterable[object]) -> None:
        """Another thread is about to use these, and we will not hear what it makes of them."""
        for operand in operands:
            number = self._number(operand.storage) if isinstance(operand, StorageView) else None
            if number is not None and (number not in self.captured or number in self.written):
                self.interrupt("another thread uses its tensors")

    def notice(self, request: m.Request) -> None:
        self.interrupt(_REASONS.get(type(request)) or f"it makes a {tag(type(request))} request")

    def settle(self, attrs: Attrs) -> Attrs:
        return {
            name: tuple(map(settled, value)) if type(value) is tuple else settled(value)
            for name, value in attrs.items()
        }

    def call(
        self, device: Device, op: Op, operands: Sequence[Any], attrs: Attrs, target: Dense | None
    ) -> list[Backing] | None:
        """None if it is to run plainly, or to be refused."""
        with self._lock:
            return self._call(device, op, operands, attrs, target)

    def _call(
        self, device: Device, op: Op, operands: Sequence[Any], attrs: Attrs, target: Dense | None
    ) -> list[Backing] | None:
        tensors = [each for each in (target, *operands) if type(each) is Dense]
        session = tensors[0].storage.session if tensors else device._link.live_session()
        if self.broken or any(each.storage.session is not session for each in tensors):
            return None
        if not device._has(RunProgram) or op.name not in device._link.channel.ops:
            self.interrupt(f"the worker at {device.address} is too old to run it as a program")
            return None
        if self._options.is_for_out and target is not None and not self.events:
            self.interrupt(WRITES_IN_PLACE)
            return None
        session.raise_if_lost()
        kinds: list[Layout | DType] = []
        inputs: list[int | bytes | Symbol] = []
        for operand in operands:
            if type(operand) is Dense:
                slot, layout = self.locate(operand)
                kinds.append(layout)
                inputs.append(slot)
            else:
                symbol = getattr(operand, "symbol", None)
                kinds.append(operand.dtype)
                is_ours = symbol is not None and symbol.tape is self.tape
                inputs.append(cast(Symbol, symbol) if is_ours else operand.data.tobytes())
        written, place = (None, None) if target is None else self.locate(target)
        signature, layouts, is_small = _check(op, tuple(kinds), place, tuple(attrs.items()))
        if layouts is None:
            self.interrupt(f"the size of the result of {op.name} depends on the data")
        if layouts is None or self.broken:
            return None
        results: list[Backing] = []
        first = len(self.slots)
        if target is not None and written is not None:
            borrowed.check_writable(real(target.storage))
            self.written.add(written)
        else:
            for layout in layouts:
                storage = Storage(session, layout.nbytes)
                self._made.append(self._add(storage, Slot(device, session, 0, storage.nbytes)))
                results.append(Dense(device, storage, layout))
        outputs = tuple(range(first, len(self.slots)))
        site = sites.current() if self._options.has_own_lines else 0
        self.events.append(
            Called(session, signature, tuple(inputs), written, outputs, site, is_small)
        )
        return results

    def copy(self, place: StorageView, tensor: StorageView, way: m.Source) -> bool:
        """Returns whether the copy between workers was recorded."""
        if not self.broken:
            event = Copied(*self.locate(place), *self.locate(tensor), way)
            if not self.broken:
                self.events.append(event)
                self.written.add(event.target)
        return not self.broken

    def upload(self, send: Callable[[], list[Dense]]) -> list[Dense]:
        """The data is sent once and kept. Each run gets a copy, which it may change or return."""
        if not self._options.keeps_uploads:
            self.interrupt("it uploads data")
        with recording.using(None):
            kept = send()
        copies = []
        for data in kept:
            attrs = {"shape": data.layout.shape, "dtype": data.layout.dtype}
            made = self.call(data.device, elementwise.copy, [data], attrs, None)
            copies.append(cast(Dense, made[0]) if made else data)
        return copies

    def locate(self, view: StorageView) -> tuple[int, Layout]:
        """Its slot, and how it lies there."""
        storage, layout = view.storage, view.layout
        number = self._number(storage)
        if number is None:
            device = cast("Device", view.device)
            number = self._add(storage, Slot(device, storage.session, 0, storage.nbytes))
            self.captured[number] = storage
        if number >= len(self.arguments):
            if storage.nbytes > self.slots[number].stop:
                self.interrupt(_REASONS[m.Resize])
            return number, layout
        slot, (start, stop) = self.slots[number], layout.span()
        is_wider = layout.dtype.itemsize > self.arguments[number].layout.dtype.itemsize
        if is_wider or (start < stop and not slot.start <= start < stop <= slot.stop):
            self.interrupt("a view reaches outside an argument, or has wider elements")
        return number, slot.own(layout)

    def notice_offset(self, data: Backing) -> None:
        """An argument's offset differs from call to call, so nothing may depend on it."""
        if any(type(getattr(part, "storage", None)) is Alias for part in data.parts):
            self.interrupt("it depends on where an argument lies in its storage")

    def _number(self, storage: Storage) -> int | None:
        number = self._numbers.get(id(storage))
        return number if number is not None and self._storages[number]() is storage else None

    def _add(self, storage: Storage, slot: Slot) -> int:
        self._storages.append(weakref.ref(storage))
        self.slots.append(slot)
        number = self._numbers[id(storage)] = len(self.slots) - 1
        return number
