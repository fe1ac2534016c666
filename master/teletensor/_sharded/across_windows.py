"""Pooling and convolution along the sharded dimension. Only the rows at each cut move.

Each worker runs the op unchanged on its shard and a margin that starts a whole number of strides
in. Windows that see padding where there is none lie outside its part of the result, and are cut.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from teletensor._core.dispatch import call
from teletensor._sharded import cuts, moving
from teletensor._sharded.cuts import Pieces, Span
from teletensor._sharded.job import Job, across
from teletensor_protocol.ops import Attrs, convolution, pooling
from teletensor_protocol.ops.rules import resized

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

_CONVOLUTIONS = (convolution.convolution, convolution.convolution_backward_input)


class _Windows(NamedTuple):
    """Along one dimension. Window `j` has `reach` cells from `j * stride - padding` on."""

    reach: int
    stride: int
    padding: int
    ceil_mode: bool

    def count(self, size: int) -> int:
        slack = size + 2 * self.padding - self.reach
        count = (slack + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        return count - (self.ceil_mode and (count - 1) * self.stride >= size + self.padding)

    def first_from(self, cell: int) -> int:
        """The first that starts at `cell` or later."""
        return -(-(cell + self.padding) // self.stride)

    def cells_for(self, first: int, stop: int, size: int) -> tuple[int, int]:
        """The input on which the windows from `first` to `stop` come out as on all of it."""
        start = (
            max(min(first * self.stride - self.padding, size - 1), 0) // self.stride * self.stride
        )
        end = max((stop - 1) * self.stride - self.padding, start) + self.reach
        return start, size if stop >= self.count(size) else min(end, size)


def _windows(job: Job) -> tuple[int, _Windows] | None:
    """Which of the dimensions that have windows is the sharded one, and those windows."""
    x, attrs = job.inputs[0], job.attrs
    kernel = job.inputs[1].shape[2:] if job.op in _CONVOLUTIONS else attrs["kernel"]
    if x.sharded_dim is None or len(cuts.filled(x)) < 2 or x.size <= cuts.GATHERED_ELEMENTS:
        return None
    if (at := x.sharded_dim - x.ndim + len(kernel)) < 0:
        return None
    dilation = attrs["dilation"][at] if "dilation" in attrs else 1
    padding = attrs["padding"][at] if "padding" in attrs else 0
    reach = dilation * (kernel[at] - 1) + 1
    return at, _Windows(reach, attrs["stride"][at], padding, attrs.get("ceil_mode", False))


def _spans(x: Tensor, bounds: list[int], length: int) -> list[Span]:
    """The result's cut, given where each shard of `x` after the first would have it start."""
    ends = [0, *(min(max(bound, 0), length) for bound in bounds), length]
    spans = zip(cuts.filled(x), ends, ends[1:], strict=False)
    return [Span(own.device, start, stop) for (own, _), start, stop in spans if start < stop]


def _parts(x: Tensor, dim: int, spans: list[Span]) -> list[Tensor]:
    with moving.Shipment() as shipment:
        return [shipment.bring(x.narrow(dim, s.start, s.length), s.device) for s in spans]


def _other_inputs(job: Job, dim: int, spans: list[Span]) -> list[list[Tensor]]:
    """Weights go to every worker. Any other has one element for each window."""
    if job.op in _CONVOLUTIONS:
        weight = moving.on(job.inputs[1], cuts.home_of(job.inputs[1]))
        return [moving.on_each(weight, [span.device for span in spans])]
    return [_parts(x, dim, spans) for x in job.inputs[1:]]


def _cropped(x: Tensor, dim: int, span: Span, start: int) -> Tensor:
    return x.narrow(dim, span.start - start, span.length).contiguous()


