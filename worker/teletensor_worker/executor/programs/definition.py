"""A program as its client sent it, with each step checked by its op's own rule."""

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from teletensor_protocol import codec, dtypes, limits
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import programs as m
from teletensor_protocol.ops import TABLE, UNKNOWN, Attrs, Op, Spec
from teletensor_protocol.schema import refuse
from teletensor_worker.errors import InvalidError
from teletensor_worker.ops.graph import Constant, Operand, Parameter, View

_MAX_CACHED_BYTES = 1024
_NUMBER_CODES = {dtypes.float64: "d", dtypes.int64: "q"}


class Step(NamedTuple):
    op: Op
    inputs: tuple[Operand, ...]
    attrs: Attrs
    target: View | None
    outputs: tuple[View, ...]  # None of them if there is a target.
    site: int


class _Signature(NamedTuple):
    op: Op
    inputs: tuple[tuple[Layout | DType, int], ...]  # Each with the bytes that its value must have.
    attrs: Attrs
    target: tuple[Layout, int] | None
    outputs: tuple[Layout, ...]
    largest: int  # The bytes of an operand or a result, if it repeated no element.


def _check(encoded: bytes) -> _Signature:
    name, kinds, target, raw_attrs = codec.decode_signature(encoded)
    op = TABLE.get(name) or refuse(name, "the name of an op")
    attrs = op.parse_attrs(raw_attrs)
    inputs = tuple((kind, kind.check() if isinstance(kind, Layout) else 0) for kind in kinds)
    written = None if target is None else (target, target.check())
    outputs = op.infer([Spec.of(kind) for kind in kinds], attrs)
    if any(UNKNOWN in spec.shape for spec in outputs):
        raise ValueError(f"{name} cannot be a step, since the size of its result depends on data")
    largest = max(each.layout().nbytes for each in (*map(Spec.of, kinds), *outputs))
    if target is not None:
        op.check_target(outputs, target)
        outputs = ()
    return _Signature(op, inputs, attrs, written, tuple(spec.layout() for spec in outputs), largest)


_check_cached = functools.lru_cache(4096)(_check)


class Definition:
    """Whatever raises InvalidError here leaves it of no use."""

    def __init__(self, header: m.DefineProgram) -> None:
        if max(len(header.inputs), len(header.numbers)) > limits.MAX_PROGRAM_INPUTS:
            raise InvalidError(f"a program has at most {limits.MAX_PROGRAM_INPUTS} inputs")
        if not all(0 <= size <= limits.MAX_BYTES for size in header.inputs):
            raise InvalidError("an input's size is out of range")
        if not all(dtype in _NUMBER_CODES for dtype in header.numbers):
            raise InvalidError("a program's numbers are float64 or int64")
        if not all(0 <= n <= limits.MAX_PROGRAM_STEPS for n in (header.steps, header.seeds)):
            raise InvalidError(f"a program has at most {limits.MAX_PROGRAM_STEPS} steps and seeds")
        self.steps: list[Step] = []
        self.sizes = list(header.inputs)
        self.inputs = len(header.inputs)
        self.input_sizes = header.inputs
        self.outputs = header.outputs
        self.written: dict[int, None] = {}  # The inputs that it changes.
        self.itemsizes = [1] * self.inputs  # The widest element that is read from each input.
        self.largest = 0
        self._length = header.steps
        self._numbers = header.numbers
        self._seeds = header.seeds
        self._unpacker = struct.Struct("<" + "".join(map(_NUMBER_CODES.__getitem__, self._numbers)))
        self.extend(header.first)

    @property
    def is_whole(self) -> bool:
        return len(self.steps) == self._length

    def extend(self, steps: Sequence[m.Step]) -> None:
        if len(self.steps) + len(steps) > self._length:
            raise InvalidError(f"the program was said to have {self._length} steps")
        try:
            for step in steps:
                self.steps.append(self._step(step))
        except (ValueError, TypeError, IndexError) as error:
            raise InvalidError(f"step {len(self.steps)}: {error}") from None
        if self.is_whole:
            made = range(self.inputs, len(self.sizes))
            if len({value for value in self.outputs if value in made}) < len(self.outputs):
                raise InvalidError("each output must be a different result of a step")

    def numbers(self, bits: bytes, seed: int) -> tuple[Number, ...]:
        if len(bits) != self._unpacker.size:
            raise InvalidError(f"the program takes {len(self._numbers)} numbers")
        numbers = self._unpacker.unpack(bits)
        if self._seeds:
            numbers += tuple(map(m.derived_seed, itertools.repeat(seed), range(self._seeds)))
        return numbers

    def _step(self, step: m.Step) -> Step:
        is_short = len(step.signature) <= _MAX_CACHED_BYTES
        checked = (_check_cached if is_short else _check)(step.signature)
        op, kinds, attrs, written, layouts, largest = checked
        self.largest = max(self.largest, largest)
        if len(step.inputs) != len(kinds) or (written is None) != (step.target is None):
            raise ValueError("the operands are not as many as the signature says")
        inputs = tuple(
            self._view(operand, kind, needs)
            if isinstance(kind, Layout)
            else self._scalar(operand, kind)
            for operand, (kind, needs) in zip(step.inputs, kinds, strict=True)
        )
        target = None if written is None else self._view(step.target, *written)
        if target is not None and target.value < self.inputs:
            self.written[target.value] = None
        outputs = tuple(map(View, itertools.count(len(self.sizes)), layouts))
        self.sizes += [layout.nbytes for layout in layouts]
        return Step(op, inputs, attrs, target, outputs, step.site)

    def _view(self, value: int | bytes | None, layout: Layout, needs: int) -> View:
        if type(value) is not int or not 0 <= value < len(self.sizes):
            raise ValueError("a view needs the number of an input or of an earlier result")
        if needs > self.sizes[value]:
            raise ValueError(f"a view reaches byte {needs} of a value of {self.sizes[value]}")
        if value < self.inputs:
            self.itemsizes[value] = max(self.itemsizes[value], layout.dtype.itemsize)
        return View(value, layout)

    def _scalar(self, operand: int | bytes, dtype: DType) -> Constant | Parameter:
        if isinstance(operand, bytes):
            return Constant(dtype, codec.decode_array(operand, dtype, ()).item())
        if not 0 <= operand < len(self._numbers) + self._seeds:
            raise ValueError(f"the program has no number {operand}")
        if dtype != (self._numbers[operand] if operand < len(self._numbers) else dtypes.int64):
            raise ValueError(f"number {operand} is not of dtype {dtype}")
        return Parameter(dtype, operand)
