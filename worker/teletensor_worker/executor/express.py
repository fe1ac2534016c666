"""The short way through the commands of one message.

Between two sleeps, Python runs at a third of its speed in a loop, so a small op costs what its
bytecode is long. Here a call or a read goes from msgpack's tuples to its kernel in one function.
Anything that is out of the ordinary is left, unchanged, to `Workspace.run`, which has the rules.
"""

import functools
import operator
import struct
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

from teletensor_protocol import codec, dtypes, limits, schema
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, Header
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout
from teletensor_protocol.schema import MalformedError
from teletensor_worker.backends.base import Buffer
from teletensor_worker.errors import DeviceLostError, InvalidError
from teletensor_worker.executor.plan import CACHED_VIEWS, Plan, Planner, View, by_signature
from teletensor_worker.executor.workspace import DONE, PAUSED, Outcome, Workspace, as_number
from teletensor_worker.ops.registry import Launch
from teletensor_worker.runtime.memory import Storage

# The bytes that a view needs, and what makes a kernel's argument of its buffer. For a scalar, None
# and what makes a tuple of one number of its bits.
_Place: TypeAlias = tuple[int | None, Callable[[Any], Any]]

Run: TypeAlias = tuple[int, Outcome | MalformedError]

_UNPACKERS = {dtypes.float64: struct.Struct("<d").unpack, dtypes.int64: struct.Struct("<q").unpack}
_parse_layout = schema.parser(Layout)


class _Recipe(NamedTuple):
    run: Launch  # Takes the outputs and then the inputs.
    inputs: tuple[_Place, ...]
    outputs: tuple[tuple[int, Callable[[Buffer], object]], ...]
    zeroed: bool
    clashing: tuple[int, ...] | None  # In place: the inputs that must not share its storage.


