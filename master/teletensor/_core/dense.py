"""An ordinary tensor: a view of one storage on one worker."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn, cast

import numpy as np

from teletensor._base import sites, striding
from teletensor._base.errors import ProtocolError
from teletensor._client import borrowed, recording, transfers
from teletensor._client.session import Pending, Session, Storage
from teletensor._client.view import StorageView
from teletensor._core.backing import Backing, Operand
from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.blocks import blocks
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape
from teletensor_protocol.ops import UNKNOWN, Attrs, Op, Spec, creation

if TYPE_CHECKING:
    from teletensor._core.device import Device

# An op on so few elements takes less time than a message of its own would, so it waits for company.
_BATCHED_ELEMENTS = 1 << 14
_RELAY_BYTES = 32 << 20


class Dense(StorageView, Backing):
    __slots__ = ()
    priority = 0
    device: Device

    def run(
        self, op: Op, operands: Sequence[Operand], attrs: Attrs, target: Backing | None
    ) -> list[Backing]:
        assert target is None or isinstance(target, Dense)
        return run(self.device, op, operands, attrs, target)

    def read(self) -> HostArray:
        if recording.active:
            recording.meet((self,))
        small = self.layout.nbytes <= transfers.SMALL_BYTES
        return transfers.read_small(self) if small else super().read()

    def destinations(self, array: HostArray) -> list[tuple[Dense, HostArray]]:
        return [(self, array)]

    def permute(self, dims: Shape) -> Dense:
        return Dense(self.device, self.storage, striding.permute(self.layout, dims))

    def expand(self, shape: Shape) -> Dense:
        return Dense(self.device, self.storage, striding.expand(self.layout, shape))

    def view(self, shape: Shape) -> Dense | None:
        layout = striding.view(self.layout, shape)
        return None if layout is None else Dense(self.device, self.storage, layout)

    def restride(self, layout: Layout) -> Dense:
        if (needs := layout.check()) > self.storage.nbytes:
            raise ValueError(f"the view needs {needs} bytes of a storage of {self.storage.nbytes}")
        return Dense(self.device, self.storage, layout)

    def resize(self, shape: Shape, strides: Shape | None) -> Dense:
        layout = striding.resize(self.layout, shape, strides)
        storage, needs = self.storage, layout.check()
        if needs > storage.capacity:
            capacity = self.device._ask_count(storage.session, m.Resize(storage.id, needs))
            storage.capacity = max(storage.capacity, capacity)
        storage.nbytes = max(storage.nbytes, needs)
        return Dense(self.device, storage, layout)


class _Plan(NamedTuple):
    signature: bytes
    outputs: tuple[Spec, ...]
    fresh: tuple[tuple[Layout, int], ...] | None  # With their bytes, unless the data decides.
    batched: bool
    shifts: tuple[int, ...] = ()  # If the signature is that of a ShiftedCall.


@functools.lru_cache(maxsize=1024)
def _fresh(outputs: tuple[Spec, ...], unknown: int = 0) -> tuple[tuple[Layout, int], ...]:
    layouts = [spec.layout(unknown) for spec in outputs]
    return tuple((layout, layout.nbytes) for layout in layouts)


def _shift_back(kind: Layout | DType | None) -> tuple[Layout | DType | None, int]:
    """The view moved towards the start of its storage, and by how many bytes."""
    if type(kind) is not Layout or not kind.offset:
        return kind, 0
    dtype, offset, shape, strides = kind
    start = kind.span()[0] if 0 in shape or min(strides, default=0) < 0 else offset * dtype.itemsize
    shift = start - start % limits.SHIFT_STEP
    return Layout(dtype, offset - shift // dtype.itemsize, shape, strides), shift


@functools.lru_cache(maxsize=4096)
def _plan(
    op: Op,
    inputs: tuple[Layout | DType, ...],
    target: Layout | None,
    attrs: tuple[tuple[str, object], ...],
    may_shift: bool = False,
) -> _Plan:
    if may_shift:
        layouts, shifts = zip(*map(_shift_back, (*inputs, target)), strict=True)
        plan = _plan(op, layouts[:-1], layouts[-1], attrs)
        if not any(shifts) or plan.fresh is not None:
            return _Plan(*plan[:-1], shifts) if any(shifts) else plan
    specs = [Spec.of(each) for each in inputs]
    outputs = op.infer(specs, dict(attrs))
    if target is not None:
        op.check_target(outputs, target)
    signature = codec.pack(m.Signature(op.name, inputs, target, dict(attrs)))
    known = not any(UNKNOWN in spec.shape for spec in outputs)
    small = all(math.prod(spec.shape) <= _BATCHED_ELEMENTS for spec in (*specs, *outputs))
    return _Plan(signature, outputs, _fresh(outputs) if known else None, small)


def run(
    device: Device,
    op: Op,
    operands: Sequence[Operand],
    attrs: Attrs,
    target: Dense | None,
    waits: list[Callable[[], list[Backing]]] | None = None,
    site: int = 0,
) -> list[Backing]:
    """Checks a call and sends it. If a size depends on the data it waits, or adds to `waits`."""
    if recording.active and (recorder := recording.meet((target, *operands))):
        attrs = recorder.settle(attrs)
        if (recorded := recorder.call(device, op, operands, attrs, target)) is not None:
            return recorded
    kinds: list[Layout | DType] = []
    values: list[int | bytes] = []
    first = target
    for operand in operands:
        if type(operand) is Dense:
            kinds.append(operand.layout)
            values.append(operand.storage.id)
            if first is None:
                first = operand
            elif operand.storage.session is not first.storage.session:
                _refuse_pair(first, operand)
        else:
            assert isinstance(operand, np.generic)
            kinds.append(operand.dtype)
            values.append(operand.data.tobytes())
    session = None if first is None else first.storage.session
    return issue(device, session, op, kinds, values, attrs, target, waits, site)


def issue(
    device: Device,
    session: Session | None,
    op: Op,
    kinds: list[Layout | DType],
    values: list[int | bytes],
    attrs: Attrs,
    target: Dense | None,
    waits: list[Callable[[], list[Backing]]] | None = None,
    site: int = 0,
) -> list[Backing]:
    """`run`, given the operands as the wire has them, and their session if any is a tensor."""
    link = device._link
    signature, outputs, fresh, batched, shifts = _plan(
        op,
        tuple(kinds),
        target and target.layout,
        tuple(attrs.items()) if attrs else (),
        m.ShiftedCall not in link.channel.lacks,
    )
    if session is None:
        session = link.live_session()
    if op.name not in link.channel.ops:
        raise ProtocolError(f"the worker at {device.address} has no {op.name}; upgrade it")
    site = site or sites.current()
    results: list[Backing] = []
    if target is not None:
        borrowed.check_writable(target.storage)
        numbers = [target.storage.id]
    elif fresh is not None:
        numbers = []
        for layout, nbytes in fresh:
            storage = Storage(session, nbytes)
            numbers.append(storage.id)
            results.append(Dense(device, storage, layout))
        if session.has_followers and session.has_follower(values):
            session.mark_followers(numbers)
    else:
        storages = [Storage(session) for _ in outputs]
        ids = tuple([storage.id for storage in storages])
        if session.has_follower(values):
            session.mark_followers(ids)
        pending = device._send(session, m.Call(signature, tuple(values), ids, site))
        finish = functools.partial(_finish, device, storages, outputs, pending)
        if waits is not None:
            waits.append(finish)
            return []
        link.round_trips += 1
        return finish()
    call: m.Request
    if shifts:
        call = tuple.__new__(m.ShiftedCall, (signature, values, numbers, site, shifts))
    else:
        call = tuple.__new__(m.Call, (signature, values, numbers, site))
    if not link.try_submit(session, call, None, None, batched):
        link.submit(session, call, batched=batched)
    return results


def _refuse_pair(first: Dense, second: Dense) -> NoReturn:
    first.storage.session.raise_if_lost()
    second.storage.session.raise_if_lost()
    raise ValueError(
        f"the operands are on different devices, {first.device} and {second.device}, "
        "or on different clusters; move one with .to(device)"
    )


def _finish(
    device: Device, storages: list[Storage], outputs: tuple[Spec, ...], pending: Pending
) -> list[Backing]:
    count = device._count(device._receive(storages[0].session, pending, m.Scalar)[0])
    results: list[Backing] = []
    for storage, (layout, nbytes) in zip(storages, _fresh(outputs, count), strict=True):
        storage.nbytes = storage.capacity = nbytes
        results.append(Dense(device, storage, layout))
    return results


def run_together(op: Op, calls: Sequence[Sequence[Backing]], attrs: Attrs) -> list[list[Backing]]:
    """Makes several calls of an op whose size depends on the data, and waits once for them all."""
    waits: list[Callable[[], list[Backing]]] = []
    devices = [cast(Dense, operands[0]).device for operands in calls]
    site = sites.current(1)
    for device, operands in zip(devices, calls, strict=True):
        run(device, op, operands, attrs, None, waits, site)
    devices[0]._link.round_trips += 1
    return transfers.wait_for_all(waits)


def blank(device: Device, shape: Shape, dtype: DType, site: int = 0) -> Dense:
    attrs = {"shape": shape, "dtype": dtype}
    return cast(Dense, run(device, creation.zeros, (), attrs, None, None, site)[0])


def upload(parts: Sequence[tuple[Device, HostArray]], dtype: DType) -> list[Dense]:
    """To all of the devices at once, and into new storages: if cut short, it has no effect."""
    if recording.active and (recorder := recording.current()):
        return recorder.upload(lambda: upload(parts, dtype))
    pairs = [(blank(device, data.shape, dtype), data) for device, data in parts]
    transfers.write(pairs)
    return [tensor for tensor, _ in pairs]


def relay(device: Device, source: Backing) -> Dense:
    """Copies between workers by way of the master, a part at a time."""
    dtype, _, shape, _ = source.layout
    tensor = blank(device, shape, dtype)
    for key in blocks(shape, _RELAY_BYTES // dtype.itemsize):
        transfers.write([(tensor.index(key), source.index(key).read())])
    return tensor
