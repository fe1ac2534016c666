"""A compiled program: launches in order, each of which knows where its operands lie."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from teletensor_protocol import codec, dtypes
from teletensor_protocol import messages as m
from teletensor_protocol.dtypes import Number
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Spec
from teletensor_worker.backends.base import Array, Backend, Buffer
from teletensor_worker.backends.cuda.kernel import Launch as KernelLaunch
from teletensor_worker.executor.plan import Plan, Planner
from teletensor_worker.executor.programs.placement import Placement, Task
from teletensor_worker.executor.programs.values import GUARDABLE
from teletensor_worker.ops.graph import Constant, Fused, Node, Parameter, View
from teletensor_worker.runtime import headroom

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_EFFORT_OF_ARRAYS = 5


class Frame(NamedTuple):
    """Where one run's values are."""

    buffers: list[Buffer]  # Of the inputs, the results, and last the arena.
    starts: list[int]  # In those.
    addresses: list[int]  # The two together, on a GPU.
    numbers: Sequence[Number]


Run: TypeAlias = Callable[[Frame], None]


class Launch(NamedTuple):
    run: Run
    name: str
    site: int
    reads: tuple[int, ...]  # Which of a frame's buffers.
    writes: tuple[int, ...]
    parameters: tuple[int, ...]
    capturable: bool
    can_fail: bool  # By raising a flag on the device.
    guarded: bool
    summary: str  # For `explain`.
    effort: int  # Roughly what it costs the host, in prepared launches.
    settles_first: bool = False  # It writes to an input, unguarded, after a launch that can fail.


