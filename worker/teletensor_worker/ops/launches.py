"""Hands reductions, scans, histograms, ranks and distances to their kernels on a GPU.

What a launcher declines, such as an empty tensor or an unusual conversion, goes to the row's
function on arrays.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Kind
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Attrs, Op, order, reduction, selection
from teletensor_protocol.ops.histogram import histc
from teletensor_protocol.ops.linalg import cdist
from teletensor_protocol.ops.running import cummax, cummin, logcumsumexp
from teletensor_protocol.ops.scan import cumprod, cumsum
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda import (
    distance,
    gather,
    histogram,
    indices,
    kth,
    reduce,
    scan,
    search,
    topk,
)
from teletensor_worker.backends.cuda.generator.mapping import prepare_copy
from teletensor_worker.backends.cuda.rehearsal import OpOnArrays, rehearse
from teletensor_worker.ops import scratch
from teletensor_worker.ops.registry import Kernel, launches

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu


def _tensors(inputs: Sequence[Layout | DType]) -> list[Layout]:
    return [each for each in inputs if isinstance(each, Layout)]


@launches(cumsum, cumprod, logcumsumexp)
def _scan(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    (out,), (x,), name = outputs, _tensors(inputs), cast(scan.Name, op.name)
    if 0 in x.shape or not scan.takes(name, x.dtype, out.dtype):
        return None
    return Kernel(launch=scan.prepare(gpu, name, out, x, attrs["dim"]), capturable=True)


@launches(cummax, cummin)
def _running_extremes(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    (values, places), (x,), dim = outputs, _tensors(inputs), attrs["dim"]
    if 0 in x.shape:
        return None
    locate = scan.prepare(gpu, cast(scan.Name, op.name), places, x, dim)
    pick = gather.prepare(gpu, x.dtype, indices.along(x, values, places, dim, False))

    def launch(values: int, places: int, x: int) -> None:
        locate(places, x)
        pick(values, x, places)

    return Kernel(launch=launch, capturable=True)


@launches(histc)
def _histc(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    (out,), (x,), low, high = outputs, _tensors(inputs), attrs["low"], attrs["high"]
    if 0 in x.shape or high - low == float("inf"):
        return None
    launch = histogram.prepare_histc(gpu, out, x, low, high)
    return Kernel(launch=launch, capturable=True, can_fail=low == high)


@launches(selection.kth)
def _kth(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    x, ranks = _tensors(inputs)
    if 0 in ranks.shape or ranks.shape[-1] > kth.MAX_RANKS:
        return None
    select = kth.prepare(gpu, outputs[0], x, ranks)
    if attrs["indices"]:
        return Kernel(launch=select, capturable=True)
    return Kernel(launch=lambda values, x, ranks: select(values, 0, x, ranks), capturable=True)


@launches(selection.median)
def _median(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    (out, places), (x,) = outputs, _tensors(inputs)
    if 0 in x.shape:
        return None
    select = kth.prepare(gpu, out, x, places._replace(strides=(0,) * len(x.shape)))
    return Kernel(launch=lambda values, indices, x: select(values, indices, x, 0), capturable=True)


@launches(order.searchsorted)
def _search(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    (out,), (sequence, values) = outputs, _tensors(inputs)
    if 0 in sequence.shape + values.shape or sequence.dtype != values.dtype:
        return None
    launch = search.prepare(gpu, out, sequence, values, attrs["right"])
    return Kernel(launch=launch, capturable=True)


def _on_converted(
    gpu: "Gpu",
    dtype: DType,
    inputs: Sequence[Layout],
    prepare: Callable[[Sequence[Layout]], Kernel | None],
) -> Kernel:
    """For a kernel with one output, whose inputs must all have `dtype`."""
    wanted = [x if x.dtype == dtype else Layout.contiguous(dtype, x.shape) for x in inputs]
    pairs = enumerate(zip(wanted, inputs, strict=True))
    copies = [(at, new.nbytes, prepare_copy(gpu, new, x)) for at, (new, x) in pairs if new != x]
    kernel = prepare(wanted)
    assert kernel is not None and kernel.launch is not None
    run = kernel.launch

    def launch(out: int, *given: int) -> None:
        addresses, held = list(given), []
        for at, nbytes, copy in copies:
            held.append(gpu.empty(nbytes, dtypes.uint8))
            addresses[at] = gpu.address(held[-1])
            copy(addresses[at], given[at])
        run(out, *addresses)

    return kernel._replace(launch=launch)


@launches(cdist)
def _cdist(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    (out,), (a, b) = outputs, _tensors(inputs)
    if 0 in a.shape + b.shape:
        return None
    if a.dtype != b.dtype:
        return _on_converted(gpu, out.dtype, [a, b], lambda xs: _cdist(op, gpu, outputs, xs, attrs))
    prepare = functools.cache(functools.partial(distance.prepare, gpu, out, a, b, attrs["p"]))
    prepare(distance.SCRATCH_BYTES)

    def launch(*addresses: int) -> None:
        if scratch.room.get() >= distance.AMPLE_SCRATCH_BYTES:
            with contextlib.suppress(MemoryError):  # Others on the card may have taken the room.
                return prepare(distance.AMPLE_SCRATCH_BYTES)(*addresses)
        return prepare(distance.SCRATCH_BYTES)(*addresses)

    return Kernel(launch=launch, capturable=True)


def _rehearsed(gpu: "Gpu", op: OpOnArrays, outputs: Sequence[Layout], x: Layout) -> Kernel | None:
    if 0 in x.shape + outputs[0].shape or x.dtype in dtypes.COMPLEX:
        return None
    launch = rehearse(gpu, op, *outputs, x)
    return None if launch is None else Kernel(launch=launch, capturable=True)


@launches(order.topk)
def _topk(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    def run(gpu: "Gpu", values: Array, places: Array, x: Array) -> None:
        topk.topk(gpu, x, values, places, **attrs)

    return _rehearsed(gpu, run, outputs, *_tensors(inputs))


@launches(reduction.sum_, reduction.mean, reduction.prod, reduction.amin, reduction.amax)
@launches(reduction.any_, reduction.all_, reduction.count_nonzero)
def _reduce(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    def run(gpu: "Gpu", out: Array, x: Array) -> None:
        reduce.reduce(gpu, x, out, op=op.name, dims=attrs["dims"])

    (x,), kind = _tensors(inputs), dtypes.KINDS[outputs[0].dtype]
    is_plain = kind in (Kind.INTEGER, Kind.FLOATING) and kind >= dtypes.KINDS[x.dtype]
    return _rehearsed(gpu, run, outputs, x) if is_plain or "dtype" not in attrs else None


@launches(reduction.min_, reduction.max_)
def _locate(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    def run(gpu: "Gpu", values: Array, places: Array, x: Array) -> None:
        reduce.arg_reduce(gpu, x, values, places, largest=op is reduction.max_, dims=attrs["dims"])

    return _rehearsed(gpu, run, outputs, *_tensors(inputs))


@launches(reduction.var, reduction.var_mean)
def _moments(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    def run(gpu: "Gpu", var: Array, *rest: Array) -> None:
        settings = {name: attrs[name] for name in ("dims", "correction", "root")}
        reduce.moments(gpu, rest[-1], var, rest[0] if len(rest) > 1 else None, **settings)

    return _rehearsed(gpu, run, outputs, *_tensors(inputs))