@across(
    *(pooling.max_pool2d, pooling.avg_pool2d, pooling.stochastic_pool2d),
    *(pooling.stochastic_mean2d, convolution.convolution),
)
def _forward(job: Job) -> list[Pieces] | None:
    if (found := _windows(job)) is None:
        return None
    x, (at, windows) = job.inputs[0], found
    dim = x.sharded_dim
    result_dim, size = dim - job.attrs.get("channels_last", False), x.shape[dim]
    bounds = [windows.first_from(own.start - windows.reach // 2) for own, _ in cuts.filled(x)[1:]]
    spans = _spans(x, bounds, job.outputs[0].shape[result_dim])
    cells = [Span(span.device, *windows.cells_for(span.start, span.stop, size)) for span in spans]
    made = _windows_of(cells, windows)
    rows = []
    columns = [_parts(x, dim, cells), *_other_inputs(job, dim, made)]
    for span, own, local in zip(spans, cells, made, strict=True):
        results = call(job.op, [column.pop(0) for column in columns], job.attrs)
        results = [_cropped(each, result_dim, span, local.start) for each in results]
        rows.append([results[0], *(_from_part(i, at, own, x.shape[-1]) for i in results[1:])])
    return [Pieces(result_dim, shards) for shards in zip(*rows, strict=True)]


def _windows_of(cells: list[Span], windows: _Windows) -> list[Span]:
    """The windows that the op makes of each run of cells, by their numbers in the whole."""
    firsts = [own.start // windows.stride for own in cells]
    pairs = zip(cells, firsts, strict=True)
    return [Span(own.device, first, first + windows.count(own.length)) for own, first in pairs]


def _from_part(indices: Tensor, at: int, cells: Span, width: int) -> Tensor:
    """Indices count `h * W + w`. These did so in a part of the plane, cut across dimension `at`."""
    if at == 0:
        return indices.add_(cells.start * width)
    return indices.add_((indices // cells.length).mul_(width - cells.length)).add_(cells.start)


def _into_part(indices: Tensor, at: int, cells: Span, width: int) -> Tensor:
    if at == 0:
        return indices - cells.start * width
    column = indices % width - cells.start
    is_outside = (column < 0) | (column >= cells.length)
    return (indices // width).mul_(cells.length).add_(column).masked_fill_(is_outside, -1)


@across(
    pooling.max_pool2d_backward, pooling.avg_pool2d_backward, convolution.convolution_backward_input
)
def _backward(job: Job) -> list[Pieces] | None:
    """Here the input has an element for each window, and the result one for each cell."""
    if (found := _windows(job)) is None:
        return None
    grad, (at, windows) = job.inputs[0], found
    dim, shape = grad.sharded_dim, job.outputs[0].shape
    result_dim = dim - job.attrs.get("channels_last", False)
    size, count = shape[result_dim], grad.shape[dim]
    bounds = [own.start * windows.stride for own, _ in cuts.filled(grad)[1:]]
    spans, cells = _spans(grad, bounds, size), []
    for span in spans:
        first = min(windows.first_from(span.start - windows.reach + 1), count - 1)
        start = windows.cells_for(min(first, span.start // windows.stride), count, size)[0]
        cells.append(Span(span.device, start, min(span.stop + windows.reach, size)))
    made = _windows_of(cells, windows)
    columns, shards = [_parts(grad, dim, made), *_other_inputs(job, dim, made)], []
    for span, own in zip(spans, cells, strict=True):
        inputs = [column.pop(0) for column in columns]
        attrs: Attrs
        if job.op in _CONVOLUTIONS:
            attrs = {**job.attrs, "sizes": resized(job.attrs["sizes"], at, own.length)}
        else:
            attrs = {**job.attrs, "shape": resized(shape, dim, own.length)}
            inputs[1:] = [_into_part(indices, at, own, shape[-1]) for indices in inputs[1:]]
        (result,) = call(job.op, inputs, attrs)
        del inputs
        shards.append(_cropped(result, result_dim, span, own.start))
    return [Pieces(result_dim, shards)]
