"""Runs one client's commands. Nothing here knows of connections."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, HostArray
from teletensor_protocol.layout import Layout
from teletensor_protocol.schema import MalformedError
from teletensor_worker import headroom
from teletensor_worker.backend import Array
from teletensor_worker.errors import InvalidError, RefusedError, SpoiledError, new_failure
from teletensor_worker.memory import Storage
from teletensor_worker.plan import Plan, Planner, View
from teletensor_worker.service import Service
from teletensor_worker.storages import Storages

log = logging.getLogger(__name__)

_MAX_UNREPORTED = 1024


class Outcome(NamedTuple):
    result: m.Result
    payload: HostArray | None = None


_DONE = Outcome(m.Done())


class Workspace:
    def __init__(self, planner: Planner, storages: Storages, services: Sequence[Service]) -> None:
        self.storages = storages
        self._planner = planner
        self._backend = planner.backend
        self._allocator = storages.allocator
        self._services = services
        self._unreported: dict[int, m.Failure] = {}  # By origin, oldest first.

    def close(self) -> None:
        for service in self._services:
            service.close()
        self.storages.close()

    def run(self, command: m.Command, payload: Frame | m.Failure) -> Outcome:
        """Runs a command. A take's payload may be a failure. Raises only DeviceLostError."""
        for number in command.freed:
            self.storages.free(number)
        request = command.request
        try:
            if type(request) is m.Call:
                return self._call(command, request)
            return self._serve(command, payload)
        except Exception as error:
            failure = self._failure(command, type(request).__name__.lower(), error)
            for number in self._written(request):
                if number in self.storages.by_id:
                    self.storages.spoil(number, failure, intact=False)
            return Outcome(failure)

    def _written(self, request: m.Request) -> tuple[int, ...]:
        if isinstance(request, m.Write | m.Take):
            return (request.storage,)
        return (
            () if isinstance(request, m.TensorRequest) else self._service(request).written(request)
        )

    def _service(self, request: m.Request) -> Service:
        return next(each for each in self._services if isinstance(request, each.requests))

    def _serve(self, command: m.Command, payload: Frame | m.Failure) -> Outcome:
        match command.request:
            case m.Read(number, layout) | m.Offer(number, layout):
                array = self._chunk(self.storages.usable, number, layout)
                return Outcome(m.Data(layout.dtype), self._backend.download(array))
            case m.Write(number, layout) | m.Take(number, layout):
                array = self._chunk(self.storages.writable, number, layout)
                if isinstance(payload, m.Failure):
                    raise SpoiledError(self._adopt(command, payload))
                if layout.overlaps_itself():
                    raise InvalidError("the view's elements overlap each other")
                self._backend.upload(array, codec.decode_array(payload, layout.dtype, layout.shape))
            case m.Resize(number, nbytes):
                storage = self.storages.writable(number, 0)
                self._allocator.grow(storage, nbytes)
                return Outcome(m.Scalar.of(np.int64(storage.nbytes)))
            case m.Synchronize():
                self._backend.synchronize()
                for failure in self._unreported.values():
                    return Outcome(failure)
            case m.Dismiss(origin):
                self._unreported.pop(origin, None)
                self.storages.dismiss(origin)
            case m.Memory():
                return Outcome(m.Usage(self._allocator.worker.used, self._allocator.worker.limit))
            case m.Noop() | m.Call():
                pass
            case other:
                return Outcome(self._service(other).serve(other))
        return _DONE

    def _chunk(self, find: Callable[[int, int], Storage], number: int, layout: Layout) -> Array:
        view = self._planner.view(layout)
        if layout.nbytes > limits.MAX_PAYLOAD_BYTES:
            raise InvalidError(f"a chunk has at most {limits.MAX_PAYLOAD_BYTES} bytes")
        return view.over(find(number, view.needs).buffer)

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
            target = self.storages.writable(call.outputs[0], plan.target.needs)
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
                self.storages.spoil(number, failure, intact=intact)
            return Outcome(failure)
        finally:
            if cap:
                cap.lift()

    def _create(self, plan: Plan, call: m.Call, created: list[Storage]) -> Outcome:
        self.storages.check_unused(call.outputs)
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
        self.storages.by_id.update(zip(call.outputs, created, strict=True))
        return outcome

    def _inputs(self, plan: Plan, call: m.Call, target: Storage | None) -> list[Any]:
        inputs = []
        for kind, operand in zip(plan.inputs, call.inputs, strict=True):
            if type(kind) is View and type(operand) is int:
                storage = self.storages.usable(operand, kind.needs)
                array = kind.over(storage.buffer)
                inputs.append(array.copy() if kind.clashes and storage is target else array)
            elif isinstance(kind, np.dtype) and type(operand) is bytes:
                inputs.append(codec.decode_array(operand, kind, ()).item())
            else:
                raise InvalidError("a view needs a storage id, and a scalar needs its bits")
        return inputs

    def _failure(self, command: m.Command, op: str, error: Exception) -> m.Failure:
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