class Binder:
    """Makes a placement's tasks into launches. Only the serving thread may use it."""

    def __init__(self, planner: Planner, placement: Placement, inputs: int, results: int) -> None:
        self.awaited: list[Future[tuple[str, bytes]]] = []  # Its kernels that are compiling.
        self._planner = planner
        self._backend = planner.backend
        self._placement = placement
        self._inputs = inputs
        self._arena = inputs + results

    def bind(self, task: Task, number: int) -> Launch:
        gpu = self._backend.gpu
        if gpu is None:
            return self._bind(task)
        gpu.awaited = self.awaited
        try:
            launch = self._bind(task)
        finally:
            gpu.awaited = None
        if launch.can_fail:
            launch = launch._replace(run=_naming_step(gpu, number, launch.run))
        return launch

    def _bind(self, task: Task) -> Launch:
        reads, writes = (
            tuple({self._where(value)[0] for value in values})
            for values in (task.reads, task.writes)
        )
        if isinstance(task, Fused):
            places = [self._where(value) for value in (*task.writes, *task.reads)]
            operands = [*places, *(Parameter(dtypes.int64, at) for at in task.parameters)]
            run = _by_address(task.prepare(), operands)
            return Launch(
                run,
                "fused ops",
                task.site,
                reads,
                writes,
                task.parameters,
                capturable=True,
                can_fail=task.can_fail,
                guarded=task.guarded,
                summary=f"fused: {task.label}",
                effort=task.launches,
            )
        plan = self._plan(task)
        if plan.kernel.launch and task.op in GUARDABLE and writes[0] < self._inputs:
            from teletensor_worker.ops.indexed_launches import guarded_read

            assert self._backend.gpu is not None
            layouts = [x.layout for x in (*task.outputs, *task.inputs) if type(x) is View]
            guarded = guarded_read(task.op, self._backend.gpu, layouts, task.attrs, plan.kernel)
            plan = plan._replace(kernel=guarded)
        kernel = plan.kernel
        run = self._launched(task, plan) if kernel.launch else self._over_arrays(task, plan)
        if kernel.zeroed and plan.target is None:
            run = self._after_zeroing(task, run)
        if plan.heavy and self._backend.gpu is None:
            run = _within_headroom(self._backend, run)
        parameters = tuple(each.position for each in task.inputs if type(each) is Parameter)
        shapes = ", ".join(f"{dtypes.NAMES[out.dtype]} {out.shape}" for _, out in task.outputs)
        return Launch(
            run,
            task.op.name,
            task.site,
            reads,
            writes,
            parameters,
            capturable=kernel.capturable,
            can_fail=kernel.can_fail,
            guarded=kernel.guarded,
            summary=f"{task.op.name} -> {shapes}",
            effort=1 if kernel.launch else _EFFORT_OF_ARRAYS,
        )

    def _where(self, value: int, start: int = 0) -> tuple[int, int]:
        """Which buffer, and how far into it."""
        place = self._placement.places[value]
        if place < self._arena:
            return place, start
        return self._arena, self._placement.offsets[place - self._arena] + start

    def _shares(self, node: Node, view: View) -> bool:
        return self._placement.places[view.value] == self._placement.places[node.outputs[0].value]

    def _plan(self, node: Node) -> Plan:
        kinds = tuple(each.layout if type(each) is View else each.dtype for each in node.inputs)  # type: ignore[union-attr]
        target = None
        if node.op.in_place:
            (spec,) = node.op.infer([*map(Spec.of, kinds)], node.attrs)
            layout = node.outputs[0].layout
            shares = any(type(each) is View and self._shares(node, each) for each in node.inputs)
            if shares or node.base is not None or layout != spec.layout():
                target = layout
        signature = m.Signature(node.op.name, kinds, target, dict(node.attrs))
        return self._planner.plan(codec.pack(signature))

    def _launched(self, node: Node, plan: Plan) -> Run:
        assert plan.kernel.launch is not None
        operands = [
            self._where(each.value, each.layout.start) if type(each) is View else each
            for each in (*node.outputs, *node.inputs)
        ]
        return _by_address(plan.kernel.launch, operands)

    def _over_arrays(self, node: Node, plan: Plan) -> Run:
        outputs = [self._viewer(view) for view in node.outputs]
        inputs: list[Callable[[Frame], Array | Number] | None] = []
        for each in node.inputs:
            if type(each) is Constant:
                inputs.append(lambda frame, number=each.number: number)  # type: ignore[misc]
            elif type(each) is Parameter:
                inputs.append(lambda frame, at=each.position: frame.numbers[at])  # type: ignore[misc]
            elif type(each) is View:
                is_output = each.layout == node.outputs[0].layout and self._shares(node, each)
                inputs.append(None if is_output else self._viewer(each))
        kernel = plan.kernel.run

        def run(frame: Frame) -> None:
            arrays = [view(frame) for view in outputs]
            kernel(arrays, [arrays[0] if view is None else view(frame) for view in inputs])

        return run

    def _viewer(self, view: View) -> Callable[[Frame], Array]:
        buffer, start = self._where(view.value)
        over = self._backend.viewer(view.layout)
        if self._backend.gpu is None:
            return lambda frame: over(frame.buffers[buffer][frame.starts[buffer] + start :])
        return lambda frame: over(frame.buffers[buffer] + (frame.starts[buffer] + start))

    def _after_zeroing(self, node: Node, run: Run) -> Run:
        outputs = [
            self._viewer(View(value, Layout.contiguous(dtypes.uint8, (layout.nbytes,))))
            for value, layout in node.outputs
        ]

        def zero_and_run(frame: Frame) -> None:
            for view in outputs:
                view(frame).fill(0)
            run(frame)

        return zero_and_run


def _by_address(launch: KernelLaunch, operands: Sequence[Any]) -> Run:
    """Each operand is a Constant, a Parameter, or a buffer's number with a distance into it."""
    places = [each for each in operands if type(each) is tuple]
    if len(places) == len(operands):

        def run_on_tensors(frame: Frame) -> None:
            addresses = frame.addresses
            launch(*[addresses[buffer] + start for buffer, start in places])

        return run_on_tensors
    template = [each.number if type(each) is Constant else 0 for each in operands]
    tensors = [(at, *each) for at, each in enumerate(operands) if type(each) is tuple]
    numbers = [(at, each.position) for at, each in enumerate(operands) if type(each) is Parameter]

    def run(frame: Frame) -> None:
        values, addresses = template.copy(), frame.addresses
        for at, buffer, start in tensors:
            values[at] = addresses[buffer] + start
        for at, position in numbers:
            values[at] = frame.numbers[position]
        launch(*values)

    return run


def _naming_step(gpu: "Gpu", number: int, run: Run) -> Run:
    from teletensor_worker.backends.cuda.flags import name_step

    def named(frame: Frame) -> None:
        name_step(gpu, number)
        run(frame)

    return named


def _within_headroom(backend: Backend, run: Run) -> Run:
    def capped(frame: Frame) -> None:
        cap = headroom.Cap(headroom.available(backend.total_memory))
        try:
            run(frame)
        finally:
            cap.lift()

    return capped
