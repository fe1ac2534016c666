"""Runs one client's commands. Nothing here knows of connections."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, HostArray
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import programs
from teletensor_protocol.schema import MalformedError
from teletensor_worker.backends.aside import undivided
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.passage import Slot
from teletensor_worker.errors import InvalidError, RefusedError, SpoiledError, new_failure
from teletensor_worker.executor.plan import Plan, Planner, View
from teletensor_worker.executor.programs import Compiler, Programs
from teletensor_worker.executor.service import Service
from teletensor_worker.ops.needs import Work
from teletensor_worker.ops.overlap import run_overlapping
from teletensor_worker.runtime import headroom
from teletensor_worker.runtime.memory import Storage
from teletensor_worker.runtime.storages import Storages

log = logging.getLogger(__name__)

_MAX_UNREPORTED = 1024


class Outcome(NamedTuple):
    result: m.Result
    payload: Frame = b""


DONE = Outcome(m.Done())
PAUSED = Outcome(m.Done())  # The command is to be run again, and will go on from where it is.


# What comes with a command. A take's may be a failure, and an offer's or a take's a slot.
Payload: TypeAlias = Frame | m.Failure | Slot
Operands: TypeAlias = tuple[int | bytes, ...]


@functools.lru_cache(maxsize=1024)
def as_number(dtype: DType, bits: int | bytes) -> Number:
    if not isinstance(bits, bytes):
        raise InvalidError("a scalar needs its bits")
    number: Number = codec.decode_array(bits, dtype, ()).item()
    return number


class Workspace:
    def __init__(
        self,
        planner: Planner,
        compiler: Compiler,
        storages: Storages,
        services: Sequence[Service],
        shared: memoryview | None,
    ) -> None:
        self.storages = storages
        self.programs = Programs(compiler, storages, self._failure)
        self.caller = 0  # The client's thread that sent the latest command.
        self._planner = planner
        self._backend = planner.backend
        self._allocator = storages.allocator
        self._services = services
        self._shared = shared
        self._unreported: dict[int, m.Failure] = {}  # By origin, oldest first.

    def close(self) -> None:
        self.programs.close()
        for service in self._services:
            service.close()
        self.storages.close()

    def run(self, command: m.Command, payload: Payload) -> Outcome:
        """Runs a command. Raises only DeviceLostError."""
        outcome = self._run(command, payload)
        if self.storages.pinned and outcome is not PAUSED:
            self.storages.unpin()
        return outcome

    def _run(self, command: m.Command, payload: Payload) -> Outcome:
        for number in command.freed:
            self.storages.free(number)
            if number in self.programs.by_id:
                self.programs.drop(number)
        request = command.request
        try:
            if type(request) is m.Call or type(request) is m.ShiftedCall:
                return self._call(command, request)
            if type(request) is programs.RunProgram or isinstance(request, programs.Request):
                result = self.programs.serve(command)
                return PAUSED if result is None else Outcome(result)
            return self._serve(command, payload)
        except Exception as error:
            self.storages.doubts.settle()  # So that failures are reported in order.
            failure = self._failure(command, type(request).__name__.lower(), error)
            for number in self._written(request):
                if number in self.storages.by_id:
                    self.storages.spoil(number, failure, intact=False)
            return Outcome(failure)

    def synchronize(self) -> Outcome:
        """Waits for the device. The outcome is the oldest failure that is not yet dismissed."""
        self._backend.synchronize()
        self.storages.doubts.settle()
        for failure in self._unreported.values():
            return Outcome(failure)
        return DONE

    def dismiss(self, origin: int) -> None:
        self._unreported.pop(origin, None)
        self.storages.dismiss(origin)

    def copy_shared(self, request: m.Request) -> bytes:
        """The payload for a write from shared memory, if it is to run after that is reused."""
        if type(request) is not m.SharedWrite or self._shared is None:
            return b""
        return bytes(self._shared[request.offset : request.offset + request.layout.nbytes])

    def _written(self, request: m.Request) -> tuple[int, ...]:
        if isinstance(request, m.Write | m.SharedWrite | m.Take):
            return (request.storage,)
        if isinstance(request, m.TensorRequest | programs.Request):
            return ()
        return self._service(request).written(request)

    def _service(self, request: m.Request) -> Service:
        return next(each for each in self._services if isinstance(request, each.requests))

    def _serve(self, command: m.Command, payload: Payload) -> Outcome:
        storages = self.storages
        match command.request:
            case m.Read(number, layout) | m.Offer(number, layout):
                view = self._chunk_view(command.request, layout, payload)
                array = view.over(storages.usable(number, view.needs).buffer)
                if type(payload) is not Slot:
                    return Outcome(m.Data(layout.dtype), self._backend.snapshot(array))
                payload.passage.put(payload.number, array)
                return Outcome(m.Data(layout.dtype))
            case m.Write(number, layout) | m.Take(number, layout):
                view = self._chunk_view(command.request, layout, payload)
                array = view.over(storages.writable(number, view.needs).buffer)
                if isinstance(payload, m.Failure):
                    raise SpoiledError(self._adopt(command, payload))
                if isinstance(payload, Slot):
                    self._write(array, layout, payload)
                else:
                    self._write(
                        array, layout, codec.decode_array(payload, layout.dtype, layout.shape)
                    )
            case m.SharedRead(number, layout, offset):
                view, place = self._planner.view(layout), self._shared_part(offset, layout)
                array = view.over(storages.usable(number, view.needs).buffer)
                self._backend.download_into(array, place)
                return Outcome(m.Data(layout.dtype))
            case m.SharedWrite(number, layout, offset):
                view, place = self._planner.view(layout), self._shared_part(offset, layout)
                if payload and type(payload) is bytes:  # From `copy_shared`.
                    place = codec.decode_array(payload, layout.dtype, layout.shape)
                self._write(view.over(storages.writable(number, view.needs).buffer), layout, place)
            case m.Resize(number, nbytes):
                storage = storages.writable(number, 0)
                self._allocator.grow(storage, nbytes)
                return Outcome(m.Scalar.of(np.int64(storage.nbytes)))
            case m.Synchronize():
                return self.synchronize()
            case m.Dismiss(origin):
                self.dismiss(origin)
            case m.Caller(number):
                self.caller = number
            case m.Memory():
                return Outcome(m.Usage(self._allocator.worker.used, self._allocator.worker.limit))
            case m.OwnMemory(reset):
                budget = self._allocator.client
                usage = m.OwnUsage(budget.used, budget.peak)
                budget.peak = budget.used if reset else budget.peak
                return Outcome(usage)
            case m.Unknown(name):
                raise InvalidError(f"this worker has no request {name[:64]!r}; upgrade it")
            case m.Noop() | m.Call() | m.ShiftedCall():
                pass
            case other:
                with undivided():  # Clients share what services keep, such as the catalog.
                    return Outcome(self._service(other).serve(other))
        return DONE

    def _chunk_view(self, request: m.Request, layout: Layout, payload: Payload) -> View:
        if type(payload) is Slot:
            return self._planner.chunk_view(layout, payload.passage.slot_bytes)
        if type(request) is m.Offer or type(request) is m.Take:
            return self._planner.chunk_view(layout, self._planner.transfer_bytes)
        return self._planner.chunk_view(layout)

    def _write(self, array: Array, layout: Layout, data: HostArray | Slot) -> None:
        if layout.overlaps_itself():
            raise InvalidError("the view's elements overlap each other")
        if isinstance(data, Slot):
            data.passage.get(data.number, array)
        else:
            self._backend.upload(array, data)

    def _shared_part(self, offset: int, layout: Layout) -> HostArray:
        if self._shared is None or not 0 <= offset <= len(self._shared) - layout.nbytes:
            raise InvalidError("the chunk does not lie in shared memory")
        return np.ndarray(layout.shape, layout.dtype, self._shared, offset)

    def _call(self, command: m.Command, call: m.Call | m.ShiftedCall) -> Outcome:
        signature, operands, outputs = call[:3]
        cap = None
        started = False
        doubts, mask = self.storages.doubts, 0
        try:
            if type(call) is m.ShiftedCall:
                signature = self._planner.shift(signature, call.shifts)
            plan = self._planner.plan(signature)
            if len(operands) != len(plan.inputs) or len(outputs) != len(plan.outputs):
                raise InvalidError("the operands are not as many as the signature says")
            if plan.heavy and self._backend.gpu is None:
                cap = headroom.Cap(headroom.available(self._backend.total_memory))
            if doubts.open or plan.kernel.can_fail:
                mask = self._watch(command, plan, operands, outputs)
            if plan.target is None:
                outcome = self._create(plan, operands, outputs)
                for number in outputs if mask else ():
                    doubts.cast(self.storages.by_id[number], mask, is_new=True)
                return outcome
            target = self.storages.target(outputs[0], plan.target.needs)
            if mask:
                doubts.cast(target, mask, is_new=False)
            if plan.kernel.launch and (values := self._values(plan, operands, outputs[0])):
                started = True
                plan.kernel.launch(target.buffer.ptr + plan.target.start, *values)
                return DONE
            out = plan.target.over(target.buffer)
            inputs = self._inputs(plan, operands, outputs[0], out)
            started = True
            if clashing := plan.clashing(operands, outputs[0]):
                work = Work(plan.row, [out], inputs, plan.attrs)
                run_overlapping(self._planner.tiler, work, plan.kernel, clashing)
            else:
                plan.kernel.run([out], inputs)
            return DONE
        except Exception as error:
            return self.fail_call(command, error, started)
        finally:
            if mask:
                doubts.unwatch()
            if cap:
                cap.lift()

    def fail_call(self, command: m.Command, error: Exception, has_started: bool) -> Outcome:
        """`has_started` tells whether its kernel has had a chance to write in place."""
        assert isinstance(command.request, m.Call | m.ShiftedCall)
        signature, operands, outputs = command.request[:3]
        cause = self.earliest_cause(error, (*outputs, *operands))
        failure = self._failure(command, self._planner.name_op(signature), cause)
        intact = not has_started or isinstance(error, RefusedError)
        for number in outputs[: limits.MAX_OPERANDS]:
            self.storages.spoil(number, failure, intact=intact)
        return Outcome(failure)

    def _watch(self, command: m.Command, plan: Plan, operands: Operands, outputs: Operands) -> int:
        """A size must not come from spoiled data, and a write that tests no flag must wait."""
        kernel, find = plan.kernel, self.storages.by_id.get
        touched = [each for number in (*operands, *outputs) if (each := find(number))]  # type: ignore[arg-type]
        is_harmless = plan.target is None or kernel.guarded or not plan.target.needs
        waits = plan.fresh is None or not is_harmless
        blame = None
        if kernel.can_fail:
            blame = lambda error, step: self._failure(command, plan.op, error)  # noqa: E731
        return self.storages.doubts.watch(touched, blame, waits=waits)

    def earliest_cause(self, error: Exception, numbers: Operands) -> Exception:
        """An op that failed on the host should have been skipped, if an operand proves spoiled."""
        if self.storages.doubts.open:
            self.storages.doubts.settle()
            for number in numbers:
                storage = self.storages.by_id.get(number)  # type: ignore[arg-type]
                if storage is not None and storage.failure is not None:
                    return SpoiledError(storage.failure)
        return error

    def _create(self, plan: Plan, operands: Operands, numbers: tuple[int, ...]) -> Outcome:
        self.storages.check_unused(numbers)
        launch = plan.kernel.launch
        inputs = (self._values if launch else self._inputs)(plan, operands)
        created: list[Storage] = []
        try:
            if plan.fresh is None:
                outcome = self._run_sized(plan, inputs, created)
            elif launch:
                outcome = DONE
                for view in plan.fresh:
                    created.append(self._allocator.allocate(view.needs, zeroed=plan.kernel.zeroed))
                launch(*[storage.buffer.ptr for storage in created], *inputs)
            else:
                outcome = DONE
                plan.kernel.run(self._allocate(plan, plan.fresh, created), inputs)
        except Exception:
            for storage in created:
                self._allocator.release(storage)
            raise
        for at, number in enumerate(numbers):
            self.storages.by_id[number] = created[at]
        return outcome

    def _run_sized(self, plan: Plan, inputs: list[Any], created: list[Storage]) -> Outcome:
        """For an op that learns the size of its results from the data. The reply is that size."""
        sizes = []

        def allocate(size: int) -> list[Array]:
            sizes.append(size)
            return self._allocate(plan, self._planner.sized_views(plan.outputs, int(size)), created)

        plan.kernel.run(allocate, inputs)
        return Outcome(m.Scalar.of(np.int64(sizes[0])))

    def _allocate(self, plan: Plan, views: tuple[View, ...], created: list[Storage]) -> list[Array]:
        arrays = []
        for view in views:
            created.append(
                storage := self._allocator.allocate(view.needs, zeroed=plan.kernel.zeroed)
            )
            arrays.append(view.over(storage.buffer))
        return arrays

    def _values(self, plan: Plan, operands: Operands, target: int | None = None) -> list[Number]:
        """The inputs as a launch takes them, or none if one must be copied from the target."""
        values: list[Number] = []
        for kind, operand in zip(plan.inputs, operands, strict=True):
            if type(kind) is not View:
                values.append(as_number(kind, operand))
            elif type(operand) is not int:
                raise InvalidError("a view needs a storage id")
            elif kind.clashes and operand == target:
                return []
            else:
                values.append(self.storages.operand(operand, kind.needs).buffer.ptr + kind.start)
        return values

    def _inputs(
        self, plan: Plan, operands: Operands, target: int | None = None, out: Array | None = None
    ) -> list[Any]:
        """`target` is the id of the storage that is written in place, and `out` the view of it."""
        inputs: list[Array | Number | None] = []
        for at, kind in enumerate(plan.inputs):
            operand = operands[at]
            if type(kind) is not View:
                inputs.append(as_number(kind, operand))
            elif type(operand) is not int:
                raise InvalidError("a view needs a storage id")
            elif operand == target and at in plan.like_target:
                inputs.append(out)  # CuPy copies an input that overlaps `out` without being it.
            else:
                inputs.append(kind.over(self.storages.operand(operand, kind.needs).buffer))
        return inputs

    def _failure(self, command: m.Command, op: str, error: Exception, site: int = 0) -> m.Failure:
        if isinstance(error, SpoiledError):
            return error.failure
        kind: m.FailureKind
        if isinstance(error, RefusedError):
            kind, message = error.kind, str(error)
        elif isinstance(error, MalformedError):
            kind, message = "invalid", str(error)
        elif isinstance(error, MemoryError):
            kind, message = "memory", str(self._allocator.explain(error))
        else:
            self._backend.synchronize()
            kind, message = "internal", f"{type(error).__name__}: {error}"
        failure = new_failure(op, kind, message, site or getattr(command.request, "site", 0))
        level = logging.ERROR if kind == "internal" else logging.DEBUG
        log.log(level, "%s failed: %r", op, failure.message)
        return self.keep_for_synchronize(command, failure)

    def _adopt(self, command: m.Command, failure: m.Failure) -> m.Failure:
        """Takes one in place of a chunk. Any but a failed transfer is the source's to report."""
        if failure.kind != "lost" or failure.site:
            return failure
        site = getattr(command.request, "site", 0)
        return self.keep_for_synchronize(command, failure._replace(site=site))

    def keep_for_synchronize(self, command: m.Command, failure: m.Failure) -> m.Failure:
        if not command.wants_reply and len(self._unreported) < _MAX_UNREPORTED:
            self._unreported[failure.origin] = failure
        return failure
