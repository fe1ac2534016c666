"""Turns a product of tensors with any strides into copies and calls that cuBLAS takes.

cuBLAS takes one evenly spaced batch of matrices whose rows or columns are runs in memory. Most
products are that as they stand, once batch dimensions are merged, or folded into the rows. In the
rest, the operands that do not fit are *staged* in scratch memory, a bounded piece at a time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, contiguous_strides
from teletensor_worker.backends.cuda import chain
from teletensor_worker.backends.cuda.space import Axis, broadcast_strides, ceil_div

OUT, A, B = 0, 1, 2  # The operands' slots. Those of the addends follow.
SCRATCH = chain.EMPTY

SCRATCH_BYTES = 60 << 20
MAX_SIZE = 2**31 - 1  # cuBLAS's kernels count in 32 bits.
ALIGNMENT = 16  # The fast kernels for halves need each run to start and end on a multiple of this.
REALIGNED_SIZE = 256  # If no dimension is shorter, those kernels gain more than a copy costs,
REALIGNED_WORK = 1 << 33  # and with so many multiplications more than its launch does.
FEW_CALLS = 4  # A batch that is not evenly spaced is looped over if that takes so few calls,
LONG_CALL_ELEMENTS = 1 << 22  # or if each has work enough to hide its launch.
TILE = 256  # Pieces are cut at multiples of this, which cuBLAS's tiles divide.


class Place(NamedTuple):
    """A view whose offset counts from the first element of an operand, or of the scratch."""

    slot: int
    layout: Layout


class Copy(NamedTuple):
    target: Place
    source: Place
    adds: bool = False

    @property
    def places(self) -> tuple[Place, ...]:
        return self.target, self.source

    def moved(self, move: Callable[[Place], Place]) -> "Copy":
        return Copy(move(self.target), move(self.source), self.adds)


class Gemm(NamedTuple):
    """out = alpha * a @ b + addend + bias, on views of shape (batch, rows, columns)."""

    out: Place  # Its rows are runs, and so are the addend's.
    a: Place
    b: Place
    addend: Place | None
    bias: Place | None  # One run, repeated for every row.
    is_last: bool  # Whether it completes its sums, so that an activation may follow.

    @property
    def places(self) -> tuple[Place | None, ...]:
        return self.out, self.a, self.b, self.addend, self.bias

    def moved(self, move: Callable[[Place], Place]) -> "Gemm":
        addend, bias = (place and move(place) for place in (self.addend, self.bias))
        return Gemm(move(self.out), move(self.a), move(self.b), addend, bias, self.is_last)


class Plan(NamedTuple):
    steps: list[Copy | Gemm]
    scratch_bytes: int


class _Operand(NamedTuple):
    slot: int
    dtype: DType
    offset: int
    lead: int  # The offset in its storage, which tells how it is aligned.


class _Problem(NamedTuple):
    operands: tuple[_Operand, ...]  # out, a, b and the addends
    axes: tuple[Axis, ...]  # Those of the batch, then the rows, the columns and the summed one.
    is_last: bool = True

    @property
    def batch(self) -> tuple[Axis, ...]:
        return self.axes[:-3]

    def place(self, at: int) -> Place:
        *batch, m, n, k = self.axes
        axes = (*batch, *{A: (m, k), B: (k, n)}.get(at, (m, n)))
        shape, strides = zip(*((axis.size, axis.strides[at]) for axis in axes), strict=True)
        slot, dtype, offset, _ = self.operands[at]
        return Place(slot, Layout(dtype, offset, shape, strides))

    def part(self, along: int, start: int, stop: int) -> Self:
        axes, strides = list(self.axes), self.axes[along].strides
        axes[along] = Axis(stop - start, strides)
        moved = zip(self.operands, strides, strict=True)
        operands = tuple(x._replace(offset=x.offset + start * stride) for x, stride in moved)
        return self._replace(operands=operands, axes=tuple(axes))

    def picked(self, order: Sequence[int]) -> Self:
        axes = (Axis(size, tuple(strides[at] for at in order)) for size, strides in self.axes)
        return self._replace(operands=tuple(self.operands[at] for at in order), axes=tuple(axes))

    def transposed(self) -> Self:
        *batch, m, n, k = self.axes
        swapped = self._replace(axes=(*batch, n, m, k))
        return swapped.picked([OUT, B, A, *range(3, len(self.operands))])


def plan(
    out: Layout,
    a: Layout,
    b: Layout,
    addends: Sequence[Layout],
    dtype: DType,
    budget: int = SCRATCH_BYTES,
) -> Plan:
    """The factors are multiplied as `dtype`. Shapes are as for `matmul`, with no size of 0."""
    steps = list(_steps(_problem(out, a, b, addends), dtype, budget))
    places = (place for step in steps for place in step.places if place)
    return Plan(steps, max((x.span()[1] for slot, x in places if slot == SCRATCH), default=0))


def runs(matrix: Layout) -> tuple[bool, int] | None:
    """Whether a matrix's runs are its rows, and how far apart they are. None if it has no runs."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.strides[-2:]
    forms = [(True, rows, down, columns, across), (False, columns, across, rows, down)]
    for by_rows, count, pitch, length, step in forms if columns > 1 else reversed(forms):
        if (step == 1 or length == 1) and (count == 1 or length <= pitch <= MAX_SIZE):
            return by_rows, pitch if count > 1 else length
    return None


