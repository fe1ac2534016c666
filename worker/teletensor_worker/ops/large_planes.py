"""Pools a plane that is too large for the CPU's scratch memory in bands."""

from teletensor_protocol.blocks import runs
from teletensor_protocol.ops import pooling
from teletensor_protocol.ops.windows import Windows, indices_from, indices_into
from teletensor_worker.backends.base import Array
from teletensor_worker.ops import scratch
from teletensor_worker.ops.needs import POOLING_BYTES, Work
from teletensor_worker.ops.tiling import Tiler, in_parts

_BACKWARD = (pooling.max_pool2d_backward, pooling.avg_pool2d_backward)


@in_parts(pooling.max_pool2d, pooling.avg_pool2d, *_BACKWARD)
@in_parts(pooling.stochastic_pool2d, pooling.stochastic_mean2d)
def _in_bands(tiler: Tiler, work: Work, must: bool) -> bool:
    outputs, inputs, is_backward = (
        work.outputs,
        work.arrays[len(work.outputs) :],
        work.op in _BACKWARD,
    )
    whole = outputs[0] if is_backward else inputs[0]
    at, width = int(whole.shape[-1] > whole.shape[-2]), whole.shape[-1]
    windows = Windows.of(whole.shape[at - 2], work.attrs["kernel"], work.attrs, at)
    rows = scratch.fitting(2 * POOLING_BYTES) * windows.size // whole.size if must else windows.size
    rows = max(rows, 4 * (windows.reach + windows.stride))
    if 2 * rows > windows.size:
        return False

    def part(x: Array, span: range) -> Array:
        return x[(*[slice(None)] * (x.ndim - 2 + at), slice(span.start, span.stop))]

    length, step = outputs[0].shape[at - 2], rows if is_backward else rows // windows.stride
    for run in runs(length, step):
        kept = range(length)[run]
        cells = (windows.cells_for_gradients if is_backward else windows.cells_for_windows)(kept)
        made = windows.made_of(cells)
        read, written = (made, cells) if is_backward else (cells, made)
        own = [part(inputs[0], read), *(part(x, made) for x in inputs[1:])]
        if work.op is pooling.max_pool2d_backward:
            own[1] = indices_into(own[1], at, cells, width)
        results = [tiler.backend.xp.empty_like(part(out, written), order="C") for out in outputs]
        attrs = {**work.attrs, "shape": results[0].shape} if is_backward else work.attrs
        tiler.run_whole(Work(work.op, results, own, attrs))
        results[1:] = [indices_from(indices, at, cells, width) for indices in results[1:]]
        inside = range(kept.start - written.start, kept.stop - written.start)
        for out, result in zip(outputs, results, strict=True):
            part(out, kept)[...] = part(result, inside)
    return True
