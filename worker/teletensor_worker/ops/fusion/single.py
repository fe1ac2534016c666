"""Generates the kernels of one plain call."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Attrs, Op
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends import spaces
from teletensor_worker.backends.cuda.generator.launches import Launches, split_offset
from teletensor_worker.backends.expression import Expr
from teletensor_worker.backends.symbols import Symbol
from teletensor_worker.ops import lowering
from teletensor_worker.ops.fusion import grouping
from teletensor_worker.ops.fusion.tasks import Loops, as_tasks, needed
from teletensor_worker.ops.registry import Kernel, Launch

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_CACHED_KERNELS = 1024


def plan(
    op: Op,
    outputs: Sequence[Layout],
    inputs: Sequence[Layout | DType],
    attrs: Attrs,
    multiprocessors: int,
) -> tuple[Launches, lowering.Builder] | None:
    """Slots count through the outputs, the inputs and then the scratch."""
    slots: dict[int, DType | None] = {}
    operands: list[lowering.Input] = []
    for slot, each in enumerate([*outputs, *inputs]):
        slots[slot] = None if isinstance(each, Layout) else each
        if isinstance(each, Layout):
            operands.append(lowering.Operand(slot, *split_offset(each)))
        else:
            operands.append(Symbol(Expr(ex.NUMBER, each, detail=slot)))
    sizes: dict[int, int] = {}

    def allocate(nbytes: int) -> int:
        sizes[slot := len(slots) + len(sizes)] = nbytes
        return slot

    written = [each for each in operands[: len(outputs)] if isinstance(each, lowering.Operand)]
    built = lowering.lower(op, written, operands[len(outputs) :], attrs, allocate)
    if built is None:
        return None
    stages = [task.loops for task in as_tasks(built.loops, op.name)]
    if len(stages) > 1:
        tasks = [Loops(tuple(map(spaces.collapsed, loops))) for loops in stages]
        joined = needed(grouping.group(tasks, multiprocessors), range(len(outputs)))
        stages = [task.loops for task in joined if isinstance(task, Loops)]
    stages = [*((check,) for check in built.checks), *stages]
    return Launches(stages, slots, multiprocessors, op.in_place, sizes), built


def launcher(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    """Views that differ only in where they start, as the rows of a matrix do, share a kernel."""
    given = (*outputs, *inputs)
    alike = [
        x._replace(offset=split_offset(x)[1]) if isinstance(x, Layout) else _widest(x)
        for x in given
    ]
    return _prepare(op, gpu, len(outputs), *alike, **attrs)


def _widest(number: DType) -> DType:
    """The wire allows a number any dtype. Only its kind counts, and kernels take few of them."""
    if number in dtypes.INEXACT:
        return dtypes.promote(number, dtypes.float64)
    return number if number in (dtypes.bool_, dtypes.uint64) else dtypes.int64


@functools.lru_cache(_CACHED_KERNELS)
def _prepare(
    op: Op, gpu: "Gpu", results: int, /, *operands: Layout | DType, **attrs: object
) -> Kernel | None:
    outputs = [each for each in operands[:results] if isinstance(each, Layout)]
    planned = plan(op, outputs, operands[results:], attrs, gpu.multiprocessors)
    if planned is None:
        return None
    launches, built = planned
    launch = launches.prepare(gpu)
    for check, numbers in built.number_checks:
        launch = _checking(launch, check, numbers)
    return Kernel(launch=launch, capturable=True, can_fail=bool(built.checks), guarded=op.in_place)


def _checking(launch: Launch, check: lowering.NumberCheck, numbers: Sequence[Expr]) -> Launch:
    slots = [number.detail for number in numbers if isinstance(number.detail, int)]

    def checked(*values: Number) -> None:
        check([values[slot] for slot in slots])
        launch(*values)

    return checked
