"""Reads and writes through indices on a GPU. A bad index raises a flag there, so nothing waits.

A call with more tensors of indices than a kernel takes is left to `indexing.py` or `scatter.py`.
"""

import functools
from collections.abc import Callable, Sequence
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


def _reading(op: Op, layouts: Sequence[Layout], attrs: Attrs) -> indices.Access:
    out, x, *arrays = layouts
    if op is rows.gather:
        return indices.along(x, out, arrays[0], attrs["dim"], attrs["from_end"])
    if op is rows.index_select and not arrays[0].shape:
        arrays = [arrays[0]._replace(shape=(1,), strides=(0,))]
    return indices.by_arrays(x, out, arrays, attrs["dim"], op is rows.index)


def _prepare_checks(
    gpu: "Gpu", x: Layout, arrays: Sequence[Layout], dim: int, from_end: bool
) -> Callable[[Sequence[int]], None]:
    """For a call with nothing to move, whose indices must be in range all the same."""
    sized = zip(arrays, x.shape[dim:], strict=False)
    checks = [scatter.prepare_lone_check(gpu, index, size, from_end) for index, size in sized]

    def check(addresses: Sequence[int]) -> None:
        for each, address in zip(checks, addresses, strict=True):
            each([address])

    return check


@launches(rows.index_select, rows.index, rows.gather)
def _read(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    out, x, *arrays = layouts = [each for each in (*outputs, *inputs) if isinstance(each, Layout)]
    if 0 in out.shape:
        from_end = attrs.get("from_end", op is rows.index)
        check = _prepare_checks(gpu, x, arrays, attrs["dim"], from_end)
        return Kernel(
            launch=lambda *addresses: check(addresses[2:]), capturable=True, can_fail=True
        )
    if len(arrays) > indices.MAX_INDICES:
        return None
    launch = gather.prepare(gpu, x.dtype, _reading(op, layouts, attrs))
    return Kernel(launch=launch, capturable=True, can_fail=True)


def guarded_read(
    op: Op, gpu: "Gpu", layouts: Sequence[Layout], attrs: Attrs, plain: Kernel
) -> Kernel:
    """For a result that goes into an existing storage: it checks all of its indices first."""
    if 0 in layouts[0].shape:
        return plain._replace(guarded=True)
    check, read = scatter.prepare_check(gpu, _reading(op, layouts, attrs)), plain.launch
    assert read is not None

    def launch(out: int, x: int, index: int) -> None:
        check([index])
        read(out, x, index)

    return plain._replace(launch=launch, guarded=True)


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
    if 0 in out.shape:
        return Kernel(launch=lambda *addresses: None, capturable=True, guarded=True)
    if out.dtype != x.dtype:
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
    if len(arrays) > indices.MAX_INDICES or dtype != x.dtype:
        return None
    if access.items and 0 not in out.shape:
        check = scatter.prepare_check(gpu, access)
        write = scatter.prepare_write(gpu, out, access, attrs["combine"])
        checks_first = scatter.checks_first(write, access)
    else:
        check = _prepare_checks(gpu, x, arrays, attrs["dim"], attrs.get("from_end", False))
        checks_first, write = False, lambda *nothing: None
    start = _Start(gpu, out, x)

    def launch(target: int, of_x: int, value: Number, *of_indices: int) -> None:
        in_place = start.is_in_place(target, of_x)
        if not (in_place and checks_first):
            check(of_indices)
        if not in_place:
            start.copy(target, of_x)
        if is_number:
            number = number_as(value, dtype).tobytes() * (VECTOR_BYTES // dtype.itemsize)
            write(target, 0, number, of_indices)
        else:
            write(target, int(value.real), b"", of_indices)

    return Kernel(launch=launch, capturable=True, can_fail=True, guarded=True)