def row_pitch(matrix: Layout) -> int | None:
    """How far apart a matrix's rows are, if they are runs."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.strides[-2:]
    if across != 1 and columns > 1:
        return None
    return columns if rows == 1 else down if columns <= down <= MAX_SIZE else None


def _problem(out: Layout, a: Layout, b: Layout, addends: Sequence[Layout]) -> _Problem:
    has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
    rank = len(out.shape) - has_rows - has_columns

    def with_both(values: Sequence[int], missing: int) -> list[int]:
        rows = values[rank] if has_rows else missing
        return [*values[:rank], rows, values[-1] if has_columns else missing]

    *a_batch, a_m, a_k = broadcast_strides(a, rank + 2)
    *b_batch, b_k, b_n = (
        broadcast_strides(b, rank + 2) if has_columns else [*broadcast_strides(b, rank + 1), 0]
    )
    of_out, *of_addends = (
        [*with_both(broadcast_strides(x, len(out.shape)), 0), 0] for x in (out, *addends)
    )
    table = zip(of_out, [*a_batch, a_m, 0, a_k], [*b_batch, 0, b_n, b_k], *of_addends, strict=True)
    layouts = enumerate((out, a, b, *addends))
    return _Problem(
        tuple(_Operand(slot, x.dtype, 0, x.offset) for slot, x in layouts),
        tuple(map(Axis, [*with_both(out.shape, 1), a.shape[-1]], table)),
    )


def _simplified(problem: _Problem) -> _Problem:
    """The fewest batch axes, and the product or its transpose, whichever writes along rows."""
    *outer, m, n, k = problem.axes
    batch: list[Axis] = []
    for axis in reversed([axis for axis in outer if axis.size > 1]):
        if not axis.strides[B] and (rows := axis.joined(m)):
            m = rows
        elif not axis.strides[A] and (columns := axis.joined(n)):
            n = columns
        elif batch and (both := axis.joined(batch[0])):
            batch[0] = both
        else:
            batch.insert(0, axis)
    problem = problem._replace(axes=(*batch, m, n, k))
    return problem.transposed() if m.size > 1 and m.strides[OUT] == 1 else problem


def _steps(problem: _Problem, dtype: DType, budget: int) -> Iterator[Copy | Gemm]:
    problem = _simplified(problem)
    if (along := _looped_axis(problem)) is not None:
        for at in range(problem.axes[along].size):
            yield from _steps(problem.part(along, at, at + 1), dtype, budget)
        return
    if (along := _ragged_axis(problem, dtype)) is not None:
        middle = problem.axes[along].size // (ALIGNMENT // 2) * (ALIGNMENT // 2)
        for part in _split(problem, along, middle):
            yield from _steps(part, dtype, budget)
        return
    staged = [at for at in (OUT, A, B) if not _fits(problem, at, dtype)]
    if (along := _cut_axis(problem, staged, dtype, budget)) is not None:
        for half in _split(problem, along, _middle(problem.axes[along].size)):
            yield from _steps(half, dtype, budget)
        return

    places = [problem.place(at) for at in range(len(problem.operands))]
    target, scratch = places[OUT], _staged(problem, staged, dtype)
    for at, place in scratch.items():
        if at != OUT:
            yield _copy(place, places[at])
        places[at] = place
    out, a, b, *addends = places
    bias = next((each for each in addends if _is_bias(each.layout, out.layout.dtype)), None)
    addends = [each for each in addends if each is not bias]
    if len(addends) > 1 or not all(_is_addend(x, out.layout.dtype) for _, x in addends):
        yield from (Copy(out, each, adds=at > 0) for at, each in enumerate(addends))
        addends = [out]
    addend = _batched(addends[0]) if addends else None
    yield Gemm(_batched(out), _batched(a), _batched(b), addend, bias, problem.is_last)
    if OUT in scratch:
        yield Copy(target, out)


def _batch_stride(x: Layout) -> int | None:
    """How far apart the matrices are, if they are evenly spaced and ascend."""
    sizes, strides = x.shape[:-2], x.strides[:-2]
    step = strides[-1] if strides else 0
    is_even = strides == tuple(step * pitch for pitch in contiguous_strides(sizes))
    return step if is_even and step >= 0 else None


def _batched(place: Place) -> Place:
    x = place.layout
    shape = (math.prod(x.shape[:-2]), *x.shape[-2:])
    strides = (_batch_stride(x) or 0, *x.strides[-2:])
    return Place(place.slot, x._replace(shape=shape, strides=strides))


def _looped_axis(problem: _Problem) -> int | None:
    if len(problem.batch) < 2:
        return None
    *batch, m, n, k = sizes = [axis.size for axis in problem.axes]
    calls, elements = math.prod(batch) // max(batch), max(batch) * (m * k + k * n + m * n)
    return sizes.index(min(batch)) if calls <= FEW_CALLS or elements >= LONG_CALL_ELEMENTS else None


def _is_realigned(problem: _Problem, dtype: DType) -> bool:
    sizes = [axis.size for axis in problem.axes]
    is_large = min(sizes[-3:]) >= REALIGNED_SIZE and math.prod(sizes) >= REALIGNED_WORK
    return is_large and dtype in dtypes.HALF


def _ragged_axis(problem: _Problem, dtype: DType) -> int | None:
    """One whose last few places must be a product of their own, so that the runs end aligned."""
    for along, (size, strides) in enumerate(problem.axes) if _is_realigned(problem, dtype) else ():
        if size % (ALIGNMENT // 2) and 1 in strides[:3] and along >= len(problem.batch):
            return along
    return None


def _fits(problem: _Problem, at: int, dtype: DType) -> bool:
    x = problem.place(at).layout
    step = _batch_stride(x)
    pitch = row_pitch(x) if at == OUT else (runs(x) or (None, None))[1]
    if step is None or pitch is None or (at != OUT and x.dtype != dtype):
        return False
    if not _is_realigned(problem, dtype):
        return True
    start = problem.operands[at].lead + x.offset
    return math.gcd(start, pitch, step) * x.dtype.itemsize % ALIGNMENT == 0


def _is_bias(x: Layout, dtype: DType) -> bool:
    *repeats, across = x.strides
    is_run = across == 1 and not any(repeats)
    return is_run and x.dtype == dtype and dtype in dtypes.FLOATING


def _is_addend(x: Layout, dtype: DType) -> bool:
    return x.dtype == dtype and row_pitch(x) is not None and _batch_stride(x) is not None


def _staged(problem: _Problem, staged: list[int], dtype: DType) -> dict[int, Place]:
    """Where the staged operands go. Each keeps its orientation, so that its copy is a plain one."""
    places, used = {}, 0
    for at in staged:
        x = problem.place(at).layout
        own = x.dtype if at == OUT else dtype
        (*batch, rows, columns), (down, across) = x.shape, x.strides[-2:]
        by_rows = at == OUT or rows == 1 or (columns > 1 and abs(across) <= abs(down))
        count, length = (rows, columns) if by_rows else (columns, rows)
        pitch = _round_up(length, ALIGNMENT // own.itemsize) if length > 1 else 1
        step = count * pitch if any(x.strides[:-2]) else 0
        strides = [step * each for each in contiguous_strides(tuple(batch))]
        strides += (pitch, 1) if by_rows else (1, pitch)
        places[at] = Place(SCRATCH, Layout(own, used // own.itemsize, x.shape, tuple(strides)))
        used = _round_up(places[at].layout.span()[1], 256)
    return places


def _copy(target: Place, source: Place) -> Copy:
    """A factor that the whole batch shares is copied once."""
    dims = zip(target.layout.shape, target.layout.strides, strict=True)
    shape = tuple(size if stride else 1 for size, stride in dims)
    target, source = (Place(slot, x._replace(shape=shape)) for slot, x in (target, source))
    return Copy(target, source)


def _cut_axis(problem: _Problem, staged: list[int], dtype: DType, budget: int) -> int | None:
    """The axis to halve, if the problem is too large. Cutting a sum costs accuracy, so is last."""

    def scratch_bytes(piece: _Problem) -> int:
        return max((x.span()[1] for _, x in _staged(piece, staged, dtype).values()), default=0)

    sizes = [axis.size for axis in problem.axes]
    if max(sizes) > MAX_SIZE:
        return sizes.index(max(sizes))
    if (whole := scratch_bytes(problem)) <= budget:
        return None
    options = [
        (scratch_bytes(problem.part(along, 0, _middle(size))), -size, along)
        for along, size in enumerate(sizes[:-1])
        if size > 1
    ]
    least, _, along = min(options, default=(whole, 0, 0))
    if 8 * least <= 7 * whole:
        return along
    return len(sizes) - 1 if sizes[-1] > TILE else None


def _split(problem: _Problem, along: int, middle: int) -> tuple[_Problem, _Problem]:
    size = problem.axes[along].size
    first, second = problem.part(along, 0, middle), problem.part(along, middle, size)
    if along == len(problem.axes) - 1:  # The second part of a sum adds to the first.
        return first._replace(is_last=False), second.picked([OUT, A, B, OUT])
    return first, second


def _middle(size: int) -> int:
    return _round_up(size // 2, TILE if size >= 2 * TILE else 1)


def _round_up(number: int, unit: int) -> int:
    return ceil_div(number, unit) * unit