class Recipes:
    """What all sessions' calls and reads have in common, by what the wire says of them."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.advance = planner.backend.advance
        self.for_call = by_signature(self._for_call)
        self.for_read = functools.lru_cache(CACHED_VIEWS)(self._for_read)

    def _for_call(self, signature: bytes) -> _Recipe | None:
        plan, on_gpu = self._planner.plan(signature), self._planner.backend.gpu is not None
        kernel = plan.kernel
        if plan.fresh is None or kernel.can_fail or (plan.heavy and not on_gpu):
            return None
        if plan.target and on_gpu and not kernel.launch:  # CuPy wants `like_target` honoured.
            return None
        locate = _address_of if kernel.launch else lambda view: view.over
        inputs = [(x.needs, locate(x)) if isinstance(x, View) else _scalar(x) for x in plan.inputs]
        outputs = [(view.needs, locate(view)) for view in _written(plan)]
        clashing = [at for at, x in enumerate(plan.inputs) if type(x) is View and x.clashes]
        count = len(outputs)
        return _Recipe(
            kernel.launch or (lambda *xs: kernel.run([*xs[:count]], [*xs[count:]])),
            tuple(inputs),
            tuple(outputs),
            kernel.zeroed,
            tuple(clashing) if plan.target else None,
        )

    def _for_read(self, raw: object) -> tuple[int, m.Data, Callable[[Buffer], Frame]]:
        layout = _parse_layout(raw)
        needs = self._planner.chunk_view(layout).needs
        return needs, m.Data(layout.dtype), self._planner.backend.reader(layout)


def _written(plan: Plan) -> Sequence[View]:
    return [plan.target] if plan.target else plan.fresh or ()


def _address_of(view: View) -> Callable[[Buffer], object]:
    start = view.start
    return (lambda buffer: buffer.ptr + start) if start else operator.attrgetter("ptr")


def _scalar(dtype: DType) -> _Place:
    def unpack(bits: bytes) -> tuple[Number]:
        return (as_number(dtype, bits),)

    return None, _UNPACKERS.get(dtype, unpack)


class Express:
    def __init__(self, recipes: Recipes, workspace: Workspace, turns: Sized) -> None:
        """`turns` has the sessions with queued commands."""
        self._recipes = recipes
        self._advance = recipes.advance
        self._turns = turns
        self._workspace = workspace
        self._storages = workspace.storages
        self._programs = workspace.programs.by_id
        # What the running call has freed. A loop's next result mostly has the size of its last.
        self._spares: list[Storage] = []

    def run(self, headers: Sequence[Header], is_queued: bool) -> Run:
        """Runs commands until one fails or pauses, or until another session wants a turn.

        Returns how many have run, and the outcome of the last that was tried.
        """
        count, outcome, storages = 0, DONE, self._storages
        for header in headers:
            _, _, _, wants_reply, freed, request = header
            try:
                is_call = request[0] == "call" and not wants_reply
                for number in freed:
                    if is_call and (spare := storages.vacate(number)):
                        self._spares.append(spare)
                    else:
                        storages.free(number)
                    if number in self._programs:
                        self._workspace.programs.drop(number)
                if is_call:
                    short = self._call(header, request, ())
                elif request[0] == "shiftedcall" and not wants_reply:
                    short = self._call(header, request[:-1], request[-1]) if request[-1] else None
                elif request[0] == "read":
                    short = self._read(request)
                else:
                    short = self._workspace.synchronize() if request == ("synchronize",) else None
            except DeviceLostError:
                raise
            except Exception:  # Nothing is checked beforehand that would raise by itself.
                short = None
            if self._spares:
                self._release_spares()
            if short and storages.pinned:
                storages.unpin()
            try:
                outcome = short or self._workspace.run(codec.parse_command(header), b"")
            except MalformedError as error:
                return count, error
            if outcome is PAUSED:
                break
            count += 1
            if outcome is not DONE and type(outcome.result) is m.Failure:
                break
            if len(self._turns) > is_queued:
                break
        return count, outcome

    def _call(self, header: Header, request: Header, shifts: Header) -> Outcome | None:
        _, signature, operands, numbers, _ = request
        recipe = type(signature) is bytes and self._recipes.for_call(signature)
        if not recipe:
            return None
        run, inputs, outputs, zeroed, clashing = recipe
        if type(operands) is not tuple or type(numbers) is not tuple:
            return None
        if len(operands) != len(inputs) or len(numbers) != len(outputs):
            return None
        if shifts and len(shifts) != len(inputs) + 1:
            return None
        storages = self._storages
        by_id, masks, spares = storages.by_id, storages.doubts.masks, self._spares
        values: list[object] = []
        mask = 0
        for needs, locate in inputs:
            operand = operands[len(values)]
            if needs is None:
                values += locate(operand)
                continue
            storage = by_id[operand]
            if storage.failure or needs > storage.nbytes:
                return None
            if storage.loan:
                storages.operand(operand, needs)
            if masks:
                mask |= masks.get(storage, 0)
            buffer = self._shift(storage, needs, shifts[len(values)]) if shifts else storage.buffer
            values.append(locate(buffer))

        if clashing is not None:
            (number,), ((needs, locate),) = numbers, outputs
            storage = by_id[number]
            if mask or storage.failure or storage.block or storage.loan or needs > storage.nbytes:
                return None
            if storage in masks or (clashing and number in [operands[at] for at in clashing]):
                return None
            buffer = storage.buffer
            if shifts:  # The plan holds for views of one storage only if they move as one.
                *others, own = shifts
                if any(x == number and by != own for x, by in zip(operands, others, strict=True)):
                    return None
                buffer = self._shift(storage, needs, own)
            if spares:
                self._release_spares()
            try:
                run(locate(buffer), *values)
            except Exception as error:
                return self._workspace.fail_call(codec.parse_command(header), error, True)
            return DONE

        made: list[object] = []
        try:
            for nbytes, locate in outputs:
                number = numbers[len(made)]
                if type(number) is not int or number in by_id or len(by_id) >= limits.MAX_STORAGES:
                    raise InvalidError
                if spares and spares[-1].nbytes == nbytes and not zeroed:
                    storage = by_id[number] = spares.pop()
                else:
                    self._release_spares()
                    storage = by_id[number] = storages.allocator.allocate(nbytes, zeroed=zeroed)
                made.append(locate(storage.buffer))
                if mask:
                    storages.doubts.cast(storage, mask, is_new=True)
            if spares:
                self._release_spares()
            run(*made, *values)
        except Exception:  # It has changed no input, so it can fail again the long way.
            for number in numbers[: len(made)]:
                storages.free(number)
            return None
        return DONE

    def _release_spares(self) -> None:
        while self._spares:
            self._storages.allocator.release(self._spares.pop())

    def _read(self, request: Header) -> Outcome | None:
        _, number, (dtype, offset, shape, strides) = request
        needs, data, read = self._recipes.for_read((dtype, 0, shape, strides))
        shift, storages = offset and offset * data.dtype.itemsize, self._storages
        find = storages.usable if storages.doubts.open else storages.operand
        buffer = find(number, needs + shift).buffer
        if offset:
            if type(offset) is not int or offset < 0:
                return None
            buffer = self._advance(buffer, shift)
        return tuple.__new__(Outcome, (data, read(buffer)))

    def _shift(self, storage: Storage, needs: int, shift: int) -> Buffer:
        if not shift:
            return storage.buffer
        is_inside = type(shift) is int and 0 < shift <= storage.nbytes - needs
        if not is_inside or shift % limits.SHIFT_STEP:
            raise InvalidError
        return self._advance(storage.buffer, shift)
