"""The kernels for some loops, and their launches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends import spaces
from teletensor_worker.backends.cuda.generator import elementwise, geometry, reduction
from teletensor_worker.backends.cuda.generator.geometry import THREADS, Geometry
from teletensor_worker.backends.cuda.generator.source import Argument, Slots, Source
from teletensor_worker.backends.cuda.kernel import VECTOR_BYTES, Kernel, Launch
from teletensor_worker.backends.expression import Loop

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_STATES = -2  # A slot for what the parts of a reduction leave.
_MAX_STATE_BYTES = 32  # Of any accumulator.
_MAX_SECTIONS = 8  # In one kernel.
_MAX_MIXED_SECTIONS = 4  # Each mixture is a kernel of its own, to be compiled.
_MAX_INT32 = 2**31 - 2**24  # Threads past the end count a little further.


class _Call(NamedTuple):
    kernel: Kernel
    args: list[Argument]
    blocks: int
    threads: int
    slots: list[int]


def _call(source: Source, blocks: int, threads: int) -> _Call:
    return _Call(*source.finish(threads), blocks, threads, [*source.slots])


def split_offset(layout: Layout) -> tuple[Layout, int]:
    """For an operand that is passed as its first element's address: its layout and its skew."""
    return layout._replace(offset=0), layout.start % VECTOR_BYTES // layout.dtype.itemsize


def _slots_of(loops: Sequence[Loop]) -> Slots:
    """What the loops write, what they read, and then their numbers."""
    nodes = ex.walk(root for loop in loops for root in loop.roots)
    slots: dict[int, DType | None] = {s.access.slot: None for loop in loops for s in loop.stores}
    slots |= {node.access.slot: None for node in nodes if node.op == ex.LOAD and node.access}
    return slots | {cast(int, node.detail): node.dtype for node in nodes if node.op == ex.NUMBER}


class Launches:
    """Stages that run one after another. Each is a reduction, or independent elementwise loops.

    A call supplies `slots`, which are by default all that the loops use. The slots in `scratch`
    are allocated, with so many bytes. Watched kernels do nothing once a fault has been reported.
    """

    def __init__(
        self,
        stages: Sequence[Sequence[Loop]],
        slots: Slots | None,
        multiprocessors: int,
        is_watched: bool = False,
        scratch: Mapping[int, int] | None = None,
    ) -> None:
        self.slots = slots or _slots_of([loop for stage in stages for loop in stage])
        self._is_watched = is_watched
        self._scratch = dict(scratch or {})
        self._calls: list[_Call] = []
        for stage in stages:
            loops = [spaces.collapsed(loop) for loop in stage]
            if loops[0].reduced:
                self._calls += self._reduction(geometry.reduction(loops[0], multiprocessors))
                continue
            sections = [s for loop in loops for s in geometry.elementwise(loop, multiprocessors)]
            self._calls += map(self._elementwise, _batches(sections))

    @property
    def kernels(self) -> list[Kernel]:
        return [call.kernel for call in self._calls]

    def _elementwise(self, sections: Sequence[Geometry]) -> _Call:
        """One launch serves them all, each with its own range of blocks."""
        source = self._source([section.loop for section in sections])
        for section in sections[:-1]:
            count = source.size(elementwise.blocks(section))
            with source.scope(f"if (block < {count})"):
                elementwise.write(source, section)
                source.line("return;")
            source.line(f"block -= {count};")
        elementwise.write(source, sections[-1])
        blocks = sum(map(elementwise.blocks, sections))
        return _call(source, blocks, THREADS)

    def _reduction(self, first: Geometry) -> Iterator[_Call]:
        if first.parts == 1:
            reduction.write(source := self._source([first.loop]), first)
            yield _call(source, reduction.blocks(first), first.threads)
            return
        accumulators = sum(node.op == ex.REDUCE for node in ex.walk(first.loop.roots))
        nbytes = first.groups * first.columns * first.parts * accumulators * _MAX_STATE_BYTES
        self._scratch[_STATES] = max(nbytes, self._scratch.get(_STATES, 0))
        source = self._source([first.loop], {_STATES: None})
        reduction.write_part(source, first, _STATES)
        yield _call(source, reduction.blocks(first), first.threads)
        lanes = geometry.WARP if first.parts <= THREADS else THREADS
        second = first._replace(lanes=lanes, across=1, parts=1)
        source = self._source([first.loop], {_STATES: None})
        reduction.write_merge(source, second, _STATES, first.parts)
        yield _call(source, reduction.blocks(second), second.threads)

    def _source(self, loops: Sequence[Loop], more: Slots | None = None) -> Source:
        """Slots keep the caller's order, so that its values can mostly be passed on as they are."""
        used = {**_slots_of(loops), **(more or {})}
        ordered = {slot: dtype for slot, dtype in self.slots.items() if slot in used}
        return Source(ordered | used, _index_bits(loops), self._is_watched)

    def prepare(self, gpu: "Gpu") -> Launch:
        """Waits for the compiler. Returns a function of an address or a number for each slot."""
        launch = self._prepare(gpu)
        if all(dtype not in dtypes.COMPLEX for dtype in self.slots.values() if dtype is not None):
            return launch
        return lambda *values: launch(*map(_packed, values))

    def _prepare(self, gpu: "Gpu") -> Launch:
        for kernel in self.kernels:
            gpu.compile(kernel)
        launches = [gpu.prepare(c.kernel, c.blocks, c.threads, *c.args) for c in self._calls]
        is_watched = self._is_watched
        if [call.slots for call in self._calls] == [list(self.slots)]:
            (only,) = launches
            return (lambda *values: only(*values, gpu.watch)) if is_watched else only

        used = {slot for call in self._calls for slot in call.slots}
        sizes = {slot: nbytes for slot, nbytes in self._scratch.items() if slot in used}
        places = {slot: at for at, slot in enumerate([*self.slots, *sizes])}
        picks = [[places[slot] for slot in call.slots] + [-1] * is_watched for call in self._calls]
        steps, scratch_sizes = list(zip(launches, picks, strict=True)), list(sizes.values())

        def launch(*values: Number) -> None:
            scratch = [*map(gpu.scratch, scratch_sizes)]
            known = (*values, *[each.ptr for each in scratch], gpu.watch)
            for start, wanted in steps:
                start(*[known[at] for at in wanted])

        return launch


def _packed(value: Number) -> Number | bytes:
    return np.complex128(value).tobytes() if isinstance(value, complex) else value


def _batches(sections: Sequence[Geometry]) -> Iterator[list[Geometry]]:
    """The sections that share a launch."""
    kinds: dict[tuple[int, ...], list[Geometry]] = {}
    for section in sections:
        kind = section.width, section.depth, len(section.loop.shape)
        if section.square:
            yield [section]
        else:
            kinds.setdefault(kind if len(sections) > _MAX_MIXED_SECTIONS else (), []).append(
                section
            )
    for alike in kinds.values():
        for start in range(0, len(alike), _MAX_SECTIONS):
            yield alike[start : start + _MAX_SECTIONS]


def _index_bits(loops: Iterable[Loop]) -> int:
    for loop in loops:
        for _, offset, strides, _ in spaces.accesses(loop):
            reach = sum(abs(step) * size for step, size in zip(strides, loop.shape, strict=True))
            if max(abs(offset) + reach, loop.size) > _MAX_INT32:
                return 64
    return 32
