"""One client's tensors, and the running of its commands. Nothing here knows of connections.

How failures spread:

- A command that fails, or meets a spoiled storage, spoils every storage that it would have written.
- A storage that was not touched keeps its bytes, and is *stalled*: usable again once the client
  dismisses the failure. One that was never or only partly written stays spoiled.
"""

import logging
from typing import Any, NamedTuple, assert_never

import numpy as np

from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, HostArray
from teletensor_protocol.layout import Layout
from teletensor_protocol.schema import MalformedError
from teletensor_worker import headroom
from teletensor_worker.backend import Array
from teletensor_worker.errors import InvalidError, NoRoomError, RefusedError, new_failure
from teletensor_worker.memory import Allocator, Storage
from teletensor_worker.plan import Plan, Planner, View

log = logging.getLogger(__name__)

_MAX_UNREPORTED = 1024


class Outcome(NamedTuple):
    result: m.Result
    payload: HostArray | None = None


_DONE = Outcome(m.Done())


class _SpoiledError(Exception):
    def __init__(self, failure: m.Failure) -> None:
        self.failure = failure


class Workspace:
    def __init__(self, planner: Planner, allocator: Allocator) -> None:
        self._planner = planner
        self._backend = planner.backend
        self._allocator = allocator
        self._storages: dict[int, Storage] = {}
        self._stalled: set[Storage] = set()
        self._unreported: dict[int, m.Failure] = {}  # By origin, oldest first.

    def close(self) -> None:
        for number in list(self._storages):
            self._free(number)

    def run(self, command: m.Command, payload: Frame | m.Failure) -> Outcome:
        """Runs a command. A take's payload may be a failure. Raises only DeviceLostError."""
        for number in command.freed:
            self._free(number)
        request = command.request
        try:
            if type(request) is m.Call:
                return self._call(command, request)
            return self._serve(command, payload)
        except Exception as error:
            failure = self._failure(command, type(request).__name__.lower(), error)
            if isinstance(request, m.Write | m.Take) and request.storage in self._storages:
                self._spoil(self._storages[request.storage], failure, intact=False)
            return Outcome(failure)

    def _serve(self, command: m.Command, payload: Frame | m.Failure) -> Outcome:
        match command.request:
            case m.Read(number, layout) | m.Offer(number, layout):
                array = self._chunk(number, layout)
                return Outcome(m.Data(layout.dtype), self._backend.download(array))
            case m.Write(number, layout) | m.Take(number, layout):
                array = self._chunk(number, layout)
                if isinstance(payload, m.Failure):
                    raise _SpoiledError(self._adopt(command, payload))
                if layout.overlaps_itself():
                    raise InvalidError("the view's elements overlap each other")
                self._backend.upload(array, codec.decode_array(payload, layout.dtype, layout.shape))
            case m.Resize(number, nbytes):
                storage = self._usable(number, 0)
                self._allocator.grow(storage, nbytes)
                return Outcome(m.Scalar.of(np.int64(storage.nbytes)))
            case m.Synchronize():
                self._backend.synchronize()
                for failure in self._unreported.values():
                    return Outcome(failure)
            case m.Dismiss(origin):
                self._dismiss(origin)
            case m.Memory():
                return Outcome(m.Usage(self._allocator.worker.used, self._allocator.worker.limit))
            case m.Noop() | m.Call():
                pass
            case unknown:
                assert_never(unknown)
        return _DONE

    def _chunk(self, number: int, layout: Layout) -> Array:
        view = self._planner.view(layout)
        if layout.nbytes > limits.MAX_PAYLOAD_BYTES:
            raise InvalidError(f"a chunk has at most {limits.MAX_PAYLOAD_BYTES} bytes")
        return view.over(self._usable(number, view.needs).buffer)

    def _call(self, command: m.Command, call: m.Call) -> Outcome:
        plan = None
        created: list[Storage] = []
        started = False
        cap = None
        try:
            plan = self._planner.plan(call.signature)
            if len(call.inputs) != len(plan.inputs) or len(call.outputs) != len(plan.outputs):
                raise InvalidError("the operands are not as many as the signature says")
            if plan.heavy and self._backend.name == "numpy":
                cap = headroom.Cap(headroom.available(self._backend.total_memory))
            if plan.target is None:
                return self._create(plan, call, created)
            target = self._usable(call.outputs[0], plan.target.needs)
            inputs = self._inputs(plan, call, target)
            out = plan.target.over(target.buffer)
            for at in plan.like_target:
                if call.inputs[at] == call.outputs[0]:
                    inputs[at] = out  # CuPy copies an input that overlaps `out` without being it.
            started = True
            plan.kernel.run([out], inputs)
            return _DONE
        except Exception as error:
            for storage in created:
                self._allocator.release(storage)
            failure = self._failure(command, plan.op if plan else "call", error)
            intact = not started or isinstance(error, RefusedError)
            for number in call.outputs[: limits.MAX_OPERANDS]:
                if number in self._storages:
                    self._spoil(self._storages[number], failure, intact=intact)
                elif len(self._storages) < limits.MAX_STORAGES:
                    self._storages[number] = Storage(None, 0, failure)
            return Outcome(failure)
        finally:
            if cap:
                cap.lift()

    def _create(self, plan: Plan, call: m.Call, created: list[Storage]) -> Outcome:
        numbers = set(call.outputs)
        if len(numbers) < len(call.outputs) or not self._storages.keys().isdisjoint(numbers):
            raise InvalidError("a result's id is in use")
        if len(self._storages) + len(numbers) > limits.MAX_STORAGES:
            raise NoRoomError(f"a client holds at most {limits.MAX_STORAGES} storages")
        inputs = self._inputs(plan, call, None)
        outcome = _DONE

        def allocate(views: tuple[View, ...]) -> list[Array]:
            for view in views:
                created.append(self._allocator.allocate(view.needs, zeroed=plan.kernel.zeroed))
            return [view.over(each.buffer) for view, each in zip(views, created, strict=True)]

        def allocate_sized(size: int) -> list[Array]:
            nonlocal outcome
            outcome = Outcome(m.Scalar.of(np.int64(size)))
            return allocate(self._planner.sized_views(plan.outputs, int(size)))

        plan.kernel.run(allocate_sized if plan.fresh is None else allocate(plan.fresh), inputs)
        self._storages.update(zip(call.outputs, created, strict=True))
        return outcome

    def _inputs(self, plan: Plan, call: m.Call, target: Storage | None) -> list[Any]:
        inputs = []
        for kind, operand in zip(plan.inputs, call.inputs, strict=True):
            if type(kind) is View and type(operand) is int:
                storage = self._usable(operand, kind.needs)
                array = kind.over(storage.buffer)
                inputs.append(array.copy() if kind.clashes and storage is target else array)
            elif isinstance(kind, np.dtype) and type(operand) is bytes:
                inputs.append(codec.decode_array(operand, kind, ()).item())
            else:
                raise InvalidError("a view needs a storage id, and a scalar needs its bits")
        return inputs

    def _usable(self, number: int, needs: int) -> Storage:
        storage = self._storages.get(number)
        if storage is None:
            raise InvalidError(f"this client has no storage {number}")
        if storage.failure is not None:
            raise _SpoiledError(storage.failure)
        if needs > storage.nbytes:
            raise InvalidError(f"a view reaches byte {needs} of a storage of {storage.nbytes}")
        return storage

    def _free(self, number: int) -> None:
        storage = self._storages.pop(number, None)
        if storage is not None:
            self._stalled.discard(storage)
            self._allocator.release(storage)

    def _failure(self, command: m.Command, op: str, error: Exception) -> m.Failure:
        if isinstance(error, _SpoiledError):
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
        failure = new_failure(op, kind, message, getattr(command.request, "site", 0))
        level = logging.ERROR if kind == "internal" else logging.DEBUG
        log.log(level, "%s failed: %r", op, failure.message)
        return self._keep_for_synchronize(command, failure)

    def _adopt(self, command: m.Command, failure: m.Failure) -> m.Failure:
        """Takes one in place of a chunk. Any but a failed transfer is the source's to report."""
        if failure.kind != "lost" or failure.site:
            return failure
        site = getattr(command.request, "site", 0)
        return self._keep_for_synchronize(command, failure._replace(site=site))

    def _keep_for_synchronize(self, command: m.Command, failure: m.Failure) -> m.Failure:
        if not command.wants_reply and len(self._unreported) < _MAX_UNREPORTED:
            self._unreported[failure.origin] = failure
        return failure

    def _spoil(self, storage: Storage, failure: m.Failure, *, intact: bool) -> None:
        if not intact:
            self._stalled.discard(storage)
        elif storage.failure is None:
            self._stalled.add(storage)
        storage.failure = storage.failure or failure

    def _dismiss(self, origin: int) -> None:
        self._unreported.pop(origin, None)
        for storage in list(self._stalled):
            if storage.failure is not None and storage.failure.origin == origin:
                storage.failure = None
                self._stalled.remove(storage)
