"""Reads and writes through indices on a GPU. A bad index raises a flag there, so nothing waits.

Calls with nothing to move are left to the functions in `indexing.py` and `scatter.py`.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Attrs, Op
from teletensor_protocol.ops import indexing as rows
from teletensor_worker.backends.cuda import gather, indices, nonzero, scatter, staging
from teletensor_worker.backends.cuda.kernel import VECTOR_BYTES
from teletensor_worker.ops.convert import number_as
from teletensor_worker.ops.registry import Kernel, launches

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu


@launches(rows.index_select, rows.index, rows.gather)
def _read(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    (out,), (x, *arrays) = outputs, (each for each in inputs if isinstance(each, Layout))
    if 0 in out.shape or len(arrays) > indices.MAX_INDICES:
        return None
    if op is rows.gather:
        access = indices.along(x, out, arrays[0], attrs["dim"], attrs["from_end"])
    else:
        if op is rows.index_select and not arrays[0].shape:
            arrays = [arrays[0]._replace(shape=(1,), strides=(0,))]
        access = indices.by_arrays(x, out, arrays, attrs["dim"], op is rows.index)
    return Kernel(launch=gather.prepare(gpu, x.dtype, access), capturable=True, can_fail=True)


class _Start:
    """A write begins with a copy of its first operand, unless it is in place."""

    def __init__(self, gpu: "Gpu", out: Layout, x: Layout) -> None:
        self._is_alike = (out.shape, out.strides) == (x.shape, x.strides)
        self._copier = functools.cache(lambda: staging.prepare_copy(gpu, out, x, is_watched=True))

    def is_in_place(self, target: int, x: int) -> bool:
        return self._is_alike and target == x

    def copy(self, target: int, x: int) -> None:
        self._copier()(target, x)


@launches(rows.masked_scatter)
def _write_under_mask(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    (out,), (x, source, mask) = outputs, (each for each in inputs if isinstance(each, Layout))
    if 0 in out.shape + source.shape or out.dtype != x.dtype:
        return None
    start = _Start(gpu, out, x)
    mark, write = nonzero.prepare_masked_scatter(gpu, out, source, mask)

    def launch(target: int, of_x: int, of_source: int, of_mask: int) -> None:
        _scratch, *marks = mark(of_mask)
        if not start.is_in_place(target, of_x):
            start.copy(target, of_x)
        write(*marks, target, of_source, gpu.watch)

    return Kernel(launch=launch, capturable=True, can_fail=True, guarded=True)


@launches(rows.index_put, rows.scatter)
def _write(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    (out,), (x, source) = outputs, inputs[:2]
    arrays = [each for each in inputs[2:] if isinstance(each, Layout)]
    assert isinstance(x, Layout)
    dtype, is_number = out.dtype, not isinstance(source, Layout)
    plain = source if isinstance(source, Layout) else Layout(dtype, 0, (), ())
    if op is rows.scatter:
        access = indices.along(out, plain, arrays[0], attrs["dim"], False)
    else:
        access = indices.by_arrays(out, plain, arrays, attrs["dim"], attrs["from_end"])
    is_usual = access.items and 0 not in out.shape and len(arrays) <= indices.MAX_INDICES
    if not (is_usual and dtype == x.dtype and scatter.takes(dtype, attrs["combine"])):
        return None
    check, is_lone = scatter.prepare_check(gpu, access), access.is_lone
    write = scatter.prepare_write(gpu, out, access, attrs["combine"])
    start = _Start(gpu, out, x)

    def launch(target: int, of_x: int, value: Number, *of_indices: int) -> None:
        in_place = start.is_in_place(target, of_x)
        if not (in_place and is_lone):
            check(of_indices)
        if not in_place:
            start.copy(target, of_x)
        if is_number:
            number = number_as(value, dtype).tobytes() * (VECTOR_BYTES // dtype.itemsize)
            write(target, 0, number, of_indices)
        else:
            write(target, int(value.real), b"", of_indices)

    return Kernel(launch=launch, capturable=True, can_fail=True, guarded=True)
